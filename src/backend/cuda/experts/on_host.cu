/* Where the experts are: opening, counting picks, and moving the busy ones in. */
#include "backend/cuda/experts/on_host.cuh"

extern "C" {
#include "base/clock.h"
}

namespace rq::cuda
{
namespace
{

/* A prompt's picks share their experts' time, so they count for one part in this many. */
constexpr unsigned PICK_PARTS = 8;

constexpr int REVIEW_STEPS = 8;
/* Swaps may take this share of the time, and at most about this long at once. */
constexpr double SWAP_SHARE = 0.1, LONGEST_PAUSE = 0.03;
constexpr double REMEMBER_SECONDS = 300;

} // namespace

void HostScratch::plan(Arena &arena, const rq_network &network, const rq_backend_options &options)
{
    if (!options.experts.on_host)
        return;
    const size_t fetch_bytes = fetch_landing_bytes(network);
    *this = {arena.take<unsigned>(rq_all_experts(&network)),
             arena.take<bool>(1),
             arena.take<uint8_t>(Uploader::LANES * rq_host_matrix_read_bytes(&network)),
             {arena.take<FetchList>(1), arena.take<uint8_t>(fetch_bytes), fetch_bytes}};
}

HostExperts::HostExperts(Queue &queue, const rq_network &network, const rq_backend_options &options,
                         const Weights &weights)
    : queue_(queue), network_(network), options_(options), weights_(weights),
      uploader_(queue, weights), counts_(rq_all_experts(&network))
{
    std::fill(std::begin(rates_), std::end(rates_), rq_usual_way_rates());
}

HostExperts::~HostExperts()
{
    relay_.stop();
    if (unreviewed_steps_)
        take_counts();
    if (rows_)
        remember();
    for (const cudaEvent_t event :
         {step_done_, staging_free_[UP], staging_free_[DOWN], crossing_[0], crossing_[1]})
        if (event)
            cudaEventDestroy(event);
    rq_placement_free(&placement_);
}

/* Counts that were only remembered can be done without. */
rq_status HostExperts::assign_slots(rq_error *err)
{
    const rq_expert_options &o = options_.experts;
    RQ_TRY(rq_placement_init(&placement_, &network_, o.on_host, err));
    const rq_status loaded =
        o.counts.text[0] ? rq_placement_load(&placement_, o.counts.text, err) : RQ_OK;
    return o.fixed ? loaded : RQ_OK;
}

void HostExperts::remember() const
{
    const rq_expert_options &o = options_.experts;
    if (o.counts.text[0] && !o.fixed)
        rq_placement_save(&placement_, o.counts.text, nullptr);
}

rq_status HostExperts::open(HostScratch scratch, rq_pool *pool, rq_progress progress, rq_error *err)
{
    rq_backend_options options = options_;
    options.progress = progress;
    rq_host_experts *experts;
    RQ_TRY(rq_host_experts_open(&experts, &network_, &placement_, &options, pool, err));
    experts_.reset(experts);
    scratch_ = scratch;
    if (!uploader_.pin(experts, placement_, !options_.experts.unpinned) && options_.notify)
        options_.notify("the driver refused to pin all the experts on the host, as it does under "
                        "WSL2 or when memory is short, so they will run more slowly");
    uploader_.open(network_, scratch.landings, pool);
    for (cudaEvent_t &event : crossing_)
        queue_.check(cudaEventCreate(&event));
    queue_.check(
        cudaEventCreateWithFlags(&step_done_, cudaEventDisableTiming | cudaEventBlockingSync));
    for (cudaEvent_t &event : staging_free_)
        queue_.check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    reviewed_at_ = remembered_at_ = rq_seconds();
    RQ_TRY(relay_.open(
        queue_, network_.shape, std::min<int>(options_.max_rows, RQ_SHARED_ROWS), scratch.abandoned,
        scratch.fetch.list, pool, [this] { answer(); }, err));
    if (options_.peers)
        relay_.never_abandon();
    return RQ_OK;
}

void HostExperts::take_counts()
{
    const size_t bytes = counts_.size() * sizeof counts_[0];
    queue_.copy(counts_.data(), scratch_.counts, bytes);
    queue_.check(cudaMemsetAsync(scratch_.counts, 0, bytes, queue_.stream()));
    if (queue_.finish(nullptr) == RQ_OK)
        rq_placement_count(&placement_, counts_.data(), 1.0F / PICK_PARTS);
    unreviewed_steps_ = 0;
}

void HostExperts::keep_failure(rq_status status, const rq_error &why)
{
    if (status != RQ_OK)
        queue_.fail_step(status, why);
}

void HostExperts::send_origins(int layer)
{
    const rq_slot_map &map = placement_.layers[layer];
    size_t origins[RQ_MAX_EXPERTS];
    for (int e = 0; e < map.experts; e++)
        origins[e] = weights_.origin(layer, map.slot_of[e]);
    queue_.copy(weights_.layers[layer].origins, origins, map.experts * sizeof *origins);
    queue_.finish(nullptr); /* a failure is kept for later */
}

/* Nothing is running. The expert that leaves the GPU comes back from the file. */
void HostExperts::swap(rq_swap slots)
{
    for (const Half half : {UP, DOWN})
        add(slots.layer, slots.host_slot, weights_.origin(slots.layer, slots.gpu_slot), half);
    uploader_.deliver();
    rq_placement_swap(&placement_, slots);
    send_origins(slots.layer); /* it waits, so the host's slot has been read */
    rq_error why;
    keep_failure(rq_host_experts_refill(experts_.get(), slots.layer, slots.host_slot, &why), why);
    traffic_.swaps++;
}

/* Within the host, busy experts on disk take the places of idle copies. */
void HostExperts::rebalance(double seconds)
{
    const auto changed = std::make_unique<bool[]>(placement_.layer_count);
    rq_error why;
    keep_failure(rq_host_experts_rebalance(experts_.get(), seconds, changed.get(), &why), why);
    for (int layer = 0; layer < placement_.layer_count; layer++)
        if (changed[layer])
            send_origins(layer);
}

void HostExperts::review()
{
    if (!unreviewed_steps_ || (decoding_ && unreviewed_steps_ < REVIEW_STEPS))
        return;
    take_counts();
    const double start = rq_seconds();
    credit_ = std::min(credit_ + SWAP_SHARE * (start - reviewed_at_), LONGEST_PAUSE);
    for (rq_swap slots;
         rq_seconds() - start < credit_ && rq_placement_suggest(&slots, &placement_);)
        swap(slots);
    rebalance(credit_ - (rq_seconds() - start));
    reviewed_at_ = rq_seconds();
    credit_ -= reviewed_at_ - start;
    if (reviewed_at_ - remembered_at_ > REMEMBER_SECONDS) {
        remember();
        remembered_at_ = reviewed_at_;
    }
}

rq_host_traffic HostExperts::traffic() const
{
    rq_host_traffic traffic = traffic_;
    traffic.disk_bytes = rq_host_disk_bytes(experts_.get());
    return traffic;
}

void HostExperts::count(RouteArgs &args, int layer) const
{
    args.counts =
        options_.experts.fixed ? nullptr : scratch_.counts + rq_experts_before(&network_, layer);
    args.count_weight = decoding_ ? PICK_PARTS : 1;
}

void HostExperts::add(int layer, int slot, size_t origin, Half half)
{
    for (const rq_weight_role role : EXPERT_ROLES)
        if ((role == RQ_W_EXPERT_DOWN) == (half == DOWN))
            uploader_.add(layer, slot, role, origin);
}

} // namespace rq::cuda
