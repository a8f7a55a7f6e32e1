/* Dealing streamed products out to blocks, and laying out their shared memory. */
#include <algorithm>

#include "backend/cuda/products/decode/dots.cuh"
#include "backend/cuda/products/decode/launch.cuh"
#include "backend/cuda/products/decode/ring.cuh"

namespace rq::cuda::decode
{
namespace
{

/* Over half of an SM's shared memory keeps two blocks of a launch off the same SM, where they would
 * take twice as long. This much still leaves room for attention to start beside one. */
constexpr int FEW_ROWS_BYTES = 171 << 10;

/* With several rows a block may need more than that. It still leaves room for a small kernel. */
constexpr int LEAST_SLOTS = 2;
constexpr int NEIGHBOUR_BYTES = 12 << 10;

/* What a warp has in flight before each stage. About 50 kB an SM keep the memory busy; more would
 * only lengthen the queue in which the small stages, and the first stage's results, have to wait.
 */
constexpr int EAGER_BYTES[] = {4400, 2800};

/* With all of a segment in one task. */
Job whole_job(const Product &p, int bundles, int bundle_rows)
{
    Job job = {p, __builtin_ctz(p.split())};
    job.bundles = bundles;
    job.bundle_rows = bundle_rows;
    job.groups = p.group_rows ? p.weights.rows / p.group_rows : 1;
    job.task_tiles = job.segment_tiles = p.weights.tiles() / job.groups;
    job.segment_tasks = 1;
    job.panel_bytes = p.weights.panel_bytes();
    job.panel_units = 1;
    if (p.weights.codec != Codec::BLOCKS)
        with_codec(p.weights.codec, [&](auto codec) {
            job.panel_units = PANEL_STEPS / UNIT_STEPS<decltype(codec)>;
        });
    return job;
}

void set_task_tiles(Job &job, int tiles)
{
    job.task_tiles = tiles;
    job.segment_tasks = RQ_CEIL_DIV(job.segment_tiles, tiles);
}

int unit_bytes(const Job &job)
{
    return job.panel_bytes / job.panel_units;
}

int tile_runs(const Job &job)
{
    return (job.product.gated() ? 2 : 1) << job.split_bits;
}

int tasks(const Job &job)
{
    return job.bundles * job.groups * job.segment_tasks;
}

/* How long a task takes, in bytes. Unpacking a narrow type costs what this many would. */
int64_t task_cost(const Job &job)
{
    const Codec codec = job.product.weights.codec;
    const int least_panel_cost = codec == Codec::BLOCKS                      ? 6000
                                 : is_common(codec) || takes_integers(codec) ? 2400
                                                                             : 3600;
    const int64_t panels =
        job.task_tiles * (job.product.gated() ? 2 : 1) * (job.product.weights.cols / PANEL_COLS);
    return panels * std::max(job.panel_bytes, least_panel_cost);
}

/* Shortens the slowest job's tasks, a little at a time, for as long as there are SMs for them. */
void deal_blocks(Job *jobs, int count, int processors)
{
    for (int i = 0; i < count; i++)
        processors -= tasks(jobs[i]);
    for (uint32_t stuck = 0; stuck != (1U << count) - 1;) {
        const auto cost = [&](const Job &job) {
            return stuck >> (&job - jobs) & 1 ? 0 : task_cost(job);
        };
        Job &job = *std::max_element(jobs, jobs + count,
                                     [&](const Job &a, const Job &b) { return cost(a) < cost(b); });
        Job shorter = job;
        set_task_tiles(shorter, std::max(job.task_tiles - 1 - job.task_tiles / 64, 1));
        const int more = tasks(shorter) - tasks(job);
        if (job.task_tiles == 1 || more > std::max(processors, 0)) {
            stuck |= 1U << (&job - jobs);
        } else {
            job = shorter;
            processors -= more;
        }
    }
}

/* One layout for all the jobs, up to the rings. */
Layout lay_out(const Job *jobs, int count, const rq_codebooks *books)
{
    int table_bytes = 0, sums_bytes = 0, bundle_rows = 0;
    Layout layout = {};
    layout.books = books;
    BookRange &range = layout.book_range = book_range(RQ_F32);
    for (const Job *job = jobs; job < jobs + count; job++) {
        const Matrix &m = job->product.weights;
        with_codec(m.codec == Codec::BLOCKS ? Codec::HALVES : m.codec, [&](auto codec) {
            layout.row_bytes =
                std::max(layout.row_bytes, m.steps() * Dots<decltype(codec), 1>::STEP_BYTES);
            table_bytes = std::max(table_bytes, decltype(codec)::TABLE_BYTES);
        });
        layout.has_rare |= !is_common(m.codec);
        const BookRange needed = book_range(m.type);
        range = {std::min(range.first, needed.first), std::max(range.end, needed.end)};
        sums_bytes = std::max<int>(sums_bytes, job->task_tiles * tile_runs(*job) *
                                                   job->bundle_rows * TILE_PAIRS * sizeof(float2));
        bundle_rows = std::max(bundle_rows, job->bundle_rows);
        layout.ring_bytes = std::max(layout.ring_bytes, RQ_ROUND_UP(unit_bytes(*job), CACHE_LINE));
    }
    if (bundle_rows > 1) /* two quads load together, each half a line of its own row */
        layout.row_bytes = RQ_ROUND_UP(layout.row_bytes, CACHE_LINE) + CACHE_LINE / 2;
    layout.books_at = table_bytes - range.first;
    layout.input_at = table_bytes + std::max(range.end - range.first, 0);
    layout.sums_at = layout.input_at + bundle_rows * layout.row_bytes;
    layout.rings_at = RQ_ROUND_UP(layout.sums_at + sums_bytes, CACHE_LINE);
    return layout;
}

/* The shared memory that a layout takes with that many times its rings. */
int room_for(const Layout &layout, int times)
{
    return STATIC_BYTES + layout.rings_at + times * WARPS * layout.ring_bytes;
}

/* Lets rings of one slot grow into `room`, and returns the layout's size. */
size_t grow_rings(Layout &layout, Job *jobs, int count, int room)
{
    const int share = (room - STATIC_BYTES - layout.rings_at) / WARPS / CACHE_LINE * CACHE_LINE;
    layout.ring_bytes = std::max(share, layout.ring_bytes);
    for (Job *job = jobs; job < jobs + count; job++)
        job->slots = std::min(layout.ring_bytes / unit_bytes(*job), MAX_SLOTS);
    return layout.rings_at + WARPS * layout.ring_bytes;
}

/* Whether the kernel for that many rows has the product's arithmetic. */
bool suits_few_rows(const Product &p, int rows)
{
    if (rows == 1)
        return can_stream(p);
    if (rows > FEW_ROWS || p.weights.codec == Codec::BLOCKS)
        return false;
    return p.routed() ? !p.grouped : !takes_integers(p.weights.codec);
}

/* Adds a stage's jobs after the first `count`, and returns how many blocks it has. */
int add_stage(FewRowsLaunch &launch, int stage, int count, const Products &products, int processors)
{
    Job *const jobs = launch.jobs + count;
    std::transform(products.begin(), products.end(), jobs, [&](const Product &p) {
        return p.routed() ? whole_job(p, launch.rows * p.picks_per_row, 1)
                          : whole_job(p, 1, launch.rows);
    });
    deal_blocks(jobs, products.count, processors);
    int blocks = 0;
    for (int i = 0; i < products.count; i++) {
        jobs[i].eager = std::max(EAGER_BYTES[stage] / unit_bytes(jobs[i]), 1);
        jobs[i].first_block = blocks;
        launch.last_blocks[stage][count + i] = blocks += tasks(jobs[i]);
    }
    return blocks;
}

} // namespace

std::optional<FewRowsPlan> plan_few_rows(const Card &card, int rows, const rq_codebooks *books,
                                         const Products &first, const Products &second)
{
    const auto suits = [&](const Product &p) { return suits_few_rows(p, rows); };
    if (first.count + second.count > FewRowsLaunch::MAX_JOBS ||
        !std::all_of(first.begin(), first.end(), suits) ||
        !std::all_of(second.begin(), second.end(), suits))
        return {};
    FewRowsPlan plan{};
    FewRowsLaunch &launch = plan.launch;
    launch.rows = rows;
    plan.blocks = std::max(add_stage(launch, 0, 0, first, card.processors),
                           add_stage(launch, 1, first.count, second, card.processors));
    if (second.count && plan.blocks > card.processors) /* the barrier needs all blocks at once */
        return {};

    const int count = first.count + second.count, shared_bytes = card.shared_bytes;
    Layout &layout = launch.layout = lay_out(launch.jobs, count, books);
    /* Several rows are only worth it if their inputs leave room for rings that keep the memory
     * busy.
     */
    const int most_room = shared_bytes - NEIGHBOUR_BYTES;
    if (rows == 1 ? room_for(layout, 1) > shared_bytes : room_for(layout, LEAST_SLOTS) > most_room)
        return {};
    const bool needs_more = rows > 1 && room_for(layout, LEAST_SLOTS + 1) > FEW_ROWS_BYTES;
    plan.shared_bytes = grow_rings(layout, launch.jobs, count,
                                   needs_more ? most_room : std::min(FEW_ROWS_BYTES, shared_bytes));
    return plan;
}

/* What does not fit in one launch is split up. One row's products share as few launches as hold
 * them, and a product that none holds goes the way of many rows. */
StagePlan plan_stage(const Card &card, int rows, const rq_codebooks *books,
                     const Products &products)
{
    StagePlan plan;
    if (const auto whole = plan_few_rows(card, rows, books, products)) {
        plan.few_rows.push_back(*whole);
        return plan;
    }
    Products sharing; /* those of the last launch */
    for (const Product &p : products) {
        Products more = sharing;
        more.add(p);
        const auto alone = rows == 1 ? plan_few_rows(card, rows, books, p) : std::nullopt;
        const auto shared =
            alone && sharing.count ? plan_few_rows(card, rows, books, more) : std::nullopt;
        if (shared) {
            plan.few_rows.back() = *shared;
            sharing = more;
        } else if (alone) {
            plan.few_rows.push_back(*alone);
            sharing = p;
        } else if (const auto many = plan_many_rows(card, rows, books, p)) {
            plan.many_rows.push_back(*many);
        } else {
            plan.rest.add(p);
        }
    }
    return plan;
}

} // namespace rq::cuda::decode
