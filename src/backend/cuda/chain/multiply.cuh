/* A task's arithmetic, which leaves its runs' sums in shared memory. */
#pragma once

#include "backend/cuda/chain/inputs.cuh"

namespace rq::cuda::chain
{

/* A warp's part in a task. It takes all its crew's beats, even with no part in one. */
template <class C>
class Multiplier
{
public:
    RQ_DEVICE explicit Multiplier(const Seat &seat)
        : seat_(seat), rows_(C::INTEGERS ? 1 : seat.job.rows),
          beat_units_(C::INTEGERS ? seat.job.beat_units : 1),
          dots_(seat.lane, seat.job.row_bytes, rows_),
          run_(seat.at<Run>(seat.stage.runs_at) + seat.warp),
          sums_(seat.at<float2>(seat.launch.layout.sums_at) +
                place_of(seat.warp) * rows_ * TILE_PAIRS)
    {
        begin_round();
        work_out(step_, members_, units_left_);
    }

    /* Once the inputs are there. */
    template <class Table>
    RQ_DEVICE void run(Ring &ring, Table table)
    {
#pragma unroll 1
        while (members_ > 0) {
#pragma unroll 1
            for (int beat = seat_.job.round_beats; beat > 0; beat--) {
                const uint32_t weights = ring.take(members_ * share());
                multiply_beat(ring, weights + seat_.warp / CREWS * share(), table);
            }
            dots_.take(sums_);
            sums_ += WARPS * rows_ * TILE_PAIRS;
            begin_round();
        }
    }

private:
    /* A unit that waits in registers leaves its place free the sooner. */
    static constexpr bool FREES_EARLY =
        !BULK_COPIES && !C::INTEGERS && UNIT_STEPS<C> == 1 && sizeof(typename C::Raw) <= 80;

    RQ_DEVICE int share() const
    {
        return beat_units_ * UNIT_BYTES<C>;
    }

    RQ_DEVICE void begin_round()
    {
        const Run run = *run_;
        run_ += WARPS;
        step_ = shared_address(seat_.memory) + run.inputs_at;
        members_ = uniform<int>(run.members);
        units_left_ = uniform<int>(run.units);
    }

    template <class Table>
    RQ_DEVICE void multiply_beat(Ring &ring, uint32_t weights, Table table)
    {
        const int units = min(units_left_, beat_units_);
        units_left_ -= units;
#pragma unroll 1
        for (int unit = 0; unit < units; unit++, weights += UNIT_BYTES<C>) {
#pragma unroll
            for (int half = 0; half < UNIT_STEPS<C>; half++) {
                const typename C::Raw raw = C::load(weights, half, seat_.lane);
                if constexpr (FREES_EARLY)
                    ring.release(seat_.lane, 0);
                dots_.add(raw, step_, table);
                step_ += decltype(dots_)::STEP_BYTES;
            }
            if constexpr (!C::INTEGERS)
                break;
        }
        if (!FREES_EARLY || units == 0)
            ring.release(seat_.lane, dots_.latest());
    }

    const Seat &seat_;
    const int rows_, beat_units_;
    Dots<C> dots_;
    const Run *run_; /* the next */
    float2 *sums_;   /* of the round's run */
    uint32_t step_;  /* the address of the next inputs */
    int members_;    /* of the crew, that have a run in the round */
    int units_left_;
};

/* The codecs that a kernel has. With fewer, it is shorter and has registers to spare. */
enum class Codecs { COMMON, TUNED, ALL };

/* Calls visit(C{}, table) with the job's codec. */
template <Codecs CODECS, class Visit>
RQ_DEVICE void with_codec_and_table(const Seat &seat, Visit visit)
{
    const Job &job = seat.job;
    if (CODECS == Codecs::ALL && job.codec == Codec::BLOCKS)
        return with_type(job.type, [&](auto type) {
            if constexpr (CODECS == Codecs::ALL && codec_for(type.value) == Codec::BLOCKS)
                visit(BlockCodec<BlockFormat<type.value>>{},
                      reinterpret_cast<const rq_codebooks *>(seat.memory +
                                                             seat.launch.layout.books_at));
        });
    with_codec<CODECS != Codecs::COMMON>(job.codec, [&](auto codec) {
        visit(codec, codec.lane_integer_table(reinterpret_cast<uint4 *>(seat.memory)));
    });
}

} // namespace rq::cuda::chain
