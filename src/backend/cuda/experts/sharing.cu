/* The host's experts within a step: which cross the bus, and which the CPU computes. */
#include <utility>

#include "backend/cuda/experts/on_host.cuh"

extern "C" {
#include "base/clock.h"
}

namespace rq::cuda
{
namespace
{

/* The GPU's own work on about this many rows hides one expert's crossing, less what sharing it out
 * would have saved. */
constexpr int ROWS_TO_HIDE_ONE = 8;

/* A recorded step that expects fewer of a layer's picks on the host has no kernel to fetch any. */
constexpr double LEAST_PICKS_TO_FETCH = 2;

size_t bytes_of(const rq_expert &expert)
{
    return rq_tensor_bytes(&expert.gate) + rq_tensor_bytes(&expert.up) +
           rq_tensor_bytes(&expert.down);
}

} // namespace

void HostExperts::begin(int rows, bool decoding, bool recorded)
{
    rows_ = rows;
    decoding_ = decoding;
    recorded_ = recorded;
    unreviewed_steps_ += !options_.experts.fixed;
    uploader_.report_failure();
    if (recorded)
        relay_.start();
}

void HostExperts::expect(const rq_batch &batch)
{
    if (batch.rows <= RQ_DECODE_ROWS && !rq_is_for_drafter(&batch))
        rq_host_experts_expect_tokens(experts_.get(), batch.tokens, batch.rows);
}

void HostExperts::end()
{
    running_ = recorded_;
    if (running_)
        queue_.check(cudaEventRecord(step_done_, queue_.stream()));
}

bool HostExperts::await_step()
{
    const bool ran = std::exchange(running_, false);
    if (ran) {
        queue_.check(cudaEventSynchronize(step_done_));
        relay_.stop();
        keep_failure(status_, error_);
    }
    return ran && relay_.take_abandoned(queue_);
}

/* ---- A layer's experts cross whole ---- */

bool HostExperts::crosses_whole(int layer) const
{
    return !decoding_ && (rows_ > RQ_SHARED_ROWS || host_slots(layer) * ROWS_TO_HIDE_ONE <= rows_);
}

bool HostExperts::sends_ahead() const
{
    for (int layer = 0; layer < network_.layer_count; layer++)
        if (host_slots(layer) && crosses_whole(layer))
            return true;
    return false;
}

/* The host enqueues far ahead of the device, so the lanes start as soon as the last staged experts
 * are done with. If those had another layout, either half may lie over both of theirs. */
void HostExperts::send_whole(int layer, Half half)
{
    const LayerWeights &now = weights_.layers[layer], &last = weights_.layers[last_staged_];
    const bool alike =
        now.slot_bytes == last.slot_bytes && now[RQ_W_EXPERT_DOWN].at == last[RQ_W_EXPERT_DOWN].at;
    uploader_.wait_for(staging_free_[alike ? half : DOWN]);
    for (int slot = now.resident; slot < placement_.layers[layer].experts; slot++)
        add(layer, slot, weights_.origin(layer, slot), half);
    uploader_.deliver();
}

/* ---- They are shared out ---- */

/* The CPU and the GPU round differently. So under a fixed placement a decode step's rows all stay
 * with the CPU, whatever rows are beside them, and a prompt's are split by rates that never change.
 */
Picks HostExperts::picks(int layer, const Routing &routing) const
{
    const rq_slot_map &map = placement_.layers[layer];
    const double pinned = uploader_.pinned_end(layer) - map.resident;
    const double least = recorded_ ? LEAST_PICKS_TO_FETCH : 0;
    const bool fetches = !options_.exact && layer < network_.layer_count &&
                         !(decoding_ && options_.experts.fixed) &&
                         rows_ * map.experts_used * pinned / map.experts > least;
    return {{layer, rows_, map.experts_used, fetches},
            routing,
            weights_.layers[layer].origins,
            weights_.staging_at,
            recorded_};
}

void HostExperts::learn(rq_way_rates &rates, rq_expert_way way, double work, double seconds) const
{
    if (!options_.experts.fixed)
        rq_way_rates_learn(&rates, way, work, seconds);
}

/* The GPU has asked, so the last split's experts have long arrived. */
void HostExperts::split(const Question &question, bool observed)
{
    Mailbox &box = *relay_.exchange().mailbox;
    if (rq_way_rates *waiting = std::exchange(crossing_rates_, nullptr))
        learn(*waiting, RQ_WAY_FETCHED, split_.work[RQ_WAY_FETCHED] + split_.work[RQ_WAY_STAGED],
              box.fetch_nanoseconds * 1e-9);

    const int layer = question.layer;
    const bool is_stage = layer >= network_.layer_count; /* whose experts have no places */
    const rq_split_terms terms = {&placement_.layers[layer],
                                  bytes_of(*rq_network_experts(&network_, layer)),
                                  question.fetches ? uploader_.pinned_end(layer) : 0,
                                  !is_stage && (observed || !decoding_), !is_stage && observed};
    rq_split_picks(&split_, box.picks, question.rows * question.used, &terms, &rates());
    crossing_rates_ = recorded_ && question.fetches ? &rates() : nullptr;
    traffic_.crossings += split_.count;

    FetchList &list = box.fetches;
    for (list.count = 0; list.count < split_.count; list.count++) {
        const int slot = split_.slots[list.count];
        if (slot >= terms.fetchable_end)
            break;
        const uint8_t *copy = rq_host_expert(experts_.get(), layer, slot)->gate.data;
        list.items[list.count] = {uploader_.device_address(layer, copy),
                                  weights_.origin(layer, slot)};
    }
}

void HostExperts::launch_fetch(int layer)
{
    fetch(queue_, scratch_.fetch, weights_.layers[layer],
          *rq_host_expert(experts_.get(), layer, placement_.layers[layer].resident),
          &relay_.exchange().mailbox->fetch_nanoseconds);
}

/* For a step that is not recorded. The device is idle. Staging has to keep pace with the bus, so if
 * there is any, the CPU computes its own share in the gaps. */
void HostExperts::send_split(const Question &question)
{
    const FetchList &list = relay_.exchange().mailbox->fetches;
    queue_.check(cudaEventRecord(crossing_[0], queue_.stream()));
    if (list.count) {
        queue_.copy(scratch_.fetch.list, &list, sizeof list);
        launch_fetch(question.layer);
    }
    const double staged_before = uploader_.staging_seconds();
    computed_ = split_.count > list.count;
    if (computed_) {
        for (const int16_t *slot = split_.slots + list.count; slot < split_.slots + split_.count;
             slot++)
            for (const Half half : {UP, DOWN})
                add(question.layer, *slot, weights_.origin(question.layer, *slot), half);
        const auto stage = [](void *self) { static_cast<Uploader *>(self)->stage_if_room(); };
        rq_host_experts_set_chore(experts_.get(), stage, &uploader_);
        compute(question);
        rq_host_experts_set_chore(experts_.get(), nullptr, nullptr);
        uploader_.deliver();
    }
    learn(rates(), RQ_WAY_STAGED, split_.work[RQ_WAY_STAGED],
          uploader_.staging_seconds() - staged_before);
    queue_.check(cudaEventRecord(crossing_[1], queue_.stream()));
}

/* The next layer would wait for the GPU anyway. */
void HostExperts::time_crossing()
{
    float milliseconds = 0;
    if (queue_.check(cudaEventSynchronize(crossing_[1])) &&
        queue_.check(cudaEventElapsedTime(&milliseconds, crossing_[0], crossing_[1])))
        learn(rates(), RQ_WAY_FETCHED, split_.work[RQ_WAY_FETCHED] + split_.work[RQ_WAY_STAGED],
              milliseconds * 1e-3);
}

void HostExperts::compute(const Question &question)
{
    const Exchange &x = relay_.exchange();
    const auto own_clock = [&] { return rq_seconds() - uploader_.staging_seconds(); };
    const double start = own_clock();
    if (split_.cpu_picks && status_ == RQ_OK)
        status_ = rq_host_experts_run(experts_.get(), x.outputs, x.inputs, x.mailbox->picks,
                                      question.rows, question.layer, decoding_, &error_);
    learn(rates(), RQ_WAY_CPU, split_.work[RQ_WAY_CPU], own_clock() - start);
    traffic_.host_picks += split_.cpu_picks;
}

/* On the relay's thread. If the CPU has no picks, no kernel waits for a second mark, and the next
 * question could come before it. */
void HostExperts::answer()
{
    const Question question = relay_.exchange().mailbox->question;
    split(question, false);
    relay_.mark(split_.cpu_picks ? SPLIT : ANSWERED);
    compute(question);
    if (split_.cpu_picks)
        relay_.mark(ANSWERED);
}

/* ---- Either ---- */

void HostExperts::before_up(int layer, const Routing &routing, Operand input, bool observed)
{
    if (crosses_whole(layer))
        return send_whole(layer, UP);
    const Picks asked = picks(layer, routing);
    relay_.ask(queue_, asked, input);
    if (recorded_) {
        if (asked.fetches)
            launch_fetch(layer);
        return;
    }
    split_.cpu_picks = 0;
    if (!queue_.check(cudaStreamSynchronize(queue_.stream())))
        return;
    split(asked, observed);
    send_split(asked);
}

void HostExperts::before_down(int layer)
{
    queue_.check(cudaEventRecord(staging_free_[UP], queue_.stream()));
    send_whole(layer, DOWN);
}

void HostExperts::after_down(int layer, const Routing &routing, Operand outputs)
{
    if (!recorded_) { /* a recorded step is over before the next begins */
        queue_.check(cudaEventRecord(staging_free_[DOWN], queue_.stream()));
        last_staged_ = layer;
    }
    if (crosses_whole(layer))
        return;
    const Picks asked = picks(layer, routing);
    queue_.stage("experts on the host");
    if (!recorded_) {
        queue_.check(cudaEventRecord(staging_free_[UP], queue_.stream()));
        queue_.note_start();
        if (!computed_)
            compute(asked);
        time_crossing();
        keep_failure(status_, error_);
    }
    relay_.collect(queue_, asked, outputs);
}

} // namespace rq::cuda
