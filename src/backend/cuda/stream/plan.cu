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

/* What a warp has in flight before each stage. About 50 kB an SM keep the memory busy; more would
 * only lengthen the queue in which the small stages, and the first stage's results, have to wait.
 */
constexpr int EAGER_BYTES[] = {4400, 2800};

/* A crowd's blocks come two to an SM, so that one computes while the other starts or ends. */
constexpr int CROWD_BYTES = 113 << 10;
constexpr int CROWD_WAVES = 3; /* of blocks that there should be, for an even finish */

/* With all of a segment in one task. */
Job whole_job(const Product &p)
{
    Job job = {p, __builtin_ctz(p.split())};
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

int lone_blocks(const Job &job)
{
    return std::max(job.product.picks_per_row, 1) * job.groups * job.segment_tasks;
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
        processors -= lone_blocks(jobs[i]);
    for (uint32_t stuck = 0; stuck != (1U << count) - 1;) {
        const auto cost = [&](const Job &job) {
            return stuck >> (&job - jobs) & 1 ? 0 : task_cost(job);
        };
        Job &job = *std::max_element(jobs, jobs + count,
                                     [&](const Job &a, const Job &b) { return cost(a) < cost(b); });
        Job shorter = job;
        set_task_tiles(shorter, std::max(job.task_tiles - 1 - job.task_tiles / 64, 1));
        const int more = lone_blocks(shorter) - lone_blocks(job);
        if (job.task_tiles == 1 || more > std::max(processors, 0)) {
            stuck |= 1U << (&job - jobs);
        } else {
            job = shorter;
            processors -= more;
        }
    }
}

/* One layout for all the jobs, within `room` if every ring then has a slot. Returns its size. */
size_t lay_out(Layout &layout, Job *jobs, int count, int bundle_rows, int room,
               const rq_codebooks *books)
{
    int sums_bytes = 0, largest_unit = 0;
    layout = {};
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
        sums_bytes = std::max<int>(sums_bytes, job->task_tiles * tile_runs(*job) * bundle_rows *
                                                   TILE_PAIRS * sizeof(float2));
        largest_unit = std::max(largest_unit, unit_bytes(*job));
    }
    const int table_bytes = layout.has_table ? Iq2Codec::TABLE_BYTES : 0;
    layout.books_at = table_bytes - range.first;
    layout.input_at = table_bytes + std::max(range.end - range.first, 0);
    layout.sums_at = layout.input_at + bundle_rows * layout.row_bytes;
    layout.rings_at = RQ_ROUND_UP(layout.sums_at + sums_bytes, CACHE_LINE);
    const int share = (room - STATIC_BYTES - layout.rings_at) / WARPS / CACHE_LINE * CACHE_LINE;
    layout.ring_bytes = std::max(share, RQ_ROUND_UP(largest_unit, CACHE_LINE));
    for (Job *job = jobs; job < jobs + count; job++)
        job->slots = std::min(layout.ring_bytes / unit_bytes(*job), MAX_SLOTS);
    return layout.rings_at + WARPS * layout.ring_bytes;
}

class LonePlan
{
public:
    explicit LonePlan(Queue &queue) : queue_(queue) {}

    /* Returns whether the stage has anything to stream. */
    bool add_stage(int stage, const Products &products)
    {
        const int first = count_;
        for (const Product &p : products)
            if (is_streamed(p, 1))
                launch_.jobs[count_++] = whole_job(p);
        deal_blocks(launch_.jobs + first, count_ - first, queue_.card().processors);
        int blocks = 0;
        for (int i = first; i < count_; i++) {
            Job &job = launch_.jobs[i];
            job.eager = std::max(EAGER_BYTES[stage] / unit_bytes(job), 1);
            job.first_block = blocks;
            launch_.last_blocks[stage][i] = blocks += lone_blocks(job);
        }
        blocks_ = std::max(blocks_, blocks);
        return count_ > first;
    }

    bool fits_at_once() const { return blocks_ <= queue_.card().processors; }

    void launch(Turn turn, const rq_codebooks *books, unsigned *barrier = nullptr,
                Turn second_turn = {})
    {
        launch_.barrier = barrier;
        launch_.second_turn = second_turn;
        const int room = std::min<int>(LONE_BYTES, queue_.card().shared_bytes);
        const size_t shared_bytes = lay_out(launch_.layout, launch_.jobs, count_, 1, room, books);
        launch_lone(queue_, turn, launch_, blocks_, shared_bytes);
    }

private:
    Queue &queue_;
    LoneLaunch launch_{};
    int count_ = 0, blocks_ = 0;
};

void stream_crowd(Queue &queue, const Product &p, int rows, const rq_codebooks *books)
{
    CrowdLaunch launch = {{}, rows, whole_job(p)};
    Job &job = launch.job;
    const int wanted_tasks = CROWD_WAVES * 2 * queue.card().processors;
    const int segments = p.max_bundles(rows, STREAM_BUNDLE) * job.groups;
    /* A task is one to eight runs for every warp. */
    const int round_tiles = WARPS / tile_runs(job);
    const int rounds = segments * job.segment_tiles / round_tiles / wanted_tasks;
    set_task_tiles(job, std::min(round_tiles * std::clamp(rounds, 1, 8), job.segment_tiles));
    const int room = std::min<int>(CROWD_BYTES, queue.card().shared_bytes);
    const size_t shared_bytes = lay_out(launch.layout, &job, 1, STREAM_BUNDLE, room, books);
    launch_crowd(queue, launch, segments * job.segment_tasks, shared_bytes);
}

} // namespace
} // namespace rq::cuda::stream

namespace rq::cuda
{

void stream_matvec(Queue &queue, const Products &products, int rows, const rq_codebooks *books)
{
    if (rows == 1) {
        stream::LonePlan plan(queue);
        if (plan.add_stage(0, products))
            plan.launch(queue.next_turn(), books);
        return;
    }
    for (const Product &p : products)
        if (is_streamed(p, rows))
            stream::stream_crowd(queue, p, rows, books);
}

void stream_two_stages(Queue &queue, const Stage &first, const Stage &second, unsigned *barrier,
                       const rq_codebooks *books)
{
    stream::LonePlan both(queue);
    both.add_stage(0, first.products);
    both.add_stage(1, second.products);
    if (both.fits_at_once())
        return both.launch(first.turn, books, barrier, second.turn);
    for (const Stage *stage : {&first, &second}) {
        stream::LonePlan plan(queue);
        plan.add_stage(0, stage->products);
        plan.launch(stage->turn, books);
    }
}

} // namespace rq::cuda
