/* The CPU's arithmetic on the host's experts. An expert's products are the same in whichever wave
 * it comes, so no bit depends on its tier or on the disk's timing. */
#include "backend/offload/host_run.h"

#include <assert.h>

#include "backend/offload/read_ahead.h"
#include "backend/offload/waves.h"

static void apply(const rq_host_experts *host, const rq_host_work *work, const rq_routing *routing)
{
    rq_experts_up(work->team, work->scratch, work->hidden, work->input, routing,
                  rq_plan_of_layer(host->network, work->layer)->swiglu_limit);
    rq_experts_down(work->team, work->scratch, work->out, work->hidden, routing);
}

/* The picked experts that are in memory fill the waits for the others. While some of those have no
 * room in the cache, they are taken a few at a time, so that room is soon made. */
static rq_status apply_in_waves(const rq_host_experts *host, const rq_host_work *work,
                                rq_routing routing, rq_waves *waves, const int32_t *in_memory,
                                int left, rq_error *err)
{
    rq_expert experts[RQ_MAX_EXPERTS];
    experts[0] = routing.experts[0]; /* for its shape */
    routing.experts = experts;
    while (left || waves->end < waves->count) {
        RQ_TRY(rq_waves_next(waves, experts, !left, err));
        bool chosen[RQ_MAX_EXPERTS] = {false};
        for (int i = waves->first; i < waves->end; i++)
            chosen[waves->ids[i]] = true;
        const bool crowded = waves->requested < waves->count;
        const int few = waves->end > waves->first ? 0 : (waves->requested - waves->first) / 4 + 1;
        for (int taken = 0; left && (!crowded || taken < few); taken++) {
            const int id = in_memory[--left];
            experts[id] = host->layers[work->layer].experts[id];
            chosen[id] = true;
        }
        routing.only = chosen;
        apply(host, work, &routing);
    }
    return RQ_OK;
}

static rq_status apply_with_disk(rq_host_experts *host, const rq_host_work *work,
                                 const rq_routing *routing, rq_error *err)
{
    bool picked[RQ_MAX_EXPERTS] = {false};
    for (int slot = 0; slot < routing->rows * routing->used; slot++)
        if (routing->picks[slot] >= 0)
            picked[routing->picks[slot]] = true;
    rq_waves waves = {host->cache, work->layer, .wanted_again = true};
    int32_t in_memory[RQ_MAX_EXPERTS];
    int count = 0;
    for (int id = 0; id < routing->expert_count; id++) {
        if (picked[id] && rq_is_on_disk(host, work->layer, id))
            waves.ids[waves.count++] = id;
        else if (picked[id])
            in_memory[count++] = id;
    }

    rq_waves_begin(&waves);
    rq_judge_guesses(&host->layers[work->layer].guesses, picked, routing->expert_count);
    const bool few = work->rows <= RQ_DECODE_ROWS;
    if (few)
        rq_guess_by_router(host, work->layer + 1, work->input, routing);
    const rq_status status = apply_in_waves(host, work, *routing, &waves, in_memory, count, err);
    rq_waves_end(&waves);
    if (!few) /* only now has the cache room for so many */
        rq_guess_by_counts(host, work->layer + 1, work->rows);
    return status;
}

rq_status rq_host_experts_apply(rq_host_experts *host, const rq_host_work *work, rq_error *err)
{
    RQ_TRY(rq_host_outcome(host, NULL, err));
    const rq_slot_map *map = &host->placement->layers[work->layer];
    const rq_routing routing = {host->layers[work->layer].experts,
                                map->experts,
                                work->picks,
                                work->rows,
                                map->experts_used,
                                NULL};
    rq_error why;
    if (!host->cache)
        apply(host, work, &routing);
    else if (apply_with_disk(host, work, &routing, &why) != RQ_OK)
        return rq_host_outcome(host, &why, err);
    return RQ_OK;
}

rq_status rq_host_experts_run(rq_host_experts *host, float *out, const float *input,
                              const int32_t *picks, int rows, int layer, bool decoding,
                              rq_error *err)
{
    assert(rows <= host->max_rows);
    host->team.prefill = !decoding;
    return rq_host_experts_apply(host,
                                 &(rq_host_work){&host->team, &host->expert_scratch, out,
                                                 host->hidden, input, picks, rows, layer},
                                 err);
}

void rq_host_experts_set_chore(rq_host_experts *host, void (*chore)(void *), void *context)
{
    host->team.chore = (rq_chore){chore, context};
}

uint64_t rq_host_moves(const rq_host_experts *host)
{
    return host->moves;
}
