/* The model, as the operations that a back end is asked for. docs/model.md tells the same in words.
 *
 * Where most transformers have one residual stream, this one has four. Each layer has two
 * *sublayers*, attention and a mixture of experts, and around each is a *hyper-connection*: from
 * the streams it works out how to blend them into the sublayer's input, and afterwards how to add
 * the output back and stir them.
 *
 * What differs between layers is in their plans (arch_v4.c, arch_v41.c). Activations are named in
 * capitals, and backend/operations.h gives their shapes.
 */
#include "model/forward.h"

#include <assert.h>

#include "model/skipping.h"

typedef struct {
    rq_backend *be;
    const rq_network *network;
    rq_forward_options options;
    int last_position;   /* the highest in the batch */
    bool output_pending; /* a sublayer's output has not reached the streams yet */
    bool mixed;          /* a mixer has run, and left its controls */
} pass;

static const rq_mixer ATTENTION_MIXER = {RQ_W_ATTN_MIX_FN, RQ_W_ATTN_MIX_BASE, RQ_W_ATTN_MIX_SCALE,
                                         RQ_W_ATTN_NORM};
static const rq_mixer EXPERT_MIXER = {RQ_W_FFN_MIX_FN, RQ_W_FFN_MIX_BASE, RQ_W_FFN_MIX_SCALE,
                                      RQ_W_FFN_NORM};
static const rq_mixer HEAD_MIXER = {RQ_W_HEAD_MIX_FN, RQ_W_HEAD_MIX_BASE, RQ_W_HEAD_MIX_SCALE,
                                    RQ_W_HEAD_NORM};

static void show(const pass *p, const rq_layer_plan *plan, rq_site site)
{
    if (p->options.observe)
        p->options.observe(p->options.user, p->be, plan->layer, site);
}

static void share(const pass *p, rq_activation which)
{
    if (p->options.share)
        p->options.share(p->options.user, p->be, which);
}

static rq_product product(rq_weight_role weights, rq_activation from, rq_activation to)
{
    return (rq_product){.weights = weights, .from = from, .to = to};
}

static rq_product swiglu(rq_weight_role gate, rq_weight_role up, float limit, rq_activation to)
{
    return (rq_product){gate, RQ_ACT_INPUT, to, .up = up, .limit = limit};
}

static void add(rq_multiply_args *list, rq_product one)
{
    list->products[rq_product_count(list)] = one;
}

static void multiply(const pass *p, const rq_multiply_args *list)
{
    p->be->ops->multiply(p->be, list);
}

static void multiply_one(const pass *p, const rq_layer_plan *plan, const char *name, rq_product one)
{
    multiply(p, &(rq_multiply_args){plan, name, {one}});
}

/* A sublayer ends with a matrix whose columns may be shared out among ranks. Each then has only a
 * part of the OUTPUT, and this is all that they ever exchange. */
static void end_sublayer(pass *p)
{
    if (p->be->ops->sum)
        p->be->ops->sum(p->be);
    p->output_pending = true;
}

/* A hyper-connection. One sublayer's write-back and the next one's blend both pass over all four
 * streams, so they are a single operation.
 *
 * In V4 a mixer steers its own sublayer's blend. In V4.1 it steers the next one's, so that a blend
 * need not wait for the mixer's matrix; and the first sublayer just takes the first stream. */
static void mix(pass *p, const rq_layer_plan *plan, rq_mixer mixer, rq_activation to)
{
    const rq_blend early = p->mixed ? RQ_BLEND_PREVIOUS : RQ_BLEND_FIRST;
    p->be->ops->mix(p->be, &(rq_mix_args){plan, p->output_pending, mixer, to,
                                          plan->blends_early ? early : RQ_BLEND_OWN});
    p->output_pending = false;
    p->mixed = true;
}

/* The first half of `mix` alone, for what reads the streams between two sublayers. */
static void write_back(pass *p, const rq_layer_plan *plan)
{
    p->be->ops->mix(p->be, &(rq_mix_args){plan, p->output_pending, .to = RQ_ACT_INPUT});
    p->output_pending = false;
}

