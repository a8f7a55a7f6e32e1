/* The mixture of experts: which experts a token uses, and how their outputs add up. */
#include "backend/cpu/state.h"

typedef struct {
    const rq_cpu_op *op;
    const rq_route_args *args;
} routing;

/* The bias steers the choice, and has no part in the weights. */
static void pick_best(int32_t *picks, const rq_cpu_op *op, const float *logits, const float *bias)
{
    const int experts = rq_experts_of(&op->cpu->shape, op->plan);
    const int used = rq_experts_used_of(&op->cpu->shape, op->plan);
    float biased[RQ_MAX_EXPERTS];
    for (int e = 0; e < experts; e++)
        biased[e] = rq_expert_score(logits[e]) + bias[e];
    rq_cpu_expect_finite(op, biased, experts);
    rq_pick_best(picks, biased, experts, used);
}

static void pick_experts(void *context, size_t row, int worker)
{
    (void)worker;
    const routing *r = context;
    const rq_cpu_op *op = r->op;
    const rq_shape *shape = &op->cpu->shape;
    const int used = rq_experts_used_of(shape, op->plan);
    const rq_tensor *routes = rq_op_weight(op, r->args->table);
    const float *logits = rq_op_row(op, RQ_ACT_ROUTER, row);
    int32_t *picks = rq_op_row(op, RQ_ACT_PICKS, row);
    if (r->args->table != RQ_W_NONE) {
        for (int i = 0; i < used; i++)
            picks[i] = rq_hashed_pick(routes, op->cpu->batch.tokens[row], i, shape->experts);
    } else {
        pick_best(picks, op, logits, rq_op_floats(op, r->args->bias));
    }

    float *weights = rq_op_row(op, RQ_ACT_PICK_WEIGHTS, row);
    float sum = 0;
    for (int i = 0; i < used; i++) {
        weights[i] = rq_expert_score(logits[picks[i]]);
        sum += weights[i];
    }
    for (int i = 0; i < used; i++)
        weights[i] = weights[i] / (sum + RQ_LEAST_SCORE_SUM) * shape->route_scale;
}

void rq_cpu_route(rq_cpu_op *op, const rq_route_args *args)
{
    op->cpu->routed = op->plan;
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, pick_experts, &(routing){op, args});
}

/* The row's output holds the shared expert's, which is added last. */
static void add_experts(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_cpu_op *op = context;
    const rq_cpu *cpu = op->cpu;
    const int used = rq_experts_used_of(&cpu->shape, op->plan);
    float *output = rq_op_row(op, RQ_ACT_OUTPUT, row);
    const float *terms[RQ_COMBINE_TERMS];
    float weights[RQ_COMBINE_TERMS];
    memcpy(weights, rq_op_row(op, RQ_ACT_PICK_WEIGHTS, row), used * sizeof(float));
    for (int i = 0; i < used; i++)
        terms[i] = (float *)rq_op_row(op, RQ_ACT_EXPERT_OUTPUTS, row) + i * cpu->shape.width;
    terms[used] = output;
    weights[used] = 1;
    cpu->team.kernels.combine(output, terms, weights, used + 1, cpu->shape.width);
}

void rq_cpu_sum_experts(rq_cpu_op *op)
{
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, add_experts, op);
}
