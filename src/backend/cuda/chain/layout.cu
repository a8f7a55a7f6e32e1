/* Laying out a chain's shared memory, and pacing its rings. */
#include <algorithm>

#include "backend/cuda/chain/notes.cuh"
#include "backend/cuda/chain/plan.cuh"

namespace rq::cuda::chain
{
namespace
{

/* About a beat of most types. One of these in flight for each crew nearly keeps the memory busy,
 * and more make the small stages wait. So that is all that goes ahead of a task. */
constexpr int USUAL_BEAT_BYTES = 9000;
constexpr int EARLY_IN_FLIGHT = 1, IN_FLIGHT = 2, LONG_IN_FLIGHT = 3;
constexpr int LONG_TASK_BEATS = 12;

/* What a block leaves of its SM's shared memory, so that the launches before and after it can run
 * beside it, if its rings then still hold that many usual beats. */
struct Neighbour {
    int bytes, beats;
};
constexpr Neighbour ATTENTION = {56 << 10, 3}, INDEXER = {12 << 10, 2}, SMALLEST = {4 << 10, 2};

/* The rows that a task of the job holds. */
int most_inputs(const Job &job)
{
    const auto input_of = [&](int tile) { return tile / job.input_tiles(); };
    int most = 1;
    for (int block = 0; block < job.blocks; block++)
        most = std::max(most, input_of(job.first_tile(block + 1) - 1) -
                                  input_of(job.first_tile(block)) + 1);
    return most * job.rows;
}

int task_runs(const Job &job)
{
    return job.task_tiles << job.tile_bits();
}

/* Of a beat with one unit for each member. */
int least_beat_bytes(const Job &job)
{
    return std::min(RQ_CEIL_DIV(task_runs(job), CREWS), MEMBERS) * job.unit_bytes;
}

/* The largest of(job) among some jobs. */
template <class Of>
int most(const Job *first, const Job *end, Of of)
{
    int largest = 0;
    for (; first < end; first++)
        largest = std::max<int>(largest, of(*first));
    return largest;
}

int end_of_inputs(const Job &job)
{
    return job.input_at + most_inputs(job) * job.row_bytes;
}

/* All but the rings. */
void place_work(Launch &launch)
{
    Layout &layout = launch.layout;
    int end = 0;
    const auto take = [&](size_t bytes) {
        return std::exchange(end, end + RQ_ROUND_UP(bytes, alignof(Notes)));
    };
    const Job *first = launch.jobs, *last = first + launch.job_count;
    const auto largest = [&](auto of) { return most(first, last, of); };
    const auto round_runs = [](const Job &job) { return RQ_ROUND_UP(task_runs(job), WARPS); };
    take(largest(end_of_inputs));
    BookRange &range = layout.book_range = book_range(RQ_F32);
    for (const Job *job = first; job < last; job++) {
        const BookRange needed = book_range(job->type);
        range = {std::min(range.first, needed.first), std::max(range.end, needed.end)};
    }
    layout.books_at = take(std::max(range.end - range.first, 0)) - range.first;
    layout.sums_at = take(largest([&](const Job &job) { return round_runs(job) * job.rows; }) *
                          TILE_PAIRS * sizeof(float2));
    for (Stage *stage = launch.stages; stage < launch.stages + launch.stage_count; stage++) {
        first = launch.jobs + stage->first_job, last = launch.jobs + stage->end_job;
        stage->notes_at = take(sizeof(Notes));
        stage->pieces_at = take(
            largest([](const Job &job) { return most_inputs(job) * job.panels; }) * sizeof(Piece));
        stage->runs_at = take((largest(round_runs) + WARPS) * sizeof(Run));
        stage->lines_at =
            take(largest([](const Job &job) { return job.task_tiles * job.rows; }) * sizeof(Line));
    }
    layout.rings_at = RQ_ROUND_UP(end, CACHE_LINE);
}

int choose_ring_bytes(const Launch &launch, const Card &card, int least_bytes)
{
    const auto beside = [&](int neighbour_bytes) {
        const int room = static_cast<int>(card.shared_bytes) - neighbour_bytes - STATIC_BYTES;
        return (room - launch.layout.rings_at) / CREWS / CACHE_LINE * CACHE_LINE;
    };
    const int most_beats = beside(0) / USUAL_BEAT_BYTES;
    if (card.overlaps)
        for (const Neighbour n : {launch.has_picks() ? INDEXER : ATTENTION, INDEXER, SMALLEST})
            if (beside(n.bytes) >=
                std::max(least_bytes, std::min(n.beats, most_beats) * USUAL_BEAT_BYTES))
                return beside(n.bytes);
    return beside(0);
}

/* `idle` is how many times as many blocks the card has as the stage. */
void choose_beats(Job &job, int ring_bytes, int idle)
{
    /* Integer products are short of instructions and their units are small, so a beat has two of
     * them if the ring still holds some beats to spare. */
    const int least = least_beat_bytes(job);
    const int run_units = RQ_CEIL_DIV(job.panels, 1 << job.split_bits) * job.panel_units;
    const bool doubles = takes_integers(job.codec) && (IN_FLIGHT + 1) * 2 * least <= ring_bytes;
    job.beat_units = std::min(doubles ? 2 : 1, run_units);
    job.round_beats = RQ_CEIL_DIV(run_units, job.beat_units);

    const auto beats_in = [&](int bytes) {
        return std::clamp(bytes / (job.beat_units * least), 1, MOST_BEATS);
    };
    const bool awaits_picks = job.routed() && job.gate_bits; /* so nothing goes ahead of it */
    const bool is_long = job.round_beats * task_runs(job) > LONG_TASK_BEATS * WARPS;
    job.early_beats = awaits_picks ? 0 : beats_in(ring_bytes);
    job.early_in_flight = beats_in(idle * EARLY_IN_FLIGHT * USUAL_BEAT_BYTES);
    job.in_flight = beats_in((is_long ? LONG_IN_FLIGHT : IN_FLIGHT) * USUAL_BEAT_BYTES);
}

} // namespace

bool lay_out(Launch &launch, const Card &card)
{
    place_work(launch);
    /* Several rows have other kernels, which are faster than a ring of one beat. */
    int least_bytes = 0;
    for (const Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++)
        least_bytes = std::max(least_bytes, (launch.rows > 1 ? 2 : 1) * least_beat_bytes(*job));
    const int ring_bytes = launch.layout.ring_bytes = choose_ring_bytes(launch, card, least_bytes);
    for (const Stage *stage = launch.stages; stage < launch.stages + launch.stage_count; stage++) {
        Job *const first = launch.jobs + stage->first_job;
        Job *const end = launch.jobs + stage->end_job;
        for (Job *job = first; job < end; job++) {
            const int blocks = end[-1].first_block + end[-1].blocks - first->first_block;
            choose_beats(*job, ring_bytes, card.processors / blocks);
        }
    }
    return ring_bytes >= least_bytes;
}

bool is_cramped(const Job &job, const Layout &layout)
{
    return 2 * least_beat_bytes(job) > layout.ring_bytes;
}

} // namespace rq::cuda::chain