/* After the last sublayer. If blends come early, the mixer before has steered this one already. */
static void blend_for_head(pass *p, const rq_layer_plan *last, rq_mixer mixer)
{
    mix(p, last, last->blends_early ? (rq_mixer){.norm = mixer.norm} : mixer, RQ_ACT_INPUT);
}

/* ---- Engram, in V4.1 ---- */

/* STREAMS -> STREAMS. What the last few tokens mean together is looked up, not computed. Their rows
 * of the table become one value, which each stream takes in as far as it matches a key. */
static void engram(pass *p, const rq_layer_plan *plan)
{
    const rq_backend_ops *ops = p->be->ops;
    write_back(p, plan);
    ops->look_up(p->be, &(rq_look_up_args){plan});
    show(p, plan, RQ_SITE_NGRAMS);
    multiply_one(p, plan, "Engram", product(RQ_W_ENGRAM_KV, RQ_ACT_NGRAMS, RQ_ACT_ENGRAM));
    ops->recall(p->be, &(rq_recall_args){plan, RQ_W_ENGRAM_STREAM_NORM, RQ_W_ENGRAM_KEY_NORM});
}

/* ---- Attention ---- */

/* A compressor gives each token values and as many gates. A group's row will be the mean of its
 * tokens' values, weighted by a softmax over their gates; so a group of one needs none. */
static void add_compressor(rq_multiply_args *list, rq_weight_role values, rq_weight_role gates,
                           rq_activation to, int row_dim)
{
    add(list, product(values, RQ_ACT_INPUT, to));
    if (rq_pooled_tokens(list->plan) > 1)
        add(list, (rq_product){gates, RQ_ACT_INPUT, to,
                               .column = rq_compressor_span(list->plan, row_dim)});
}

/* All that attention needs of a token comes from the sublayer's input. Then the new rows go into
 * the KV cache: one for the window, and one for each compressor whose group the token completes. */
static void project_and_store(const pass *p, const rq_layer_plan *plan, bool ends_pass)
{
    rq_multiply_args list = {plan, .name = "projections"};
    rq_store_args store = {plan, .latent_norm = RQ_W_Q_NORM, .window_norm = RQ_W_KV_NORM,
                           .updates_tails = ends_pass};
    if (rq_compresses(plan)) {
        add_compressor(&list, RQ_W_COMPRESSOR_KV, RQ_W_COMPRESSOR_GATE, RQ_ACT_POOL, RQ_HEAD_DIM);
        store.compressor = (rq_compressor){plan->offsets_gates ? RQ_W_COMPRESSOR_APE : RQ_W_NONE,
                                           RQ_W_COMPRESSOR_NORM};
    }
    if (rq_pools_index_rows(plan)) { /* a narrow twin of each compressed row, to be scored */
        add_compressor(&list, RQ_W_INDEX_KV, RQ_W_INDEX_GATE, RQ_ACT_INDEX_POOL, RQ_INDEX_DIM);
        store.index_compressor = (rq_compressor){RQ_W_INDEX_APE, RQ_W_INDEX_NORM};
    }
    if (rq_selects(plan)) /* how much each of the indexer's heads counts */
        add(&list, product(RQ_W_INDEX_HEADS, RQ_ACT_INPUT, RQ_ACT_INDEX_WEIGHTS));
    add(&list, product(RQ_W_Q_A, RQ_ACT_INPUT, RQ_ACT_RAW_LATENT)); /* the queries, still narrow */
    add(&list, product(RQ_W_KV, RQ_ACT_INPUT, RQ_ACT_RAW_KV));      /* key and value in one */
    multiply(p, &list);
    if (rq_compresses(plan))
        share(p, RQ_ACT_POOL);
    p->be->ops->store(p->be, &store);
    if (plan->projects_index_rows) { /* V4.1 makes that twin from the compressed row itself */
        show(p, plan, RQ_SITE_POOLED);
        multiply_one(p, plan, "index keys",
                     product(RQ_W_INDEX_KEY, RQ_ACT_POOLED, RQ_ACT_RAW_INDEX_ROW));
        p->be->ops->store_index(p->be, &(rq_store_index_args){plan, RQ_W_INDEX_KEY_NORM});
    }
}

