#include "backend/cpu/experts.h"

void rq_pick_best(int32_t *picks, const float *scores, int experts, int used)
{
    bool taken[RQ_MAX_EXPERTS] = {false};
    for (int i = 0; i < used; i++) {
        int best = -1;
        for (int e = 0; e < experts; e++)
            if (!taken[e] && (best < 0 || scores[e] > scores[best]))
                best = e;
        taken[best] = true;
        picks[i] = best;
    }
}

static bool is_computed(const rq_routing *routing, int slot)
{
    return routing->picks[slot] >= 0 && (!routing->only || routing->only[routing->picks[slot]]);
}

int rq_rows_with_picks(int32_t *rows, const rq_routing *routing)
{
    int count = 0;
    for (int slot = 0; slot < routing->rows * routing->used; slot++)
        if (is_computed(routing, slot) && (!count || rows[count - 1] != slot / routing->used))
            rows[count++] = slot / routing->used;
    return count;
}

void rq_expert_scratch_take(rq_expert_scratch *out, rq_arena *arena, size_t slots, int expert_width)
{
    out->slots = rq_arena_take(arena, slots, sizeof(int32_t));
    out->sources = rq_arena_take(arena, slots, sizeof(int32_t));
    out->rows = rq_arena_take(arena, slots, sizeof(int32_t));
    out->up = rq_arena_take(arena, slots * expert_width, sizeof(float));
    out->products = rq_arena_take(arena, RQ_MAX_CPU_PRODUCTS, sizeof(rq_cpu_product));
}

/* Expert e's slots are those from starts[e] up to starts[e + 1]. */
typedef struct {
    int starts[RQ_MAX_EXPERTS + 2];
} grouping;

static grouping group_slots(const rq_expert_scratch *scratch, const rq_routing *routing)
{
    const int slots = routing->rows * routing->used;
    grouping g = {{0}};
    for (int slot = 0; slot < slots; slot++)
        if (is_computed(routing, slot))
            g.starts[routing->picks[slot] + 2]++;
    for (int e = 0; e < routing->expert_count; e++)
        g.starts[e + 2] += g.starts[e + 1];
    for (int slot = 0; slot < slots; slot++) {
        if (!is_computed(routing, slot))
            continue;
        const int at = g.starts[routing->picks[slot] + 1]++;
        scratch->slots[at] = slot;
        scratch->sources[at] = slot / routing->used;
    }
    return g;
}

typedef struct {
    const rq_kernels *kernels;
    float *gate;
    const float *up;
    const int32_t *slots;
    int width;
    float limit;
} activation;

static void activate_slot(void *context, size_t item, int worker)
{
    (void)worker;
    const activation *a = context;
    const size_t at = (size_t)a->slots[item] * a->width;
    a->kernels->swiglu(a->gate + at, a->up + at, a->limit, a->width);
}

void rq_experts_up(rq_team *team, const rq_expert_scratch *scratch, float *hidden,
                   const float *input, const rq_routing *routing, float limit)
{
    const int width = routing->experts[0].gate.rows;
    const grouping g = group_slots(scratch, routing);
    int count = 0;
    for (int e = 0; e < routing->expert_count; e++) {
        const int first = g.starts[e];
        const int rows = g.starts[e + 1] - first;
        if (rows == 0)
            continue;
        const int32_t *from = scratch->sources + first;
        const int32_t *to = scratch->slots + first;
        const rq_expert *expert = &routing->experts[e];
        scratch->products[count++] = (rq_cpu_product){expert->gate, hidden, width, from, to, rows};
        scratch->products[count++] =
            (rq_cpu_product){expert->up, scratch->up, width, from, to, rows};
    }
    rq_multiply_rows(team, input, scratch->rows, rq_rows_with_picks(scratch->rows, routing),
                     scratch->products, count);

    activation a = {&team->kernels, hidden, scratch->up, scratch->slots, width, limit};
    rq_pool_for(team->pool, g.starts[routing->expert_count], activate_slot, &a);
}

void rq_experts_down(rq_team *team, const rq_expert_scratch *scratch, float *out,
                     const float *hidden, const rq_routing *routing)
{
    const grouping g = group_slots(scratch, routing);
    int count = 0;
    for (int e = 0; e < routing->expert_count; e++) {
        const int32_t *slots = scratch->slots + g.starts[e];
        const int rows = g.starts[e + 1] - g.starts[e];
        const rq_tensor *down = &routing->experts[e].down;
        if (rows > 0)
            scratch->products[count++] =
                (rq_cpu_product){*down, out, down->rows, slots, slots, rows};
    }
    rq_multiply_rows(team, hidden, scratch->slots, g.starts[routing->expert_count],
                     scratch->products, count);
}
