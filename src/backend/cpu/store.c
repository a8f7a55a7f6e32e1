/* From a token to what the cache keeps of it: its window row, and the compressed rows that it
 * completes. A token of the current batch is read from the activations and an earlier one from the
 * tail, so the tails can be written last, and results do not depend on where a prompt is cut. */
#include "backend/cpu/state.h"

/* The attention's compressor or the indexer's. */
typedef struct {
    const rq_compressor_floats *floats;
    rq_activation pool;
    size_t ring;
    int row_dim;
} compressor;

static compressor attention_compressor(const rq_step *step)
{
    return (compressor){&step->floats->compressor, RQ_ACT_POOL, step->cache->open, RQ_HEAD_DIM};
}

static compressor index_compressor(const rq_step *step)
{
    return (compressor){&step->floats->index_compressor, RQ_ACT_INDEX_POOL, step->cache->index_open,
                        RQ_INDEX_DIM};
}

void rq_cpu_project(rq_step *step)
{
    const rq_layer *w = step->weights;
    const rq_compressor *index = &w->index_compressor;
    const rq_product products[] = {
        rq_step_product(step, &w->q_a, RQ_ACT_RAW_LATENT, 0),
        rq_step_product(step, &w->kv, RQ_ACT_RAW_KV, 0),
        rq_step_product(step, &w->compressor.value, RQ_ACT_POOL, 0),
        rq_step_product(step, &w->compressor.gate, RQ_ACT_POOL, w->compressor.value.rows),
        rq_step_product(step, &index->value, RQ_ACT_INDEX_POOL, 0),
        rq_step_product(step, &index->gate, RQ_ACT_INDEX_POOL, index->value.rows),
        rq_step_product(step, &w->index_weights, RQ_ACT_INDEX_WEIGHTS, 0),
    };
    rq_step_multiply(step, RQ_ACT_INPUT, products, RQ_COUNT(products));
}

static uint8_t *window_slot(const rq_step *step, const rq_span *span, int position)
{
    return rq_ring_slot(step->cpu, span, step->cache->window, RQ_WINDOW_SLOTS,
                        rq_row_bytes(step->cpu->options.exact), position);
}

static uint8_t *fresh_row(const rq_cpu *cpu, size_t row)
{
    return cpu->fresh_rows + row * rq_row_bytes(cpu->options.exact);
}

const uint8_t *rq_window_row(const rq_step *step, size_t row, int position)
{
    const rq_place *place = &step->cpu->places[row];
    if (position < place->span->position)
        return window_slot(step, place->span, position);
    return fresh_row(step->cpu, row - (place->position - position));
}

static size_t open_slot_bytes(const rq_step *step, const compressor *c)
{
    return sizeof(float) * 2 * rq_compressor_span(step->weights->ratio, c->row_dim);
}

static void *open_slot(const rq_step *step, const compressor *c, const rq_span *span, int position)
{
    return rq_ring_slot(step->cpu, span, c->ring, rq_open_slots(step->weights->ratio),
                        open_slot_bytes(step, c), position);
}

/* The values, then the gates, of the token at `position`, which is not after `row`. */
static const float *projected(const rq_step *step, const compressor *c, size_t row, int position)
{
    const rq_place *place = &step->cpu->places[row];
    if (position < place->span->position)
        return open_slot(step, c, place->span, position);
    return rq_step_row(step, c->pool, row - (place->position - position));
}

/* The row of the group that `row` completes, before rounding. Each channel is a softmax-weighted
 * mean over the members. Overlapping groups take the first half of each earlier token's channels,
 * and the second half of their own tokens'. */
