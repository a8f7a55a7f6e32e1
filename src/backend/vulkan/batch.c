/* What the host sends for a step. Shaders read all that varies between steps from here, so that a
 * recorded step can be replayed. */
#include <assert.h>

#include "backend/vulkan/state.h"

static int pages_of(const rq_span *span)
{
    return span->pages ? RQ_CEIL_DIV(span->position + span->rows, RQ_PAGE_TOKENS) : 0;
}

static void send_places(rq_vk *vk)
{
    const rq_batch *batch = &vk->batch;
    rq_vk_place *places = rq_vk_send(&vk->queue, vk->scratch.places, batch->rows * sizeof *places);
    rq_vk_address pages = vk->scratch.page_lists;
    int row = 0;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        const int end = span->position + span->rows;
        assert(span->tail < vk->options.tails && end <= vk->options.context);
        for (int position = span->position; position < end; position++, row++) {
            const rq_window window = rq_window_of(vk->network, span, position);
            places[row] =
                (rq_vk_place){vk->tails[span->tail], pages, batch->tokens[row], position,
                              span->position,        end,   window.first,       window.count};
        }
        pages += pages_of(span) * sizeof pages;
    }
    assert(row == batch->rows);
}

static void send_page_lists(rq_vk *vk)
{
    rq_vk_address to = vk->scratch.page_lists;
    for (const rq_span *span = vk->batch.spans; span < vk->batch.spans + vk->batch.span_count;
         span++) {
        const int count = pages_of(span);
        rq_vk_address *list = rq_vk_send(&vk->queue, to, count * sizeof *list);
        for (int i = 0; i < count; i++)
            list[i] = vk->pages[span->pages[i]];
        to += count * sizeof *list;
    }
}

typedef struct {
    float *out;
    const rq_tensor *table;
    const int32_t *tokens;
} embedding_piece;

static void embed_row(void *context, size_t row, int worker)
{
    (void)worker;
    const embedding_piece *piece = context;
    rq_tensor_row(piece->out + row * piece->table->cols, piece->table, piece->tokens[row]);
}

static void send_embeddings(rq_vk *vk)
{
    const size_t row_bytes = sizeof(float) * vk->shape.width;
    const int step = (int)(RQ_VK_PIECE_BYTES / row_bytes);
    for (int first = 0; first < vk->batch.rows; first += step) {
        const int rows = RQ_MIN(step, vk->batch.rows - first);
        embedding_piece piece = {
            rq_vk_send(&vk->queue, vk->scratch.embedded + first * row_bytes, rows * row_bytes),
            &vk->network->weights[RQ_W_EMBEDDING], vk->batch.tokens + first};
        rq_pool_for(vk->pool, rows, embed_row, &piece);
    }
}

void rq_vk_send_batch(rq_vk *vk)
{
    send_places(vk);
    send_page_lists(vk);
    send_embeddings(vk);
}

void rq_vk_send_ngrams(rq_vk *vk, rq_vk_address to, const rq_layer_plan *plan)
{
    const size_t width = rq_activation_width(&vk->shape, plan, RQ_ACT_NGRAMS);
    rq_engram_gather(vk->host.ngrams, RQ_F32, vk->engram, plan->layer, &vk->batch,
                     &vk->read_failure);
    rq_vk_upload(&vk->queue, to, vk->host.ngrams, sizeof(float) * vk->batch.rows * width);
}