/* While a sequence is short, all its compressed rows are attended to, and the indexer rests. A
 * layer with no indexer of its own finds the last one's SELECTION still in place. */
static bool is_selecting(const pass *p, const rq_layer_plan *plan)
{
    return rq_selects(plan) && rq_must_select(plan, p->last_position);
}

/* INPUT -> OUTPUT */
static void attention(pass *p, const rq_layer_plan *plan)
{
    const rq_backend_ops *ops = p->be->ops;
    project_and_store(p, plan, false);
    show(p, plan, RQ_SITE_LATENT);

    rq_multiply_args queries = {plan, .name = "queries"};
    if (is_selecting(p, plan))
        add(&queries, product(RQ_W_INDEX_Q, RQ_ACT_LATENT, RQ_ACT_INDEX_QUERIES));
    add(&queries, product(RQ_W_Q_B, RQ_ACT_LATENT, RQ_ACT_QUERIES));
    multiply(p, &queries);
    if (is_selecting(p, plan)) {
        share(p, RQ_ACT_CANDIDATES);
        ops->select(p->be, &(rq_select_args){plan});
        share(p, RQ_ACT_SELECTION);
    }
    ops->attend(p->be, &(rq_attend_args){plan, RQ_W_SINKS});
    show(p, plan, RQ_SITE_HEADS);

    /* The heads together are several times the model's width, so groups of them are narrowed apart
     * before one matrix joins them. */
    multiply_one(
        p, plan, "output A",
        (rq_product){RQ_W_OUT_A, RQ_ACT_HEADS, RQ_ACT_GROUPS, .groups = p->network->shape.groups});
    show(p, plan, RQ_SITE_GROUPS);
    multiply_one(p, plan, "output B", product(RQ_W_OUT_B, RQ_ACT_GROUPS, RQ_ACT_OUTPUT));
    end_sublayer(p);
}

/* ---- The mixture of experts ---- */

/* INPUT -> OUTPUT. An expert is a small feed-forward network: down * SwiGLU(gate x, up x). Every
 * token takes the shared one, and a few of the hundreds of routed ones. */
static void experts(pass *p, const rq_layer_plan *plan)
{
    const rq_backend_ops *ops = p->be->ops;
    rq_multiply_args list = {plan, .name = "router, shared up"};
    add(&list, product(RQ_W_ROUTER, RQ_ACT_INPUT, RQ_ACT_ROUTER));
    add(&list,
        swiglu(RQ_W_SHARED_GATE, RQ_W_SHARED_UP, plan->shared_swiglu_limit, RQ_ACT_SHARED_HIDDEN));
    multiply(p, &list);
    show(p, plan, RQ_SITE_SHARED_HIDDEN);

    /* Either way, the router's scores weight the experts that are picked. */
    ops->route(p->be, plan->hashed ? &(rq_route_args){plan, .table = RQ_W_HASH_ROUTES}
                                   : &(rq_route_args){plan, .bias = RQ_W_ROUTER_BIAS});
    multiply_one(p, plan, "experts up",
                 swiglu(RQ_W_EXPERT_GATE, RQ_W_EXPERT_UP, plan->swiglu_limit, RQ_ACT_HIDDEN));
    show(p, plan, RQ_SITE_HIDDEN);

    list = (rq_multiply_args){plan, .name = "experts down"};
    add(&list, product(RQ_W_EXPERT_DOWN, RQ_ACT_HIDDEN, RQ_ACT_EXPERT_OUTPUTS));
    add(&list, product(RQ_W_SHARED_DOWN, RQ_ACT_SHARED_HIDDEN, RQ_ACT_OUTPUT));
    multiply(p, &list);
    ops->sum_experts(p->be);
    end_sublayer(p);
}

/* ---- What a drafter reads of the model ---- */

static const rq_layer_plan *first_stage(const pass *p)
{
    return rq_plan_of_layer(p->network, p->network->layer_count);
}

static bool is_mtp(const pass *p)
{
    return p->network->draft.kind == RQ_DRAFTER_MTP;
}

static void tap_embedding(const pass *p)
{
    p->be->ops->tap(p->be, &(rq_tap_args){first_stage(p), RQ_TAP_FIRST, 0, RQ_W_MTP_TOKEN_NORM});
}

