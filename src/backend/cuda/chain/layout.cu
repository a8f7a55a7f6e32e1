/* Laying out a chain's shared memory, and pacing its rings. */
#include <algorithm>

#include "backend/cuda/chain/notes.cuh"
#include "backend/cuda/chain/plan.cuh"
#include "backend/cuda/experts/pick.cuh"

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

int most_segments(const Job &job)
{
    int most = 1;
    for (int block = 0; block < job.blocks; block++) {
        const int first = job.first_tile(block), last = job.first_tile(block + 1) - 1;
        most = std::max(most, last / job.segment_tiles - first / job.segment_tiles + 1);
    }
    return most;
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

/* The first table is filled when the launch starts, and serves until some job needs another. */
void place_tables(Launch &launch)
{
    Layout &layout = launch.layout;
    BookRange &range = layout.book_range = book_range(RQ_F32);
    int table_bytes = 0;
    bool replaced = false;
    launch.first_table = Codec::HALVES;
    for (Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++) {
        with_codec_of(*job, [&](auto codec) {
            constexpr int BYTES = decltype(codec)::TABLE_BYTES;
            if (BYTES && !table_bytes)
                launch.first_table = job->codec;
            replaced |= BYTES && job->codec != launch.first_table;
            job->fills_table = BYTES && replaced;
            table_bytes = std::max(table_bytes, BYTES);
        });
        const BookRange needed = book_range(job->type);
        range = {std::min(range.first, needed.first), std::max(range.end, needed.end)};
    }
    layout.books_at = table_bytes - range.first;
    layout.input_at = RQ_ROUND_UP(table_bytes + std::max(range.end - range.first, 0), CACHE_LINE);
}

/* The inputs, the sums and the notes. False if some task has too many inputs. */
bool place_work(Launch &launch)
{
    Layout &layout = launch.layout;
    int end = layout.input_at + (launch.has_picks() ? picking::shared_bytes(launch.rows) : 0);
    for (Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++) {
        const int inputs = most_segments(*job) * job->rows;
        if (inputs > Notes::MOST_INPUTS)
            return false;
        job->sums_at = layout.input_at + inputs * job->row_bytes;
        end = std::max<int>(end, job->sums_at +
                                     task_runs(*job) * job->rows * TILE_PAIRS * sizeof(float2));
    }
    for (Stage *stage = launch.stages; stage < launch.stages + launch.stage_count; stage++) {
        int lines = 0;
        for (int i = stage->first_job; i < stage->end_job; i++)
            lines = std::max(lines, launch.jobs[i].task_tiles * launch.jobs[i].rows);
        stage->notes_at = end;
        end += lines ? sizeof(Notes) + lines * sizeof(Line) : 0;
    }
    layout.rings_at = RQ_ROUND_UP(end, CACHE_LINE);
    return true;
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

void choose_beats(Job &job, int ring_bytes)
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
    job.early_in_flight = beats_in(EARLY_IN_FLIGHT * USUAL_BEAT_BYTES);
    job.in_flight = beats_in((is_long ? LONG_IN_FLIGHT : IN_FLIGHT) * USUAL_BEAT_BYTES);
}

} // namespace

bool lay_out(Launch &launch, const Card &card)
{
    place_tables(launch);
    if (!place_work(launch))
        return false;
    /* Several rows have other kernels, which are faster than a ring of one beat. */
    int least_bytes = 0;
    for (const Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++)
        least_bytes = std::max(least_bytes, (launch.rows > 1 ? 2 : 1) * least_beat_bytes(*job));
    const int ring_bytes = launch.layout.ring_bytes = choose_ring_bytes(launch, card, least_bytes);
    for (Job *job = launch.jobs; job < launch.jobs + launch.job_count; job++)
        choose_beats(*job, ring_bytes);
    return ring_bytes >= least_bytes;
}

bool is_cramped(const Job &job, const Layout &layout)
{
    return 2 * least_beat_bytes(job) > layout.ring_bytes;
}

} // namespace rq::cuda::chain
