#include "backend/cuda/experts/on_host.cuh"

extern "C" {
#include "base/clock.h"
}

namespace rq::cuda
{
namespace
{

/* Only the CPU's picks cost time, so those of a large batch count for one part in this many. */
constexpr unsigned PICK_PARTS = 8;

constexpr int REVIEW_STEPS = 8;
/* Swaps may take this share of the time, and at most about this long at once. */
constexpr double SWAP_SHARE = 0.1, LONGEST_PAUSE = 0.03;
constexpr double REMEMBER_SECONDS = 300;

} // namespace

void HostScratch::plan(Arena &arena, const rq_network &network, const rq_backend_options &options)
{
    if (options.experts.on_host)
        *this = {arena.take<unsigned>(rq_all_experts(&network)), arena.take<bool>(1),
                 arena.take<uint8_t>(Uploader::LANES * Uploader::landing_bytes(network))};
}

HostExperts::HostExperts(Queue &queue, const rq_network &network, const rq_backend_options &options,
                         const Weights &weights)
    : queue_(queue), network_(network), options_(options), weights_(weights), uploader_(queue),
      counts_(rq_all_experts(&network))
{
}

HostExperts::~HostExperts()
{
    relay_.stop();
    if (unreviewed_steps_)
        take_counts();
    if (rows_)
        remember();
    for (const cudaEvent_t event : {step_done_, staging_free_[UP], staging_free_[DOWN]})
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
    uploader_.open(network_, scratch.landings, rq_host_experts_memory(experts), pool);
    if (options_.experts.copied && !uploader_.is_direct() && options_.notify)
        options_.notify("the driver refused to pin the experts on the host, as it does under WSL2 "
                        "or when memory is short, so prompts will be read several times as slowly");
    queue_.check(
        cudaEventCreateWithFlags(&step_done_, cudaEventDisableTiming | cudaEventBlockingSync));
    for (cudaEvent_t &event : staging_free_)
        queue_.check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming));
    reviewed_at_ = remembered_at_ = rq_seconds();
    return relay_.open(queue_, experts, pool, network_.shape, scratch.abandoned, err);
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

/* Nothing is running. The expert that leaves the GPU comes back from the file. */
void HostExperts::swap(rq_swap slots)
{
    for (const Half half : {UP, DOWN})
        send(slots.layer, slots.host_slot, weights_.origin(slots.layer, slots.gpu_slot), half);
    uploader_.deliver();
    rq_placement_swap(&placement_, slots);
    size_t origins[RQ_MAX_EXPERTS];
    const rq_slot_map &map = placement_.layers[slots.layer];
    for (int e = 0; e < map.experts; e++)
        origins[e] = weights_.origin(slots.layer, map.slot_of[e]);
    queue_.copy(weights_.layers[slots.layer].origins, origins, map.experts * sizeof *origins);
    queue_.finish(nullptr); /* the host's slot has been read; a failure is kept for later */
    rq_host_experts_refill(experts_.get(), slots.layer, slots.host_slot);
    swaps_++;
}

void HostExperts::review()
{
    if (options_.experts.fixed || unreviewed_steps_ < REVIEW_STEPS)
        return;
    take_counts();
    const double start = rq_seconds();
    credit_ = std::min(credit_ + SWAP_SHARE * (start - reviewed_at_), LONGEST_PAUSE);
    for (rq_swap slots;
         rq_seconds() - start < credit_ && rq_placement_suggest(&slots, &placement_);)
        swap(slots);
    reviewed_at_ = rq_seconds();
    credit_ -= reviewed_at_ - start;
    if (reviewed_at_ - remembered_at_ > REMEMBER_SECONDS) {
        remember();
        remembered_at_ = reviewed_at_;
    }
}

void HostExperts::begin(int rows, bool unobserved, bool patient)
{
    patient_ = patient;
    rows_ = rows;
    on_cpu_ = unobserved && rows <= RQ_DECODE_ROWS;
    unreviewed_steps_ += options_.experts.fixed ? 0 : on_cpu_ ? 1 : REVIEW_STEPS;
    if (on_cpu_)
        relay_.start();
}

void HostExperts::end()
{
    running_ = on_cpu_;
    if (running_)
        queue_.check(cudaEventRecord(step_done_, queue_.stream()));
}

bool HostExperts::await_step()
{
    if (!running_)
        return false;
    queue_.check(cudaEventSynchronize(step_done_));
    relay_.stop();
    running_ = false;
    return relay_.take_abandoned(queue_);
}

void HostExperts::count(RouteArgs &args, int layer) const
{
    args.counts =
        options_.experts.fixed ? nullptr : scratch_.counts + rq_experts_before(&network_, layer);
    args.count_weight = on_cpu_ ? PICK_PARTS : 1;
}

Picks HostExperts::picks(int layer, const Routing &routing) const
{
    return {routing, weights_.layers[layer].origins,       weights_.staging_at, layer,
            rows_,   placement_.layers[layer].experts_used};
}

void HostExperts::send(int layer, int slot, size_t origin, Half half)
{
    const rq_expert &expert = *rq_host_expert(experts_.get(), layer, slot);
    const LayerWeights &layout = weights_.layers[layer];
    if (half == DOWN)
        return uploader_.send(expert.down, origin, layout[RQ_W_EXPERT_DOWN]);
    uploader_.send(expert.gate, origin, layout[RQ_W_EXPERT_GATE]);
    uploader_.send(expert.up, origin, layout[RQ_W_EXPERT_UP]);
}

/* The host enqueues far ahead of the device, so the lanes start as soon as the last staged experts
 * are done with. If those had another layout, either half may lie over both of theirs. */
void HostExperts::stage(int layer, Half half)
{
    const LayerWeights &now = weights_.layers[layer], &last = weights_.layers[last_staged_];
    const bool alike =
        now.slot_bytes == last.slot_bytes && now[RQ_W_EXPERT_DOWN].at == last[RQ_W_EXPERT_DOWN].at;
    uploader_.wait_for(staging_free_[alike ? half : DOWN]);
    for (int slot = now.resident; slot < placement_.layers[layer].experts; slot++)
        send(layer, slot, weights_.origin(layer, slot), half);
    uploader_.deliver();
}

void HostExperts::before_up(int layer, const Routing &routing, Operand input)
{
    if (has_any(layer))
        on_cpu_ ? relay_.ask(queue_, picks(layer, routing), input) : stage(layer, UP);
}

void HostExperts::before_down(int layer)
{
    if (on_cpu_ || !has_any(layer))
        return;
    queue_.check(cudaEventRecord(staging_free_[UP], queue_.stream()));
    stage(layer, DOWN);
}

void HostExperts::after_down(int layer, const Routing &routing, Operand outputs)
{
    if (!has_any(layer))
        return;
    if (on_cpu_)
        return relay_.collect(queue_, picks(layer, routing), outputs, patient_);
    queue_.check(cudaEventRecord(staging_free_[DOWN], queue_.stream()));
    last_staged_ = layer;
}

} // namespace rq::cuda
