/* From a token to what the cache keeps of it: its window row, and the compressed rows that it
 * completes. A token of the current batch is read from the activations and an earlier one from the
 * tail, so the tails can be written last, and results do not depend on where a prompt is cut. */
#include "backend/cpu/state.h"

/* The attention's compressor or the indexer's. */
typedef struct {
    rq_activation pool;
    size_t ring;
    int row_dim;
} compressor;

static compressor attention_compressor(const rq_cpu_op *op)
{
    return (compressor){RQ_ACT_POOL, op->cache->open, RQ_HEAD_DIM};
}

static compressor index_compressor(const rq_cpu_op *op)
{
    return (compressor){RQ_ACT_INDEX_POOL, op->cache->index_open, RQ_INDEX_DIM};
}

typedef struct {
    const rq_cpu_op *op;
    const rq_store_args *args;
} storing;

static uint8_t *window_slot(const rq_cpu_op *op, const rq_span *span, int position)
{
    return rq_ring_slot(op->cpu, span, op->cache->window, RQ_WINDOW_SLOTS,
                        rq_stored_row_bytes(op->cache->format), position);
}

static uint8_t *fresh_row(const rq_cpu_op *op, size_t row)
{
    return op->cpu->fresh_rows + row * rq_stored_row_bytes(op->cache->format);
}

const uint8_t *rq_window_row(const rq_cpu_op *op, size_t row, int position)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    if (position < place->span->position)
        return window_slot(op, place->span, position);
    return fresh_row(op, row - (place->position - position));
}

static size_t open_slot_bytes(const rq_cpu_op *op, const compressor *c)
{
    return sizeof(float) * 2 * rq_compressor_span(op->plan, c->row_dim);
}

static void *open_slot(const rq_cpu_op *op, const compressor *c, const rq_span *span, int position)
{
    return rq_ring_slot(op->cpu, span, c->ring, op->plan->open_slots, open_slot_bytes(op, c),
                        position);
}

/* The values, then the gates, of the token at `position`, which is not after `row`. */
static const float *projected(const rq_cpu_op *op, const compressor *c, size_t row, int position)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    if (position < place->span->position)
        return open_slot(op, c, place->span, position);
    return rq_op_row(op, c->pool, row - (place->position - position));
}

/* Each channel is a softmax-weighted mean over the members of the group that `row` completes.
 * Overlapping groups take the first half of each earlier token's channels, and the second half of
 * their own tokens'. */
static void pool(float *out, const rq_cpu_op *op, const compressor *c, rq_weight_role ape,
                 size_t row)
{
    static const float no_offsets[RQ_HEAD_DIM];
    const int ratio = op->plan->ratio;
    const int span = rq_compressor_span(op->plan, c->row_dim);
    const int end = op->cpu->places[row].position + 1;
    const int first = RQ_MAX(end - rq_pooled_tokens(op->plan), 0);

    const float *values[RQ_MAX_POOLED];
    const float *apes[RQ_MAX_POOLED];
    for (int position = first; position < end; position++) {
        const int half = position >= end - ratio ? span - c->row_dim : 0;
        values[position - first] = projected(op, c, row, position) + half;
        apes[position - first] =
            ape == RQ_W_NONE ? no_offsets : rq_op_floats(op, ape) + position % ratio * span + half;
    }

    float largest[RQ_HEAD_DIM];
    float total[RQ_HEAD_DIM];
    for (int i = 0; i < c->row_dim; i++) {
        largest[i] = -INFINITY;
        total[i] = out[i] = 0;
    }
    for (int m = 0; m < end - first; m++)
        for (int i = 0; i < c->row_dim; i++)
            largest[i] = RQ_MAX(values[m][span + i] + apes[m][i], largest[i]);
    for (int m = 0; m < end - first; m++) {
        for (int i = 0; i < c->row_dim; i++) {
            const float weight = expf(values[m][span + i] + apes[m][i] - largest[i]);
            total[i] += weight;
            out[i] += weight * values[m][i];
        }
    }
    for (int i = 0; i < c->row_dim; i++)
        out[i] /= total[i];
}

/* The row of the group that `row` completes, before rotation and rounding. */
static void compress(float *out, const rq_cpu_op *op, const compressor *c, rq_compressor weights,
                     size_t row)
{
    const bool alone = rq_pooled_tokens(op->plan) == 1;
    if (!alone)
        pool(out, op, c, weights.ape, row);
    rq_cpu_normalise(op->cpu, out, alone ? rq_op_row(op, c->pool, row) : out,
                     rq_op_floats(op, weights.norm), c->row_dim);
}

static bool completes_group(const rq_cpu_op *op, size_t row)
{
    return (op->cpu->places[row].position + 1) % op->plan->ratio == 0;
}

/* A group's position is that of its first token. */
static void rotate_group(float *values, int count, const rq_cpu_op *op, size_t row)
{
    const rq_rotation rotation =
        rq_rotation_at(op->plan, op->cpu->places[row].position + 1 - op->plan->ratio);
    rq_rotate(values, count, &rotation);
}