static void tap_previous(const pass *p)
{
    p->be->ops->tap(p->be, &(rq_tap_args){first_stage(p), RQ_TAP_PREVIOUS, 0, RQ_W_MTP_STATE_NORM});
}

/* The streams hold the output of `layer`, or for -1 the embedding, and what the next layer's Engram
 * added. */
static void tap(const pass *p, int layer)
{
    const rq_draft_network *draft = &p->network->draft;
    for (int i = 0; i < draft->tap_count; i++) {
        if (draft->taps[i] != layer)
            continue;
        if (is_mtp(p))
            (layer < 0 ? tap_embedding : tap_previous)(p);
        else
            p->be->ops->tap(p->be, &(rq_tap_args){first_stage(p), RQ_TAP_MEAN, i, RQ_W_NONE});
    }
}

static void join(const pass *p)
{
    const rq_join_args mtp = {first_stage(p), RQ_W_MTP_STATE, .token = RQ_W_MTP_TOKEN};
    const rq_join_args dspark = {first_stage(p), RQ_W_DSPARK_MAIN, .norm = RQ_W_DSPARK_MAIN_NORM};
    p->be->ops->join(p->be, is_mtp(p) ? &mtp : &dspark);
}

/* A stage's window rows come from its input alone, so keeping up with the model runs no layer. */
static void update_drafter(pass *p)
{
    join(p);
    if (is_mtp(p))
        mix(p, first_stage(p), ATTENTION_MIXER, RQ_ACT_MEMO);
    for (int stage = p->network->layer_count; stage < rq_layers_and_stages(p->network); stage++) {
        const rq_layer_plan *plan = rq_plan_of_layer(p->network, stage);
        multiply_one(p, plan, "drafter's windows", product(RQ_W_KV, RQ_ACT_MEMO, RQ_ACT_RAW_KV));
        p->be->ops->remember(p->be, &(rq_remember_args){plan, RQ_W_KV_NORM});
    }
}

/* ---- The model ---- */

static void enter_layer(pass *p, const rq_layer_plan *plan)
{
    if (plan->engram.rows)
        engram(p, plan);
    mix(p, plan, ATTENTION_MIXER, RQ_ACT_INPUT);
}

static void run_layer(pass *p, const rq_layer_plan *plan)
{
    enter_layer(p, plan);
    if (plan->layer < p->network->layer_count)
        tap(p, plan->layer - 1);
    show(p, plan, RQ_SITE_ATTENTION_STATE);
    show(p, plan, RQ_SITE_ATTENTION_INPUT);
    attention(p, plan);

    mix(p, plan, EXPERT_MIXER, RQ_ACT_INPUT);
    show(p, plan, RQ_SITE_EXPERT_STATE);
    show(p, plan, RQ_SITE_EXPERT_INPUT);
    experts(p, plan);
}

static void run_model(pass *p)
{
    const rq_forward_options *options = &p->options;
    const bool to_the_head = options->end_layer == p->network->layer_count;
    p->be->ops->embed(p->be); /* all four streams start as the token's embedding */
    if (options->streams)     /* a failure is kept for the next call that waits */
        p->be->ops->put(p->be, options->streams, options->first_layer, RQ_ACT_STREAMS, NULL);
    p->mixed = options->controls != NULL;
    if (options->controls)
        p->be->ops->put(p->be, options->controls, options->first_layer, RQ_ACT_CONTROLS, NULL);

    for (int layer = options->first_layer; layer < options->end_layer; layer++) {
        const rq_layer_plan *plan = rq_plan_of_layer(p->network, layer);
        run_layer(p, plan);
        if (options->observe || (layer + 1 == options->end_layer && !to_the_head))
            write_back(p, plan);
        show(p, plan, RQ_SITE_LAYER_OUTPUT);
    }
    if (!to_the_head)
        return;

    /* A last blend of the streams is what the head turns into logits. */
    const rq_layer_plan *last = rq_plan_of_layer(p->network, options->end_layer - 1);
    blend_for_head(p, last, HEAD_MIXER);
    show(p, last, RQ_SITE_HEAD_INPUT);
    tap(p, last->layer);
    if (p->network->draft.kind)
        update_drafter(p);
}

