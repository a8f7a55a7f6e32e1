/* Dealing streamed products out to blocks, and laying out their shared memory. */
#include <algorithm>

#include "backend/cuda/stream/dots.cuh"
#include "backend/cuda/stream/launch.cuh"
#include "backend/cuda/stream/ring.cuh"

namespace rq::cuda::stream
{
namespace
{

constexpr int STATIC_BYTES = 3 << 10; /* the kernels' own shared memory, and the driver's */

/* Over half of an SM's shared memory keeps two blocks of a launch off the same SM, where they would
 * take twice as long. This much still leaves room for attention to start beside one. */
constexpr int LONE_BYTES = 171 << 10;

/* With several rows a block may need more than that. It still leaves room for a small kernel. */
constexpr int LEAST_SLOTS = 2;
constexpr int NEIGHBOUR_BYTES = 12 << 10;

/* What a warp has in flight before each stage. About 50 kB an SM keep the memory busy; more would
 * only lengthen the queue in which the small stages, and the first stage's results, have to wait.
 */
constexpr int EAGER_BYTES[] = {4400, 2800};

/* A crowd's blocks come two to an SM, so that one computes while the other starts or ends. */
constexpr int CROWD_BYTES = 113 << 10;
constexpr int CROWD_WAVES = 3; /* of blocks that there should be, for an even finish */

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
    const int least_panel_cost = job.product.weights.codec == Codec::BLOCKS ? 6000 : 2400;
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
    int sums_bytes = 0, bundle_rows = 0;
    Layout layout = {};
    layout.books = books;
    BookRange &range = layout.book_range = book_range(RQ_F32);
    for (const Job *job = jobs; job < jobs + count; job++) {
        const Matrix &m = job->product.weights;
        with_codec(m.codec == Codec::BLOCKS ? Codec::HALVES : m.codec, [&](auto codec) {
            layout.row_bytes =
                std::max(layout.row_bytes, m.steps() * Dots<decltype(codec), 1>::STEP_BYTES);
        });
        layout.has_table |= m.codec == Codec::IQ2;
        layout.has_blocks |= m.codec == Codec::BLOCKS;
        const BookRange needed = book_range(m.type);
        range = {std::min(range.first, needed.first), std::max(range.end, needed.end)};
        sums_bytes = std::max<int>(sums_bytes, job->task_tiles * tile_runs(*job) *
                                                   job->bundle_rows * TILE_PAIRS * sizeof(float2));
        bundle_rows = std::max(bundle_rows, job->bundle_rows);
        layout.ring_bytes = std::max(layout.ring_bytes, RQ_ROUND_UP(unit_bytes(*job), CACHE_LINE));
    }
    if (bundle_rows > 1) /* two quads load together, each half a line of its own row */
        layout.row_bytes = RQ_ROUND_UP(layout.row_bytes, CACHE_LINE) + CACHE_LINE / 2;
    const int table_bytes = layout.has_table ? Iq2Codec::TABLE_BYTES : 0;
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

class LonePlan
{
public:
    LonePlan(Queue &queue, int rows, const rq_codebooks *books) : queue_(queue), books_(books)
    {
        launch_.rows = rows;
    }

    void add_stage(int stage, const Products &products)
    {
        const int first = count_, rows = launch_.rows;
        for (const Product &p : products)
            launch_.jobs[count_++] =
                p.routed() ? whole_job(p, rows * p.picks_per_row, 1) : whole_job(p, 1, rows);
        deal_blocks(launch_.jobs + first, count_ - first, queue_.card().processors);
        int blocks = 0;
        for (int i = first; i < count_; i++) {
            Job &job = launch_.jobs[i];
            job.eager = std::max(EAGER_BYTES[stage] / unit_bytes(job), 1);
            job.first_block = blocks;
            launch_.last_blocks[stage][i] = blocks += tasks(job);
        }
        blocks_ = std::max(blocks_, blocks);
        launch_.layout = lay_out(launch_.jobs, count_, books_);
    }

    bool fits_at_once() const { return blocks_ <= queue_.card().processors; }

