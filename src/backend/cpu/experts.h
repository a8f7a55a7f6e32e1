/* Experts applied to the rows that picked them, straight from the file's layout. Nothing here
 * needs the rest of the CPU back end. */
#ifndef RQ_BACKEND_CPU_EXPERTS_H
#define RQ_BACKEND_CPU_EXPERTS_H

#include <math.h>

#include "backend/cpu/multiply.h"

/* What a router's logit counts for, in the choice of experts and in their weights. */
static inline float rq_expert_score(float logit)
{
    const float linear_above = 20;
    return sqrtf(logit > linear_above ? logit : log1pf(expf(logit)));
}

/* The `used` experts of the highest scores, from the best. A tie goes to the lower id. */
void rq_pick_best(int32_t *picks, const float *scores, int experts, int used);

/* A token's pick in a table of routes. That was checked at load, but its file may have been
 * overwritten since. */
static inline int32_t rq_hashed_pick(const rq_tensor *routes, int token, int pick, int experts)
{
    return (int32_t)((uint64_t)rq_tensor_integer(routes, token, pick) % (uint64_t)experts);
}

/* A *slot* is one pick of one row: row * used + i. */
typedef struct {
    const rq_expert *experts;
    int expert_count;
    const int32_t *picks; /* [rows][used]; a slot whose pick is negative is left to others */
    int rows, used;
    const bool *only; /* by id; unless it is NULL, so are the picks of experts that it omits */
} rq_routing;

/* Lists the rows that have a slot to compute, and returns how many. */
int rq_rows_with_picks(int32_t *rows, const rq_routing *routing);

typedef struct {
    int32_t *slots, *sources; /* the slots by expert, and the row of each */
    int32_t *rows;            /* that have any slot */
    float *up;                /* [slots][expert_width] */
    rq_cpu_product *products;
} rq_expert_scratch;

void rq_expert_scratch_take(rq_expert_scratch *out, rq_arena *arena, size_t slots,
                            int expert_width);

/* hidden[slot] = SwiGLU(gate input[row], up input[row]), clamped at `limit`. */
void rq_experts_up(rq_team *team, const rq_expert_scratch *scratch, float *hidden,
                   const float *input, const rq_routing *routing, float limit);
/* out[slot] = down hidden[slot] */
void rq_experts_down(rq_team *team, const rq_expert_scratch *scratch, float *out,
                     const float *hidden, const rq_routing *routing);

#endif
