/* What makes a model DeepSeek-V4. forward.c runs a layer; this says what each layer has.
 *
 * A token's key and value are one row of 512 numbers, which all heads share. Every layer keeps the
 * rows of the last 128 tokens, its *window*. To see further back, most layers also *compress*: they
 * pool each group of tokens into one more row, and keep those for good. So the KV cache grows by a
 * row for every 4 or 128 tokens. There are three kinds of layer, and the last two alternate:
 *
 *     ratio 0     the window alone
 *     ratio 4     a row for every 4 tokens. Those are still too many to attend to, so an *indexer*
 *                 scores them all with small heads of its own, and selects the best few hundred
 *     ratio 128   a row for every 128 tokens, all of which are attended to
 */
#include "model/arch_v4.h"

#include <math.h>

#include "backend/cache.h"

/* The pair that makes that many turns in the context that the model was first trained on. */
static double pair_turning(const rq_config *config, double turns)
{
    return RQ_ROPE_DIM * log(config->yarn_context / (2 * M_PI * turns)) /
           (2 * log((double)config->compress_rope_base));
}

/* A layer with only a window has plain rotary positions. One that sees `far` has a larger base, and
 * YaRN slows its slow pairs further, so that they reach a million tokens.
 *
 * The steps are DeepSeek's own, in float32: that far on, a rate's last bit turns the angle by
 * hundredths of a radian. */
static void set_rope_rates(float rates[RQ_ROPE_PAIRS], const rq_config *config, bool far)
{
    const float base = far ? config->compress_rope_base : config->rope_base;
    const double first = fmax(floor(pair_turning(config, config->yarn_fast)), 0);
    const double last = fmin(ceil(pair_turning(config, config->yarn_slow)), RQ_ROPE_DIM - 1);
    const float span = last == first ? 0.001F : (float)(last - first);
    for (int i = 0; i < RQ_ROPE_PAIRS; i++) {
        const float rate = 1 / powf(base, (float)i / RQ_ROPE_PAIRS);
        const float kept = 1 - fminf(fmaxf(((float)i - (float)first) / span, 0), 1);
        rates[i] = far ? rate / config->yarn_factor * (1 - kept) + rate * kept : rate;
    }
}

static float clamp_limit(float stated)
{
    return stated > 0 ? stated : INFINITY;
}

bool rq_v4_has_ratio(int ratio)
{
    return ratio == RQ_V4_WINDOW_ONLY || ratio == RQ_V4_SPARSE_RATIO || ratio == RQ_V4_DENSE_RATIO;
}

rq_layer_plan rq_v4_plan_layer(const rq_config *config, int index, int layer)
{
    const int ratio = config->ratios[index];
    const bool compresses = ratio != RQ_V4_WINDOW_ONLY, sparse = ratio == RQ_V4_SPARSE_RATIO;
    rq_layer_plan plan = {
        .layer = layer,
        /* No layer shares its rows or its selection with another. */
        .cache_from = compresses ? layer : RQ_NO_LAYER,
        .selection_from = sparse ? layer : RQ_NO_LAYER,
        .ratio = ratio,
        .top_k = sparse ? config->shape.top_k : 0,
        /* Four tokens are a short group, so its row also takes in the four before. */
        .overlaps = sparse,
        /* The model was trained with its cache rounded so, which makes that part of the model. */
        .rows = RQ_ROW_FP8_BF16,
        .compressed_rows = RQ_ROW_FP8_BF16,
        .hadamard = true, /* spreads an index row's large values, which 4 bits would lose */
        .offsets_gates = compresses,
        .normalises_queries = true,
        /* In the first layers a token is little more than its id, so a table picks its experts. */
        .hashed = index < config->hash_layers,
        .swiglu_limit = clamp_limit(config->swiglu_limits[index]),
        .shared_swiglu_limit = clamp_limit(config->shared_swiglu_limits[index]),
    };
    plan.open_slots = rq_pooled_tokens(&plan) + RQ_SPARE_SLOTS;
    set_rope_rates(plan.rope_rates, config, compresses);
    return plan;
}

/* MTP is one more layer. It takes a token's embedding and the model's last output for the token
 * before, and predicts the token after. */
rq_draft_network rq_v4_plan_mtp(int layers)
{
    return (rq_draft_network){.kind = RQ_DRAFTER_MTP,
                              .stages = 1,
                              .taps = {-1, layers - 1},
                              .tap_count = 2,
                              .block_size = 1,
                              .pairs_with_previous = true};
}

/* DSpark drafts a whole block in one pass. Its windows are made from some of the model's late
 * layers, and a small Markov head then ties each guess to the one before. */
rq_draft_network rq_v4_plan_dspark(const rq_draft_network *stated, int markov_rank)
{
    rq_draft_network draft = *stated;
    draft.markov_rank = markov_rank;
    draft.sees_block = true;
    return draft;
}
