/* The working memory on the device. Only the index scores and the lists of pages grow with the
 * context. */
#include "backend/vulkan/state.h"

enum { USUAL_SCORES = 16 << 20 };

static rq_vk_address take_floats(rq_vk *vk, size_t rows, size_t width)
{
    return rq_vk_take(&vk->arena, rows * width, sizeof(float));
}

/* A decode step is one wave, however long its sequences are. */
static void take_attention(rq_vk *vk, size_t rows)
{
    rq_vk_scratch *s = &vk->scratch;
    const size_t wave = RQ_MIN(rows, RQ_VK_WAVE_ROWS);
    const size_t scored =
        RQ_ROUND_UP(rq_most_rows(vk->network, vk->options.context).scored, RQ_INDEX_PAGE_ROWS);
    s->score_count = RQ_MAX(RQ_DECODE_ROWS * scored, RQ_MIN(wave * scored, USUAL_SCORES));
    s->scores = take_floats(vk, 1, s->score_count);
    s->rounded_queries =
        take_floats(vk, wave, rq_widest_activation(vk->network, RQ_ACT_INDEX_QUERIES));
    s->fresh_rows = rq_vk_take(&vk->arena, rows, RQ_MAX_ROW_BYTES);
    s->parts =
        take_floats(vk, (size_t)RQ_DECODE_ROWS * vk->shape.heads * RQ_VK_SPLITS, RQ_VK_PART_WIDTH);
}

static void take_drafter(rq_vk *vk, size_t rows)
{
    rq_vk_scratch *s = &vk->scratch;
    const rq_draft_network *draft = &vk->network->draft;
    const size_t width = vk->shape.width;
    s->features =
        take_floats(vk, rows, width * (draft->pairs_with_previous ? RQ_STREAMS : draft->tap_count));
    s->token_features = take_floats(vk, rows, draft->pairs_with_previous ? width : 0);
    s->markov_terms = take_floats(vk, draft->markov_rank ? RQ_DECODE_ROWS / draft->block_size : 0,
                                  vk->shape.vocab);
}

static void take_narrowed(rq_vk *vk, size_t rows)
{
    int widest = 0;
    for (int i = 0; i < RQ_ACT_COUNT; i++)
        widest = RQ_MAX(widest, rq_widest_activation(vk->network, i));
    vk->scratch.narrowed = rq_vk_take(&vk->arena, rows * widest, sizeof(uint16_t));
    vk->scratch.units = take_floats(vk, rows, RQ_MAX(RQ_MAX_EXPERTS_USED, (int)RQ_STREAMS));
}

void rq_vk_take_scratch(rq_vk *vk)
{
    rq_vk_scratch *s = &vk->scratch;
    const rq_shape *shape = &vk->shape;
    const size_t rows = vk->options.max_rows, slots = rows * shape->experts_used;
    for (int i = 0; i < RQ_ACT_COUNT; i++)
        s->activations[i] = take_floats(vk, rows, rq_widest_activation(vk->network, i));
    for (int layer = 0; layer < vk->network->layer_count; layer++) {
        const rq_vk_address ngrams = take_floats(
            vk, RQ_DECODE_ROWS,
            rq_activation_width(shape, rq_plan_of_layer(vk->network, layer), RQ_ACT_NGRAMS));
        if (ngrams)
            vk->layers[layer].ngrams = ngrams;
    }

    /* A plan may measure this before it knows how many tails there are. */
    const size_t spans =
        vk->options.tails ? RQ_MIN(rows, (size_t)vk->options.tails) : RQ_DECODE_ROWS;
    s->page_lists = rq_vk_take(&vk->arena, spans * RQ_CEIL_DIV(vk->options.context, RQ_PAGE_TOKENS),
                               sizeof(rq_vk_address));
    s->places = rq_vk_take(&vk->arena, rows, sizeof(rq_vk_place));
    s->embedded = take_floats(vk, rows, shape->width);
    const size_t terms = (size_t)shape->width / RQ_VK_MIX_COLUMNS * RQ_VK_MIX_TERMS;
    s->mixer_products = take_floats(vk, 1, RQ_MAX(rows * RQ_CONTROLS, RQ_DECODE_ROWS * terms));
    s->stirring = take_floats(vk, rows, RQ_VK_STIRRING);
    take_attention(vk, rows);
    s->sorted_slots = rq_vk_take(&vk->arena, slots, sizeof(int32_t));
    s->tiles =
        rq_vk_take(&vk->arena, rq_vk_tile_count((int)slots, shape->experts), sizeof(rq_vk_tile));
    take_narrowed(vk, vk->options.exact ? 0 : rows);
    take_drafter(vk, rows);
    s->head_input = take_floats(vk, RQ_MAX_LOGIT_ROWS, shape->width);
    s->logits = take_floats(vk, RQ_MAX_LOGIT_ROWS, shape->vocab);
    s->candidates = rq_vk_take(&vk->arena, RQ_MAX_LOGIT_ROWS,
                               rq_vk_candidates_a_row(vk) * sizeof(rq_vk_candidate));
    s->guesses = rq_vk_take(&vk->arena, RQ_DECODE_ROWS, sizeof(rq_guess));
    s->unheard = take_floats(vk, 1, 1);
}