/* All that a token far from the end of a prompt must do. */
static void run_to_last_kv_source(pass *p)
{
    const rq_layer_plan *source = rq_plan_of_layer(p->network, rq_last_kv_source(p->network));
    p->be->ops->embed(p->be);
    for (int layer = 0; layer < source->layer; layer++)
        run_layer(p, rq_plan_of_layer(p->network, layer));
    enter_layer(p, source);
    project_and_store(p, source, true);
}

enum { NO_REPLAY, REPLAY_DRAFTER, REPLAY_MODEL };

/* Two usual passes enqueue the same operations if they agree on the drafter, and on how many
 * layers' indexers are at work. */
static int replay_key(const pass *p)
{
    int selecting = 0;
    for (int layer = 0; layer < p->network->layer_count; layer++)
        selecting += is_selecting(p, rq_plan_of_layer(p->network, layer));
    return REPLAY_MODEL + 2 * selecting + (p->network->draft.kind != RQ_DRAFTER_NONE);
}

void rq_forward(rq_backend *be, const rq_network *network, const rq_batch *batch,
                const rq_forward_options *options)
{
    pass p = {be, network, .options = options ? *options : (rq_forward_options){0}};
    if (!p.options.end_layer)
        p.options.end_layer = network->layer_count;
    if (be->ops->lead) {
        assert(!p.options.first_layer && p.options.end_layer == network->layer_count);
        p.network = be->ops->lead(be, network, batch, p.options.skips, !options);
    }
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++)
        p.last_position = RQ_MAX(p.last_position, span->position + span->rows - 1);
    if (be->ops->expect)
        be->ops->expect(be, batch);
    if (p.options.skips)
        rq_clear_skipped_windows(be, network, batch);
    if (!be->ops->begin(be, batch, options ? NO_REPLAY : replay_key(&p)))
        (p.options.skips ? run_to_last_kv_source : run_model)(&p);
    be->ops->end(be);
}

void rq_announce(rq_backend *be, const int32_t *tokens, int position, int rows)
{
    const rq_span span = {.position = position, .rows = rows, .earlier = tokens};
    if (rows > 0 && be->ops->expect)
        be->ops->expect(be, &(rq_batch){tokens, rows, &span, 1});
}

/* ---- The drafter's own pass ---- */

static void run_stages(pass *p)
{
    const int end = rq_layers_and_stages(p->network);
    p->be->ops->embed(p->be);
    if (is_mtp(p)) {
        tap_embedding(p);
        tap_previous(p);
        join(p);
    }
    for (int stage = p->network->layer_count; stage < end; stage++)
        run_layer(p, rq_plan_of_layer(p->network, stage));
    const rq_mixer last = {RQ_W_DRAFT_MIX_FN, RQ_W_DRAFT_MIX_BASE, RQ_W_DRAFT_MIX_SCALE,
                           is_mtp(p) ? RQ_W_MTP_HEAD_NORM : RQ_W_DSPARK_HEAD_NORM};
    blend_for_head(p, rq_plan_of_layer(p->network, end - 1), last);
    if (is_mtp(p)) /* its own output takes the model's place, for a further draft to start from */
        tap_previous(p);
}

rq_status rq_forward_drafter(rq_guess *out, rq_backend *be, const rq_network *network,
                             const rq_batch *batch, const rq_draw *draws, rq_error *err)
{
    pass p = {be, .network = network};
    if (be->ops->lead)
        p.network = be->ops->lead(be, network, batch, false, true);
    if (!be->ops->begin(be, batch, REPLAY_DRAFTER))
        run_stages(&p);
    be->ops->end(be);
    if (!out)
        return RQ_OK;
    const rq_guess_args mtp = {RQ_W_NONE, RQ_W_NONE, RQ_W_NONE};
    const rq_guess_args dspark = {RQ_W_MARKOV_IN, RQ_W_MARKOV_OUT, RQ_W_CONFIDENCE};
    return be->ops->guess(be, out, is_mtp(&p) ? &mtp : &dspark, draws, err);
}