    /* Whether the rows' inputs leave room for rings that can keep the memory busy. */
    bool has_room() const
    {
        return launch_.rows == 1 || room_for(launch_.layout, LEAST_SLOTS) <= most_room();
    }

    void launch(Turn turn, unsigned *barrier = nullptr, Turn second_turn = {})
    {
        launch_.barrier = barrier;
        launch_.second_turn = second_turn;
        const int wanted = launch_.rows == 1 ? 0 : room_for(launch_.layout, LEAST_SLOTS + 1);
        const int room = wanted > LONE_BYTES
                             ? most_room()
                             : std::min<int>(LONE_BYTES, queue_.card().shared_bytes);
        const size_t shared_bytes = grow_rings(launch_.layout, launch_.jobs, count_, room);
        launch_lone(queue_, turn, launch_, blocks_, shared_bytes);
    }

private:
    int most_room() const { return static_cast<int>(queue_.card().shared_bytes) - NEIGHBOUR_BYTES; }

    Queue &queue_;
    const rq_codebooks *books_;
    LoneLaunch launch_{};
    int count_ = 0, blocks_ = 0;
};

/* Whether the kernel for several rows has the product's arithmetic. */
bool suits_lone(const Product &p, int rows)
{
    if (rows == 1)
        return can_stream(p.weights, p.up);
    if (rows > LONE_ROWS || p.weights.codec == Codec::BLOCKS)
        return false;
    return p.routed() ? !p.grouped : !takes_integers(p.weights);
}

void stream_crowd(Queue &queue, const Product &p, int rows, const rq_codebooks *books)
{
    CrowdLaunch launch = {
        {}, rows, whole_job(p, p.max_bundles(rows, STREAM_BUNDLE), STREAM_BUNDLE)};
    Job &job = launch.job;
    const int wanted_tasks = CROWD_WAVES * 2 * queue.card().processors;
    const int segments = job.bundles * job.groups;
    /* A task is one to eight runs for every warp. */
    const int round_tiles = WARPS / tile_runs(job);
    const int rounds = segments * job.segment_tiles / round_tiles / wanted_tasks;
    set_task_tiles(job, std::min(round_tiles * std::clamp(rounds, 1, 8), job.segment_tiles));
    const int room = std::min<int>(CROWD_BYTES, queue.card().shared_bytes);
    launch.layout = lay_out(&job, 1, books);
    const size_t shared_bytes = grow_rings(launch.layout, &job, 1, room);
    launch_crowd(queue, launch, tasks(job), shared_bytes);
}

} // namespace
} // namespace rq::cuda::stream

namespace rq::cuda
{

bool streams_at_once(Queue &queue, const Products &products, int rows)
{
    if (!std::all_of(products.begin(), products.end(),
                     [&](const Product &p) { return stream::suits_lone(p, rows); }))
        return false;
    stream::LonePlan plan(queue, rows, nullptr);
    plan.add_stage(0, products);
    return plan.has_room();
}

void stream_at_once(Queue &queue, const Stage &stage, int rows, const rq_codebooks *books)
{
    stream::LonePlan plan(queue, rows, books);
    plan.add_stage(0, stage.products);
    plan.launch(stage.turn);
}

void stream_some(Queue &queue, const Products &products, int rows, const rq_codebooks *books)
{
    Products lone;
    for (const Product &p : products)
        if (is_streamed(p, rows))
            rows == 1 ? lone.add(p) : stream::stream_crowd(queue, p, rows, books);
    if (lone.count)
        stream_at_once(queue, {lone, queue.next_turn()}, rows, books);
}

void stream_two_stages(Queue &queue, const Stage &first, const Stage &second, int rows,
                       unsigned *barrier, const rq_codebooks *books)
{
    stream::LonePlan both(queue, rows, books);
    both.add_stage(0, first.products);
    both.add_stage(1, second.products);
    if (both.fits_at_once() && both.has_room())
        return both.launch(first.turn, barrier, second.turn);
    stream_at_once(queue, first, rows, books);
    stream_at_once(queue, second, rows, books);
}

} // namespace rq::cuda
