/* Experts applied to the rows that picked them, straight from the file's layout. Nothing here
 * needs the rest of the CPU back end. */
#ifndef RQ_BACKEND_CPU_EXPERTS_H
#define RQ_BACKEND_CPU_EXPERTS_H

#include "backend/cpu/multiply.h"

/* A *slot* is one pick of one row: row * used + i. */
typedef struct {
    const rq_expert *experts;
    int expert_count;
    const int32_t *picks; /* [rows][used]; a slot whose pick is negative is left to others */
    int rows, used;
} rq_routing;

typedef struct {
    int32_t *slots, *sources; /* the slots by expert, and the row of each */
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