static void compress(float *out, const rq_step *step, const compressor *c, size_t row)
{
    const int ratio = step->weights->ratio;
    const int span = rq_compressor_span(ratio, c->row_dim);
    const int end = step->cpu->places[row].position + 1;
    const int first = RQ_MAX(end - rq_pooled_tokens(ratio), 0);

    const float *values[RQ_RATIO_DENSE];
    const float *apes[RQ_RATIO_DENSE];
    for (int position = first; position < end; position++) {
        const int half = position >= end - ratio ? span - c->row_dim : 0;
        values[position - first] = projected(step, c, row, position) + half;
        apes[position - first] = c->floats->ape + position % ratio * span + half;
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

    rq_cpu_normalise(step->cpu, out, out, c->floats->norm, c->row_dim);
    const rq_rotation rotation = rq_rotation_at(step->weights, end - ratio);
    rq_rotate(out, c->row_dim, &rotation);
}

static void store_group(const rq_step *step, size_t row)
{
    const rq_place *place = &step->cpu->places[row];
    const int group = place->position / step->weights->ratio;
    float values[RQ_HEAD_DIM];

    compressor c = attention_compressor(step);
    compress(values, step, &c, row);
    rq_row_encode(rq_compressed_row(step, place->span, group), values, step->cpu->options.exact);
    if (step->weights->ratio != RQ_RATIO_INDEXED)
        return;

    c = index_compressor(step);
    compress(values, step, &c, row);
    rq_cpu_expect_finite(step->cpu, values, RQ_INDEX_DIM);
    uint8_t *page = rq_page_at(step->cpu, place->span, place->position);
    rq_index_row_encode(page + step->cache->index_rows, group % RQ_INDEX_PAGE_ROWS, values);
}

static void store_window_row(const rq_step *step, size_t row)
{
    const rq_cpu *cpu = step->cpu;
    float values[RQ_HEAD_DIM];
    rq_cpu_normalise(cpu, values, rq_step_row(step, RQ_ACT_RAW_KV, row), step->floats->kv_norm,
                     RQ_HEAD_DIM);
    const rq_rotation rotation = rq_rotation_at(step->weights, cpu->places[row].position);
    rq_rotate(values, RQ_HEAD_DIM, &rotation);
    rq_row_encode(fresh_row(cpu, row), values, cpu->options.exact);
}

static void store_row(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_step *step = context;
    const rq_cpu *cpu = step->cpu;
    const int position = cpu->places[row].position;
    rq_cpu_normalise(cpu, rq_step_row(step, RQ_ACT_LATENT, row),
                     rq_step_row(step, RQ_ACT_RAW_LATENT, row), step->floats->q_norm,
                     cpu->shape.q_rank);
    store_window_row(step, row);
    if (step->weights->ratio && (position + 1) % step->weights->ratio == 0)
        store_group(step, row);
}

void rq_cpu_store(rq_step *step)
{
    rq_pool_for(step->cpu->team.pool, step->cpu->rows, store_row, step);
}

static void keep_open(const rq_step *step, compressor c, size_t row)
{
    const rq_place *place = &step->cpu->places[row];
    memcpy(open_slot(step, &c, place->span, place->position), rq_step_row(step, c.pool, row),
           open_slot_bytes(step, &c));
}

/* A token goes only into the rings where no later token of its span would replace it. */
static void keep_row(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_step *step = context;
    const rq_place *place = &step->cpu->places[row];
    const int ratio = step->weights->ratio;
    const int later = place->span->position + place->span->rows - 1 - place->position;
    if (later < RQ_WINDOW_SLOTS)
        memcpy(window_slot(step, place->span, place->position), fresh_row(step->cpu, row),
               rq_row_bytes(step->cpu->options.exact));
    if (!ratio || later >= rq_open_slots(ratio))
        return;
    keep_open(step, attention_compressor(step), row);
    if (ratio == RQ_RATIO_INDEXED)
        keep_open(step, index_compressor(step), row);
}

void rq_update_tails(rq_step *step)
{
    rq_pool_for(step->cpu->team.pool, step->cpu->rows, keep_row, step);
}

static void remember_row(void *context, size_t row, int worker)
{
    store_window_row(context, row);
    keep_row(context, row, worker);
}

void rq_cpu_remember(rq_step *step)
{
    const rq_product product = rq_step_product(step, &step->weights->kv, RQ_ACT_RAW_KV, 0);
    rq_multiply(&step->cpu->team, step->cpu->drafter.memo, step->cpu->rows, &product, 1);
    rq_pool_for(step->cpu->team.pool, step->cpu->rows, remember_row, step);
}
