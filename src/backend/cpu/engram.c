/* Engram: the rows of a table that a token's last n-grams name, and the gate that lets what is made
 * of them into the streams. The table stays in its file. */
#include "backend/cpu/state.h"
#include "backend/cpu/weights.h"

#define LEAST_MATCH 1e-6F

enum { SMALL_TABLE_BYTES = 64 << 20 }; /* the system's cache soon holds all of one */

typedef struct {
    const rq_cpu_op *op;
    const rq_tensor *table;
} table_reading;

static uint32_t *class_slot(const rq_cpu_op *op, const rq_span *span, int position)
{
    return (uint32_t *)rq_ring_slot(op->cpu, span, op->cache->classes, RQ_CLASS_SLOTS,
                                    sizeof(uint32_t), position);
}

/* The class of the token `back` places before that of `row`. */
static uint32_t class_before(const rq_cpu_op *op, size_t row, int back)
{
    const rq_cpu *cpu = op->cpu;
    const rq_cpu_place *place = &cpu->places[row];
    const int position = place->position - back;
    if (position < 0)
        return cpu->network->padding_class;
    if (position < place->span->position)
        return *class_slot(op, place->span, position);
    return cpu->network->token_classes[cpu->tokens[row - back]];
}

/* Returns how many there are. */
static int find_rows(int out[RQ_MAX_ENGRAM_LOOKUPS], const rq_cpu_op *op, size_t row)
{
    const rq_engram_plan *plan = &op->plan->engram;
    uint64_t hash = class_before(op, row, 0) * plan->multipliers[0];
    int count = 0, part_start = 0;
    for (int back = 1; back < RQ_NGRAM; back++) {
        hash ^= class_before(op, row, back) * plan->multipliers[back];
        for (int head = 0; head < op->cpu->shape.engram_heads; head++, count++) {
            out[count] = part_start + (int)(hash % plan->part_rows[count]);
            part_start += plan->part_rows[count];
        }
    }
    return count;
}

static void request_rows(void *context, size_t row, int worker)
{
    (void)worker;
    const table_reading *l = context;
    int rows[RQ_MAX_ENGRAM_LOOKUPS];
    for (int i = 0, count = find_rows(rows, l->op, row); i < count; i++)
        rq_request_row(l->table, rows[i]);
}

static void read_rows(void *context, size_t row, int worker)
{
    (void)worker;
    const table_reading *l = context;
    float *out = rq_op_row(l->op, RQ_ACT_NGRAMS, row);
    int rows[RQ_MAX_ENGRAM_LOOKUPS];
    for (int i = 0, count = find_rows(rows, l->op, row); i < count; i++)
        rq_tensor_row(out + i * RQ_ENGRAM_DIM, l->table, rows[i]);
}

/* All the batch's rows are asked for before any is read, so that the disk's reads overlap. */
void rq_cpu_look_up(rq_cpu_op *op, const rq_look_up_args *args)
{
    rq_cpu *cpu = op->cpu;
    table_reading l = {op, rq_op_weight(op, args->table)};
    if (rq_tensor_bytes(l.table) > SMALL_TABLE_BYTES)
        rq_pool_for(cpu->team.pool, cpu->rows, request_rows, &l);
    rq_pool_for(cpu->team.pool, cpu->rows, read_rows, &l);
    for (int row = 0; row < cpu->rows; row++)
        *class_slot(op, cpu->places[row].span, cpu->places[row].position) =
            class_before(op, row, 0);
}

typedef struct {
    const rq_cpu_op *op;
    const float *stream_norm, *key_norm; /* [4][width] */
} recalling;

static void recall_row(void *context, size_t row, int worker)
{
    (void)worker;
    const recalling *r = context;
    const rq_cpu *cpu = r->op->cpu;
    const int width = cpu->shape.width;
    float *streams = rq_op_row(r->op, RQ_ACT_STREAMS, row);
    const float *keys = rq_op_row(r->op, RQ_ACT_ENGRAM, row);
    const float *value = keys + RQ_STREAMS * width;
    for (int at = 0; at < RQ_STREAMS * width; at += width) {
        double sum = 0;
        for (int i = at; i < at + width; i++)
            sum += streams[i] * r->stream_norm[i] * (keys[i] * r->key_norm[i]);
        const float match = (float)sum * rq_inverse_rms(cpu, streams + at, width) *
                            rq_inverse_rms(cpu, keys + at, width) / sqrtf((float)width);
        const float root = sqrtf(RQ_MAX(LEAST_MATCH, fabsf(match))); /* a NaN stays one */
        const float *terms[] = {streams + at, value};
        const float weights[] = {1, rq_sigmoid(match < 0 ? -root : root)};
        cpu->team.kernels.combine(streams + at, terms, weights, RQ_COUNT(terms), width);
    }
}

void rq_cpu_recall(rq_cpu_op *op, const rq_recall_args *args)
{
    recalling r = {op, rq_op_floats(op, args->stream_norm), rq_op_floats(op, args->key_norm)};
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, recall_row, &r);
}