static void store_index_row(const rq_cpu_op *op, float *values, size_t row)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    const int group = place->position / op->plan->ratio;
    rotate_group(values, RQ_INDEX_DIM, op, row);
    rq_cpu_expect_finite(op, values, RQ_INDEX_DIM);
    if (op->plan->hadamard)
        rq_hadamard(values);
    rq_index_row_encode(rq_index_sheet(op, place->span, group), group % RQ_INDEX_PAGE_ROWS, values);
}

static void store_group(const rq_cpu_op *op, const rq_store_args *args, size_t row)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    const int group = place->position / op->plan->ratio;
    float values[RQ_HEAD_DIM];

    compressor c = attention_compressor(op);
    compress(values, op, &c, args->compressor, row);
    if (op->plan->projects_index_rows)
        memcpy(rq_op_row(op, RQ_ACT_POOLED, row), values, sizeof values);
    rotate_group(values, RQ_HEAD_DIM, op, row);
    rq_row_encode(rq_compressed_row(op, place->span, group), values, op->cache->compressed_format);
    if (args->index_compressor.norm == RQ_W_NONE)
        return;

    c = index_compressor(op);
    compress(values, op, &c, args->index_compressor, row);
    store_index_row(op, values, row);
}

static void store_window_row(const rq_cpu_op *op, rq_weight_role norm, size_t row)
{
    const rq_cpu *cpu = op->cpu;
    float values[RQ_HEAD_DIM];
    rq_cpu_normalise(cpu, values, rq_op_row(op, RQ_ACT_RAW_KV, row), rq_op_floats(op, norm),
                     RQ_HEAD_DIM);
    const rq_rotation rotation = rq_rotation_at(op->plan, cpu->places[row].position);
    rq_rotate(values, RQ_HEAD_DIM, &rotation);
    if (op->cache->format == RQ_ROW_FP8) /* no part of it would carry a NaN on */
        rq_cpu_expect_finite(op, values, RQ_HEAD_DIM);
    rq_row_encode(fresh_row(op, row), values, op->cache->format);
}

static void store_row(void *context, size_t row, int worker)
{
    (void)worker;
    const storing *s = context;
    const rq_cpu_op *op = s->op;
    const rq_cpu *cpu = op->cpu;
    rq_cpu_normalise(cpu, rq_op_row(op, RQ_ACT_LATENT, row), rq_op_row(op, RQ_ACT_RAW_LATENT, row),
                     rq_op_floats(op, s->args->latent_norm), cpu->shape.q_rank);
    store_window_row(op, s->args->window_norm, row);
    if (s->args->compressor.norm != RQ_W_NONE && completes_group(op, row))
        store_group(op, s->args, row);
    else if (op->plan->projects_index_rows)
        memset(rq_op_row(op, RQ_ACT_POOLED, row), 0, RQ_HEAD_DIM * sizeof(float));
}

void rq_cpu_store(rq_cpu_op *op, const rq_store_args *args)
{
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, store_row, &(storing){op, args});
    if (args->updates_tails)
        rq_update_tails(op);
}

static void store_projected_row(void *context, size_t row, int worker)
{
    (void)worker;
    const storing *s = context;
    if (!completes_group(s->op, row))
        return;
    float values[RQ_INDEX_DIM];
    rq_cpu_normalise(s->op->cpu, values, rq_op_row(s->op, RQ_ACT_RAW_INDEX_ROW, row),
                     rq_op_floats(s->op, s->args->index_compressor.norm), RQ_INDEX_DIM);
    store_index_row(s->op, values, row);
}

void rq_cpu_store_index(rq_cpu_op *op, const rq_store_index_args *args)
{
    const rq_store_args index = {args->plan, .index_compressor.norm = args->norm};
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, store_projected_row, &(storing){op, &index});
}

static void keep_open(const rq_cpu_op *op, compressor c, size_t row)
{
    const rq_cpu_place *place = &op->cpu->places[row];
    memcpy(open_slot(op, &c, place->span, place->position), rq_op_row(op, c.pool, row),
           open_slot_bytes(op, &c));
}

/* A token goes only into the rings where no later token of its span would replace it. */
static void keep_row(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_cpu_op *op = context;
    const rq_cpu_place *place = &op->cpu->places[row];
    const int later = place->span->position + place->span->rows - 1 - place->position;
    if (later < RQ_WINDOW_SLOTS)
        memcpy(window_slot(op, place->span, place->position), fresh_row(op, row),
               rq_stored_row_bytes(op->cache->format));
    if (!rq_compresses(op->plan) || later >= op->plan->open_slots)
        return;
    keep_open(op, attention_compressor(op), row);
    if (rq_pools_index_rows(op->plan))
        keep_open(op, index_compressor(op), row);
}

void rq_update_tails(rq_cpu_op *op)
{
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, keep_row, op);
}

static void remember_row(void *context, size_t row, int worker)
{
    const storing *s = context;
    store_window_row(s->op, s->args->window_norm, row);
    keep_row((void *)s->op, row, worker);
}

void rq_cpu_remember(rq_cpu_op *op, const rq_remember_args *args)
{
    const rq_store_args window = {args->plan, .window_norm = args->window_norm};
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, remember_row, &(storing){op, &window});
}
