/* Attention over the window and the compressed rows. */
#include "backend/cpu/state.h"

enum { LEAST_HEADS = 4 }; /* fewer would spend longer on unpacking rows than on using them */

static int list_rows(const uint8_t **out, const rq_cpu_op *op, size_t row)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    int count = 0;
    for (; count < place->window.count; count++)
        out[count] = rq_window_row(op, row, place->window.first + count);
    const int32_t *selection =
        rq_must_select(op->plan, place->position) ? rq_op_row(op, RQ_ACT_SELECTION, row) : NULL;
    const int compressed = rq_attended_rows(op->plan, place->position);
    for (int i = 0; i < compressed; i++)
        out[count++] = rq_compressed_row(op, place->span, selection ? selection[i] : i);
    return count;
}

typedef struct {
    const rq_cpu_op *op;
    const float *sinks;
    int heads, items_a_row; /* heads in one item */
} head_split;

static void attend_heads(void *context, size_t item, int worker)
{
    const head_split *split = context;
    const rq_cpu_op *op = split->op;
    const rq_cpu *cpu = op->cpu;
    const rq_worker *own = &cpu->workers[worker];
    const size_t row = item / split->items_a_row;
    const int first = (int)(item % split->items_a_row) * split->heads;
    const int heads = RQ_MIN(split->heads, cpu->shape.heads - first);
    const int position = cpu->places[row].position;

    const rq_rotation rotation = rq_rotation_at(op->plan, position);
    for (int h = 0; h < heads; h++) {
        const float *raw = (float *)rq_op_row(op, RQ_ACT_QUERIES, row) + (first + h) * RQ_HEAD_DIM;
        const float norm = op->plan->normalises_queries ? rq_inverse_rms(cpu, raw, RQ_HEAD_DIM) : 1;
        const float factor = norm / sqrtf(RQ_HEAD_DIM);
        cpu->team.kernels.combine(&own->values[h * RQ_HEAD_DIM], &raw, &factor, 1, RQ_HEAD_DIM);
        rq_rotate(&own->values[h * RQ_HEAD_DIM], RQ_HEAD_DIM, &rotation);
    }

    const rq_attention args = {
        .out = (float *)rq_op_row(op, RQ_ACT_HEADS, row) + first * RQ_HEAD_DIM,
        .queries = own->values,
        .sinks = split->sinks + first,
        .heads = heads,
        .rows = own->rows,
        .row_count = list_rows(own->rows, op, row),
        .format = op->cache->format,
        .scratch = rq_team_scratch(&cpu->team, worker),
        .compressed = rq_attended_rows(op->plan, position),
        .compressed_format = op->cache->compressed_format,
    };
    const rq_kernels *kernels = &cpu->team.kernels;
    (cpu->team.prefill && kernels->prefill_attend ? kernels->prefill_attend
                                                  : kernels->attend)(&args);

    const rq_rotation inverse = rq_rotation_at(op->plan, -position);
    for (int h = 0; h < heads; h++)
        rq_rotate(&args.out[h * RQ_HEAD_DIM], RQ_HEAD_DIM, &inverse);
}

/* A token's heads are split only as far as it takes to occupy the threads. */
void rq_cpu_attend(rq_cpu_op *op, const rq_attend_args *args)
{
    rq_cpu *cpu = op->cpu;
    head_split split = {op, rq_op_floats(op, args->sinks), RQ_ATTENTION_HEADS, 0};
    for (;; split.heads /= 2) {
        split.items_a_row = RQ_CEIL_DIV(cpu->shape.heads, split.heads);
        if (split.heads == LEAST_HEADS || cpu->rows * split.items_a_row >= cpu->team.threads)
            break;
    }
    rq_pool_for(cpu->team.pool, (size_t)cpu->rows * split.items_a_row, attend_heads, &split);
    rq_update_tails(op);

    for (int row = 0; row < cpu->rows; row++) {
        const rq_cpu_place *place = &cpu->places[row];
        const double near = place->window.count, far = rq_attended_rows(op->plan, place->position);
        cpu->team.bytes += near * rq_stored_row_bytes(op->cache->format) +
                           far * rq_stored_row_bytes(op->cache->compressed_format);
        cpu->team.flops += 4 * (near + far) * RQ_HEAD_DIM * cpu->shape.heads;
    }
}
