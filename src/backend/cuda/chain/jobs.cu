/* Dealing a stage's products out to blocks. */
#include <algorithm>

#include "backend/cuda/chain/plan.cuh"

namespace rq::cuda::chain
{
namespace
{

/* How long a tile takes, in bytes. Unpacking a narrow type costs what this many would. */
int64_t tile_cost(const Job &job)
{
    const int least_panel_cost = job.codec == Codec::BLOCKS                          ? 6000
                                 : is_common(job.codec) || takes_integers(job.codec) ? 2200
                                                                                     : 3600;
    return (static_cast<int64_t>(job.panels) << job.gate_bits) *
           std::max<int>(job.panel_units * job.unit_bytes, least_panel_cost);
}

int64_t task_cost(const Job &job)
{
    return job.task_tiles * tile_cost(job);
}

} // namespace

Job make_job(const Product &p, int rows)
{
    const Matrix &m = p.weights;
    const auto scale = [&](const Matrix &of) {
        return power_of_two(of.exponent + p.input.exponent);
    };
    Job job = {{m.at, p.up.at}, p.input, p.output, nullptr, {scale(m), scale(p.up), p.limit}};
    job.pitch = m.pitch;
    job.weight_rows = m.rows;
    job.segment_tiles = p.group_rows ? p.group_rows / TILE_ROWS : m.tiles();
    job.tiles = m.tiles() * (p.routed() ? rows * p.picks_per_row : 1);
    job.panels = m.cols / PANEL_COLS;
    job.rows = p.routed() ? 1 : rows;
    job.split_bits = __builtin_ctz(p.split());
    job.gate_bits = p.gated();
    job.picks_per_input = p.routed() ? p.picks_per_input : 0;
    job.weighted = p.weighted;
    job.codec = m.codec;
    job.type = m.type;
    with_codec_of(job, [&](auto codec) {
        using C = decltype(codec);
        job.panel_units = m.codec == Codec::BLOCKS ? 1 : PANEL_STEPS / UNIT_STEPS<C>;
        job.input_at = C::TABLE_BYTES;
        job.piece_bytes = PANEL_STEPS * Dots<C>::STEP_BYTES;
    });
    job.row_bytes = job.panels * job.piece_bytes;
    if (job.rows > 1) /* two quads load together, each half a line of its own row */
        job.row_bytes = RQ_ROUND_UP(job.row_bytes, CACHE_LINE) + CACHE_LINE / 2;
    job.unit_bytes = m.panel_bytes() / job.panel_units;
    return job;
}

int deal_blocks(Job *jobs, int count, int processors)
{
    int blocks = count;
    for (Job *job = jobs; job < jobs + count; job++)
        job->blocks = job->full_blocks = 1, job->task_tiles = job->tiles;
    for (uint32_t stuck = 0; stuck != (1U << count) - 1;) {
        const auto cost = [&](const Job &job) {
            return stuck >> (&job - jobs) & 1 ? 0 : task_cost(job);
        };
        Job &job = *std::max_element(jobs, jobs + count,
                                     [&](const Job &a, const Job &b) { return cost(a) < cost(b); });
        const int needed = job.task_tiles > 1 ? RQ_CEIL_DIV(job.tiles, job.task_tiles - 1) : 0;
        if (!needed || blocks + needed - job.blocks > processors) {
            stuck |= 1U << (&job - jobs);
        } else {
            blocks += needed - job.blocks;
            job.blocks = job.full_blocks = needed;
            job.task_tiles = RQ_CEIL_DIV(job.tiles, needed);
        }
    }
    return blocks;
}

int deal_evenly(Job &job, int blocks)
{
    job.blocks = std::min(job.tiles, blocks);
    job.task_tiles = RQ_CEIL_DIV(job.tiles, job.blocks);
    job.full_blocks = job.tiles - job.blocks * (job.task_tiles - 1);
    return job.blocks;
}

} // namespace rq::cuda::chain
