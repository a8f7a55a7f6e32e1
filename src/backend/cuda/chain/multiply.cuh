/* A task's arithmetic: its inputs go into shared memory, and its runs' sums are left there. */
#pragma once

#include "backend/cuda/chain/notes.cuh"

namespace rq::cuda::chain
{

/* A warp takes a panel's columns at a time. Plain copies are left to be awaited. */
template <bool RARE>
RQ_DEVICE void stage_inputs(uint8_t *to, const Job &job, const Notes &notes, int inputs, int warp)
{
#pragma unroll 1
    for (int i = 0; i < inputs; i++, to += job.row_bytes) {
        const uint4 *from = notes.sources[i];
        __builtin_assume(__isGlobal(from));
        const int first = warp * WARP + lane_id(), chunks = job.panels * WARP;
        if (takes_integers(job.codec))
#pragma unroll 1
            for (int chunk = first; chunk < chunks; chunk += THREADS)
                decode::stage_integers<RARE>(job.codec, to, chunk, __ldcg(from + chunk));
        else
#pragma unroll 1
            for (int chunk = first; chunk < chunks; chunk += THREADS)
                copy_async(shared_address(to) + chunk * sizeof(uint4), from + chunk);
        warp = warp - job.panels & WARPS - 1; /* the next goes on where this one ended */
    }
    commit_copies();
}

/* Leaves the sums of the warp's runs. It takes all its crew's beats, even with no part in one. */
template <class C, class Table>
RQ_DEVICE void multiply_as(Ring &ring, Runs runs, const uint8_t *inputs, float2 *sums, Table table)
{
    using D = Dots<C, C::INTEGERS ? 1 : FEW_ROWS>;
    /* A unit that waits in registers leaves its place free the sooner. */
    constexpr bool FREES_EARLY =
        !C::INTEGERS && UNIT_STEPS<C> == 1 && sizeof(typename C::Raw) <= 80;
    const Job &job = runs.job;
    const int warp = runs.warp;
    D dots;
    const int rows = C::INTEGERS ? 1 : job.rows;
    const int beat_units = C::INTEGERS ? job.beat_units : 1, share = beat_units * UNIT_BYTES<C>;
    const int row_bytes = job.row_bytes;
    sums += warp * rows * TILE_PAIRS;
#pragma unroll 1
    for (; runs.crew_runs(warp % CREWS) > 0; runs.next_round()) {
        const uint8_t *step = inputs + runs.segment * rows * row_bytes +
                              runs.first_panel * PANEL_STEPS * D::STEP_BYTES;
        const int beat_bytes = RQ_MIN(runs.crew_runs(warp % CREWS), MEMBERS) * share;
#pragma unroll 1
        for (int beat = job.round_beats, left = runs.units(); beat > 0; beat--) {
            uint32_t weights = ring.take(beat_bytes) + warp / CREWS * share;
            const int units = min(left, beat_units);
            left -= units;
#pragma unroll 1
            for (int unit = 0; unit < units; unit++, weights += UNIT_BYTES<C>)
#pragma unroll
                for (int half = 0; half < UNIT_STEPS<C>; half++, step += D::STEP_BYTES) {
                    const typename C::Raw raw = C::load(weights, half);
                    if constexpr (FREES_EARLY)
                        ring.release();
                    dots.add(raw, step, row_bytes, rows, table);
                }
            if (!FREES_EARLY || units == 0)
                ring.release();
        }
        if (runs.units())
            dots.take(sums, rows);
        sums += WARPS * rows * TILE_PAIRS;
    }
}

template <bool RARE>
RQ_DEVICE void multiply_runs(Ring &ring, const Runs &runs, const Layout &layout, uint8_t *memory)
{
    const Job &job = runs.job;
    const uint8_t *inputs = memory + layout.input_at;
    float2 *sums = reinterpret_cast<float2 *>(memory + job.sums_at);
    if (RARE && job.codec == Codec::BLOCKS)
        return with_type(job.type, [&](auto type) {
            if constexpr (RARE && codec_for(type.value) == Codec::BLOCKS)
                multiply_as<BlockCodec<BlockFormat<type.value>>>(
                    ring, runs, inputs, sums,
                    reinterpret_cast<const rq_codebooks *>(memory + layout.books_at));
        });
    with_codec<RARE>(job.codec, [&](auto codec) {
        using C = decltype(codec);
        multiply_as<C>(ring, runs, inputs, sums,
                       C::lane_integer_table(reinterpret_cast<uint4 *>(memory)));
    });
}

} // namespace rq::cuda::chain
