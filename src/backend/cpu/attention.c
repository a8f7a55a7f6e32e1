/* Queries, attention over the window and the compressed rows, and the output projection. */
#include "backend/cpu/state.h"

enum { LEAST_HEADS = 4 }; /* fewer would spend longer on unpacking rows than on using them */

void rq_cpu_query(rq_step *step)
{
    bool selecting = false;
    for (int row = 0; row < step->cpu->rows; row++)
        selecting |= rq_must_select(step, step->cpu->places[row].position);
    const rq_product products[] = {
        rq_step_product(step, &step->weights->q_b, RQ_ACT_QUERIES, 0),
        rq_step_product(step, &step->weights->index_q, RQ_ACT_INDEX_QUERIES, 0),
    };
    rq_step_multiply(step, RQ_ACT_LATENT, products, selecting ? 2 : 1);
}

static int compressed_rows_attended(const rq_step *step, int position)
{
    return rq_must_select(step, position) ? step->cpu->shape.top_k
                                          : rq_visible_rows(step, position);
}

static int list_rows(const uint8_t **out, const rq_step *step, size_t row)
{
    const rq_place *place = &step->cpu->places[row];
    int count = 0;
    for (; count < place->window.count; count++)
        out[count] = rq_window_row(step, row, place->window.first + count);
    const int32_t *selection =
        rq_must_select(step, place->position) ? rq_step_row(step, RQ_ACT_SELECTION, row) : NULL;
    const int compressed = compressed_rows_attended(step, place->position);
    for (int i = 0; i < compressed; i++)
        out[count++] = rq_compressed_row(step, place->span, selection ? selection[i] : i);
    return count;
}

typedef struct {
    const rq_step *step;
    int heads, items_a_row; /* heads in one item */
} head_split;

static void attend_heads(void *context, size_t item, int worker)
{
    const head_split *split = context;
    const rq_step *step = split->step;
    const rq_cpu *cpu = step->cpu;
    const rq_worker *own = &cpu->workers[worker];
    const size_t row = item / split->items_a_row;
    const int first = (int)(item % split->items_a_row) * split->heads;
    const int heads = RQ_MIN(split->heads, cpu->shape.heads - first);
    const int position = cpu->places[row].position;

    const rq_rotation rotation = rq_rotation_at(step->weights, position);
    for (int h = 0; h < heads; h++) {
        const float *raw =
            (float *)rq_step_row(step, RQ_ACT_QUERIES, row) + (first + h) * RQ_HEAD_DIM;
        const float factor = rq_inverse_rms(cpu, raw, RQ_HEAD_DIM) / sqrtf(RQ_HEAD_DIM);
        cpu->team.kernels.combine(&own->values[h * RQ_HEAD_DIM], &raw, &factor, 1, RQ_HEAD_DIM);
        rq_rotate(&own->values[h * RQ_HEAD_DIM], RQ_HEAD_DIM, &rotation);
    }

    const rq_attention args = {
        .out = (float *)rq_step_row(step, RQ_ACT_HEADS, row) + first * RQ_HEAD_DIM,
        .queries = own->values,
        .sinks = step->floats->sinks + first,
        .heads = heads,
        .rows = own->rows,
        .row_count = list_rows(own->rows, step, row),
        .exact = cpu->options.exact,
        .scratch = rq_team_scratch(&cpu->team, worker),
    };
    const rq_kernels *kernels = &cpu->team.kernels;
    (cpu->team.prefill && kernels->prefill_attend ? kernels->prefill_attend
                                                  : kernels->attend)(&args);

    const rq_rotation inverse = rq_rotation_at(step->weights, -position);
    for (int h = 0; h < heads; h++)
        rq_rotate(&args.out[h * RQ_HEAD_DIM], RQ_HEAD_DIM, &inverse);
}

/* A token's heads are split only as far as it takes to occupy the threads. */
void rq_cpu_attend(rq_step *step)
{
    rq_cpu *cpu = step->cpu;
    head_split split = {step, RQ_ATTENTION_HEADS, 0};
    for (;; split.heads /= 2) {
        split.items_a_row = RQ_CEIL_DIV(cpu->shape.heads, split.heads);
        if (split.heads == LEAST_HEADS || cpu->rows * split.items_a_row >= cpu->team.threads)
            break;
    }
    rq_pool_for(cpu->team.pool, (size_t)cpu->rows * split.items_a_row, attend_heads, &split);
    rq_update_tails(step);

    for (int row = 0; row < cpu->rows; row++) {
        const rq_place *place = &cpu->places[row];
        const double rows = place->window.count + compressed_rows_attended(step, place->position);
        cpu->team.bytes += rows * rq_row_bytes(cpu->options.exact);
        cpu->team.flops += 4 * rows * RQ_HEAD_DIM * cpu->shape.heads;
    }
}

/* Seen as rows * groups rows, the heads are one input, of which each group's matrix takes some. */
void rq_cpu_output_a(rq_step *step)
{
    rq_cpu *cpu = step->cpu;
    const int groups = cpu->shape.groups;
    const int rank = cpu->shape.group_rank;
    rq_product *products = cpu->expert_scratch.products;
    for (int group = 0; group < groups; group++) {
        const int32_t *rows = cpu->group_rows + group * cpu->options.max_rows;
        products[group] = (rq_product){rq_tensor_rows(&step->weights->out_a, group * rank, rank),
                                       cpu->activations[RQ_ACT_GROUPS],
                                       rank,
                                       rows,
                                       rows,
                                       cpu->rows};
    }
    rq_multiply(&cpu->team, cpu->activations[RQ_ACT_HEADS], cpu->rows * groups, products, groups);
}

void rq_cpu_output_b(rq_step *step)
{
    const rq_product product = rq_step_product(step, &step->weights->out_b, RQ_ACT_OUTPUT, 0);
    rq_step_multiply(step, RQ_ACT_GROUPS, &product, 1);
}
