/* The mixture of experts: which experts a token uses, and how their outputs add up. */
#include "backend/cpu/state.h"
#include "backend/cpu/weights.h"

#define SOFTPLUS_LINEAR_ABOVE 20.0F

static rq_routing shared_routing(const rq_step *step)
{
    return (rq_routing){&step->weights->shared, 1, step->cpu->zeros, step->cpu->rows, 1};
}

static rq_routing picked_routing(const rq_step *step)
{
    const rq_cpu *cpu = step->cpu;
    return (rq_routing){step->weights->experts, cpu->shape.experts, cpu->activations[RQ_ACT_PICKS],
                        cpu->rows, cpu->shape.experts_used};
}

void rq_cpu_route(rq_step *step)
{
    rq_cpu *cpu = step->cpu;
    const rq_product router = rq_step_product(step, &step->weights->router, RQ_ACT_ROUTER, 0);
    rq_step_multiply(step, RQ_ACT_INPUT, &router, 1);
    const rq_routing shared = shared_routing(step);
    rq_experts_up(&cpu->team, &cpu->expert_scratch, cpu->activations[RQ_ACT_SHARED_HIDDEN],
                  cpu->activations[RQ_ACT_INPUT], &shared, step->weights->shared_swiglu_limit);
}

static float expert_score(float logit)
{
    return sqrtf(logit > SOFTPLUS_LINEAR_ABOVE ? logit : log1pf(expf(logit)));
}

/* The bias steers the choice, and has no part in the weights. A tie goes to the lower id. */
static void pick_best(int32_t *picks, const rq_step *step, const float *logits)
{
    const rq_shape *shape = &step->cpu->shape;
    float biased[RQ_MAX_EXPERTS];
    bool taken[RQ_MAX_EXPERTS] = {false};
    for (int e = 0; e < shape->experts; e++)
        biased[e] = expert_score(logits[e]) + step->floats->router_bias[e];
    rq_cpu_expect_finite(step->cpu, biased, shape->experts);
    for (int i = 0; i < shape->experts_used; i++) {
        int best = -1;
        for (int e = 0; e < shape->experts; e++)
            if (!taken[e] && (best < 0 || biased[e] > biased[best]))
                best = e;
        taken[best] = true;
        picks[i] = best;
    }
}

static void pick_experts(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_step *step = context;
    const rq_shape *shape = &step->cpu->shape;
    const rq_tensor *routes = &step->weights->token_routes;
    const float *logits = rq_step_row(step, RQ_ACT_ROUTER, row);
    int32_t *picks = rq_step_row(step, RQ_ACT_PICKS, row);
    if (routes->rows > 0) {
        /* The table was checked at load, but its file may have been overwritten since. */
        for (int i = 0; i < shape->experts_used; i++)
            picks[i] = (int32_t)((uint64_t)rq_tensor_integer(routes, step->cpu->tokens[row], i) %
                                 (uint64_t)shape->experts);
    } else {
        pick_best(picks, step, logits);
    }

    float *weights = rq_step_row(step, RQ_ACT_PICK_WEIGHTS, row);
    float sum = 0;
    for (int i = 0; i < shape->experts_used; i++) {
        weights[i] = expert_score(logits[picks[i]]);
        sum += weights[i];
    }
    for (int i = 0; i < shape->experts_used; i++)
        weights[i] = weights[i] / (sum + RQ_LEAST_SCORE_SUM) * shape->route_scale;
}

void rq_cpu_experts_up(rq_step *step)
{
    rq_cpu *cpu = step->cpu;
    rq_pool_for(cpu->team.pool, cpu->rows, pick_experts, step);
    const rq_routing routing = picked_routing(step);
    if (cpu->experts_on_disk)
        rq_request_experts(&cpu->team, &routing);
    rq_experts_up(&cpu->team, &cpu->expert_scratch, cpu->activations[RQ_ACT_HIDDEN],
                  cpu->activations[RQ_ACT_INPUT], &routing, step->weights->swiglu_limit);
}

/* The row's output holds the shared expert's, which is added last. */
static void add_experts(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_step *step = context;
    const rq_cpu *cpu = step->cpu;
    const int used = cpu->shape.experts_used;
    float *output = rq_step_row(step, RQ_ACT_OUTPUT, row);
    const float *terms[RQ_COMBINE_TERMS];
    float weights[RQ_COMBINE_TERMS];
    memcpy(weights, rq_step_row(step, RQ_ACT_PICK_WEIGHTS, row), used * sizeof(float));
    for (int i = 0; i < used; i++)
        terms[i] = cpu->expert_outputs + (row * used + i) * cpu->shape.width;
    terms[used] = output;
    weights[used] = 1;
    cpu->team.kernels.combine(output, terms, weights, used + 1, cpu->shape.width);
}

void rq_cpu_experts_down(rq_step *step)
{
    rq_cpu *cpu = step->cpu;
    const rq_routing shared = shared_routing(step);
    const rq_routing picked = picked_routing(step);
    rq_experts_down(&cpu->team, &cpu->expert_scratch, cpu->activations[RQ_ACT_OUTPUT],
                    cpu->activations[RQ_ACT_SHARED_HIDDEN], &shared);
    rq_experts_down(&cpu->team, &cpu->expert_scratch, cpu->expert_outputs,
                    cpu->activations[RQ_ACT_HIDDEN], &picked);
    rq_pool_for(cpu->team.pool, cpu->rows, add_experts, step);
}
