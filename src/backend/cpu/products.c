/* The operation `multiply`: turns the seam's products into those that the threads share out. */
#include "backend/cpu/state.h"

static bool is_plain(const rq_product *p)
{
    return !rq_is_routed(p->weights) && p->up == RQ_W_NONE && !p->groups;
}

/* Those of the list that read what `first` does go together, so that it is packed once. Returns how
 * many it took. */
static int multiply_plain(const rq_cpu_op *op, const rq_product *first, const rq_product *end)
{
    rq_cpu *cpu = op->cpu;
    rq_cpu_product products[RQ_MAX_PRODUCTS];
    int count = 0;
    for (const rq_product *p = first; p < end && is_plain(p) && p->from == first->from; p++) {
        products[count] = rq_op_product(op, p->weights, p->to);
        products[count++].out += p->column;
    }
    rq_multiply(&cpu->team, cpu->activations[first->from], cpu->rows, products, count);
    return count;
}

/* Seen as rows * groups rows, the input is one, of which each group's matrix takes some. */
static void multiply_groups(const rq_cpu_op *op, const rq_product *p)
{
    rq_cpu *cpu = op->cpu;
    const rq_tensor *matrix = rq_op_weight(op, p->weights);
    const int rank = matrix->rows / p->groups;
    rq_cpu_product *products = cpu->expert_scratch.products;
    for (int group = 0; group < p->groups; group++) {
        const int32_t *rows = cpu->group_rows + group * cpu->options.max_rows;
        products[group] = (rq_cpu_product){rq_tensor_rows(matrix, group * rank, rank),
                                           cpu->activations[p->to],
                                           rank,
                                           rows,
                                           rows,
                                           cpu->rows};
    }
    rq_multiply(&cpu->team, cpu->activations[p->from], cpu->rows * p->groups, products, p->groups);
}

/* As one expert that every row picks. */
static void multiply_gated(const rq_cpu_op *op, const rq_product *p)
{
    rq_cpu *cpu = op->cpu;
    const rq_expert only = {.gate = *rq_op_weight(op, p->weights), .up = *rq_op_weight(op, p->up)};
    const rq_routing routing = {&only, 1, cpu->zeros, cpu->rows, 1, NULL};
    rq_experts_up(&cpu->team, &cpu->expert_scratch, cpu->activations[p->to],
                  cpu->activations[p->from], &routing, p->limit);
}

static void multiply_routed(const rq_cpu_op *op, const rq_product *p)
{
    rq_cpu *cpu = op->cpu;
    const rq_routing routing = {rq_network_experts(cpu->network, op->plan->layer),
                                rq_experts_of(&cpu->shape, op->plan),
                                cpu->activations[RQ_ACT_PICKS],
                                cpu->rows,
                                rq_experts_used_of(&cpu->shape, op->plan),
                                NULL};
    float *out = cpu->activations[p->to];
    const float *in = cpu->activations[p->from];
    if (cpu->tiers && p->up != RQ_W_NONE) /* both halves, while each expert is at hand */
        rq_cpu_tiers_apply(cpu->tiers,
                           &(rq_host_work){&cpu->team, &cpu->expert_scratch,
                                           cpu->activations[RQ_ACT_EXPERT_OUTPUTS], out, in,
                                           routing.picks, cpu->rows, op->plan->layer},
                           &cpu->failure);
    else if (p->up != RQ_W_NONE)
        rq_experts_up(&cpu->team, &cpu->expert_scratch, out, in, &routing, p->limit);
    else if (!cpu->tiers)
        rq_experts_down(&cpu->team, &cpu->expert_scratch, out, in, &routing);
}

void rq_cpu_multiply(rq_cpu_op *op, const rq_multiply_args *args)
{
    const rq_product *const end = args->products + rq_product_count(args);
    for (const rq_product *p = args->products; p < end;) {
        if (is_plain(p))
            p += multiply_plain(op, p, end);
        else if (rq_is_routed(p->weights))
            multiply_routed(op, p++);
        else if (p->groups)
            multiply_groups(op, p++);
        else
            multiply_gated(op, p++);
    }
}
