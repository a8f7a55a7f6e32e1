#include "support/lockstep.h"

#include <math.h>
#include <string.h>

#include "backend/cpu/kernels.h"
#include "model/forward.h"

/* The relative L2 error allowed in a row, by the coarsest rounding in an operation. Each is about
 * three times what that rounding gives, since the shortest rows have four values. */
static const double IN_F32 = 1e-4;    /* only the order of the sums differs from the twin's */
static const double IN_F16 = 6e-3;    /* 3e-4 for each operand, and 2e-3 for a BF16 result */
static const double IN_BF16 = 1.2e-2; /* 2e-3 for each operand */
static const double IN_8_BITS = 4e-2; /* 1e-2 for the input */
static const double IN_FP8 = 8e-2;    /* 2.6e-2 for the input */

/* A back end that has the forward pass run on both twins, and compares them as it goes. */
typedef struct {
    rq_backend base;
    twins *t;
    scope scope;
    /* What has been computed since the last comparison, and the error that it may have gathered. */
    bool unchecked[RQ_ACT_COUNT];
    int layer;
    double allowed;
} lockstep;

static bool is_decoding(const twins *t)
{
    bool decoding = t->batch->rows <= RQ_DECODE_ROWS;
    for (int i = 0; i < t->batch->span_count; i++)
        decoding = decoding && t->batch->spans[i].rows <= RQ_DECODE_SPAN;
    return decoding;
}

/* Whether a GPU rounds the input of a product with that type to 8 bits. */
static bool takes_integers(const twins *t, rq_type type)
{
    const bool two_bits = type == RQ_IQ2_XXS || type == RQ_Q2_K;
    if (strcmp(t->device->name, "cuda") != 0)
        return two_bits && is_decoding(t);
    return t->batch->rows <= RQ_DECODE_ROWS && (two_bits || type == RQ_IQ1_S || type == RQ_IQ1_M ||
                                                type == RQ_IQ2_XS || type == RQ_IQ3_XXS);
}

/* Of a product with weights of that type, or with none. The CPU's table of kernels says which pack
 * their input into integers, and which have a BF16 form for prefill. */
static double rounding_of(const twins *t, const rq_tensor *weights, bool attends)
{
    if (t->options.exact)
        return IN_F32;
    if (!t->device->is_host)
        return weights && takes_integers(t, weights->type) ? IN_8_BITS : IN_F16;
    rq_kernels kernels;
    rq_kernels_init(&kernels, rq_best_target(), false);
    if (weights && kernels.products[weights->type].pack)
        return IN_8_BITS;
    const bool has_bf16 = weights ? kernels.prefill_products[weights->type].multiply != NULL
                                  : attends && kernels.prefill_attend;
    return has_bf16 && !is_decoding(t) ? IN_BF16 : IN_F32;
}

static double rounding_of_role(const twins *t, const rq_layer_plan *plan, rq_weight_role role)
{
    const bool suits_fp8 = rq_is_routed(role) || role == RQ_W_Q_B || role == RQ_W_OUT_B;
    if (t->options.fp8 && suits_fp8 && t->batch->rows > RQ_DECODE_ROWS)
        return IN_FP8;
    return rounding_of(t, role ? rq_network_weight(t->network, plan->layer, role, 0) : NULL, false);
}

int pages_each(const twins *t)
{
    return t->options.pages / t->options.tails;
}

void make_batch(made_batch *out, const twins *t, const stretch *stretches, int count)
{
    *out = (made_batch){.pages = test_calloc(t->options.pages, sizeof *out->pages)};
    for (int i = 0; i < t->options.pages; i++)
        out->pages[i] = t->options.pages - 1 - i;
    static const int32_t EARLIER[RQ_NGRAM] = {5, 17, 3, 11};
    int rows = 0;
    for (int i = 0; i < count; i++) {
        out->spans[i] = (rq_span){i, stretches[i].position, stretches[i].rows,
                                  out->pages + (size_t)i * pages_each(t), EARLIER + RQ_NGRAM};
        for (int j = 0; j < stretches[i].rows; j++, rows++)
            out->tokens[rows] =
                (int32_t)(rq_mix64(rows + stretches[i].position) % t->network->shape.vocab);
    }
    out->batch = (rq_batch){out->tokens, rows, out->spans, count};
}

#define BOTH(t, op, ...)                                                                           \
    ((t)->twin->ops->op((t)->twin, ##__VA_ARGS__), (t)->tested->ops->op((t)->tested, ##__VA_ARGS__))

static void note(lockstep *l, const rq_layer_plan *plan, rq_activation which)
{
    l->layer = plan->layer;
    l->unchecked[which] = which != RQ_ACT_EXPERT_OUTPUTS; /* seen only in their sum */
}

/* Afterwards both have the same values again. */
static twins *compare(rq_backend *be)
{
    lockstep *l = (lockstep *)be;
    l->t->tolerance = l->allowed;
    for (rq_activation which = 0; which < RQ_ACT_COUNT; which++)
        if (l->unchecked[which])
            twins_compare(l->t, l->layer, which);
    memset(l->unchecked, 0, sizeof l->unchecked);
    l->allowed = 0;
    return l->t;
}

static bool begin(rq_backend *be, const rq_batch *batch, int replay_key)
{
    (void)replay_key; /* a recorded step could not be looked into */
    twins *t = ((lockstep *)be)->t;
    t->batch = batch;
    BOTH(t, begin, batch, 0);
    return false;
}

static void end(rq_backend *be)
{
    twins *t = compare(be);
    BOTH(t, end);
}

static void embed(rq_backend *be)
{
    BOTH(((lockstep *)be)->t, embed);
}

static void mix(rq_backend *be, const rq_mix_args *args)
{
    lockstep *l = (lockstep *)be;
    BOTH(l->t, mix, args);
    l->allowed += rounding_of_role(l->t, args->plan, args->mixer.fn);
    l->unchecked[RQ_ACT_OUTPUT] = false; /* it is used up */
    note(l, args->plan, RQ_ACT_STREAMS);
    if (args->mixer.norm)
        note(l, args->plan, args->to);
    if (rq_roles[args->mixer.fn].rows == RQ_DIM_CONTROLS)
        note(l, args->plan, RQ_ACT_CONTROLS);
    compare(be);
}

static void multiply(rq_backend *be, const rq_multiply_args *args)
{
    lockstep *l = (lockstep *)be;
    BOTH(l->t, multiply, args);
    double coarsest = 0;
    for (const rq_product *p = args->products; p < args->products + rq_product_count(args); p++) {
        coarsest = fmax(coarsest, rounding_of_role(l->t, args->plan, p->weights));
        coarsest = fmax(coarsest, rounding_of_role(l->t, args->plan, p->up));
        note(l, args->plan, p->to);
    }
    l->allowed += coarsest;
    if (!l->scope.fused && args->products->to != RQ_ACT_EXPERT_OUTPUTS)
        compare(be);
}

static void sum_experts(rq_backend *be)
{
    lockstep *l = (lockstep *)be;
    BOTH(l->t, sum_experts);
    if (!l->scope.fused)
        compare(be);
}

static void store(rq_backend *be, const rq_store_args *args)
{
    twins *t = compare(be);
    BOTH(t, store, args);
    t->tolerance = rounding_of(t, NULL, false);
    twins_compare(t, args->plan->layer, RQ_ACT_LATENT);
    twins_compare(t, args->plan->layer, RQ_ACT_POOLED);
}

/* Its rows are compared after `attend`. */
static void store_index(rq_backend *be, const rq_store_index_args *args)
{
    twins *t = compare(be);
    BOTH(t, store_index, args);
}

static void look_up(rq_backend *be, const rq_look_up_args *args)
{
    twins *t = compare(be);
    BOTH(t, look_up, args);
    t->tolerance = rounding_of(t, NULL, false);
    twins_compare(t, args->plan->layer, RQ_ACT_NGRAMS);
}

static void recall(rq_backend *be, const rq_recall_args *args)
{
    twins *t = compare(be);
    BOTH(t, recall, args);
    t->tolerance = IN_F32;
    twins_compare(t, args->plan->layer, RQ_ACT_STREAMS);
}

/* With one head's weight, or none, scores are exact and many are equal; with a negative one, the
 * best are all zero. Then nothing may differ. */
static void check_tied_selection(twins *t, const rq_select_args *args)
{
    const int layer = args->plan->layer;
    const size_t heads = t->network->shape.index_heads;
    float *weights = test_calloc(t->batch->rows * heads, sizeof *weights);
    for (int sign = -1; sign <= 1; sign++) {
        for (int row = 0; row < t->batch->rows; row++)
            weights[row * heads + row % heads] = (float)sign;
        twins_put(t, layer, RQ_ACT_INDEX_WEIGHTS, weights);
        BOTH(t, select, args);
        twins_compare_selection(t, args, false);
    }
    for (size_t i = 0; i < t->batch->rows * heads; i++) /* every score is below zero */
        weights[i] = -1 - (float)(i % 3);
    twins_put(t, layer, RQ_ACT_INDEX_WEIGHTS, weights);
    BOTH(t, select, args);
    twins_compare_selection(t, args, true);
    test_free(weights);
}

static void select_rows(rq_backend *be, const rq_select_args *args)
{
    twins *t = compare(be);
    BOTH(t, select, args);
    twins_compare_selection(t, args, true);
    if (((lockstep *)be)->scope.ties)
        check_tied_selection(t, args);
}

static void attend(rq_backend *be, const rq_attend_args *args)
{
    twins *t = compare(be);
    BOTH(t, attend, args);
    /* If a new row was rounded the other way, attention had different inputs: by a step of FP8, an
     * eighth, in one of 512 values that may be three times the usual size. */
    const double flipped =
        twins_compare_cache(t, args->plan->layer) ? 0 : 3.0 / 8 / sqrt(RQ_HEAD_DIM);
    t->tolerance = rounding_of(t, NULL, true) + flipped;
    twins_compare(t, args->plan->layer, RQ_ACT_HEADS);
}

static void route(rq_backend *be, const rq_route_args *args)
{
    twins *t = compare(be);
    BOTH(t, route, args);
    twins_compare_picks(t, args->plan->layer);
    t->tolerance = IN_F32;
    twins_compare(t, args->plan->layer, RQ_ACT_PICK_WEIGHTS);
}

/* Features cannot be read out, so a tap is judged by the `join` that reads it. */
static void tap(rq_backend *be, const rq_tap_args *args)
{
    twins *t = compare(be);
    BOTH(t, tap, args);
}

static void join(rq_backend *be, const rq_join_args *args)
{
    twins *t = compare(be);
    BOTH(t, join, args);
    t->tolerance = rounding_of_role(t, args->plan, args->state);
    twins_compare(t, args->plan->layer, args->token ? RQ_ACT_STREAMS : RQ_ACT_MEMO);
}

static void remember(rq_backend *be, const rq_remember_args *args)
{
    twins *t = compare(be);
    BOTH(t, remember, args);
    twins_compare_cache(t, args->plan->layer);
}

/* The draws allow one token each, so that a near tie cannot part the two. */
static rq_status guess(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err)
{
    twins *t = compare(be);
    const rq_layer_plan *any = rq_plan_of_layer(t->network, 0);
    rq_guess wanted[RQ_DECODE_ROWS];
    RQ_TRY(t->twin->ops->guess(t->twin, wanted, args, draws, err));
    RQ_TRY(t->tested->ops->guess(t->tested, out, args, draws, err));
    t->tolerance =
        fmax(rounding_of_role(t, any, RQ_W_HEAD), rounding_of_role(t, any, args->markov_out));
    twins_compare_logits(t, t->batch->rows);
    for (int row = 0; row < t->batch->rows; row++) {
        assert_int_equal(out[row].token, wanted[row].token);
        /* A confidence is the exponential of a logit, whose size is up to about ten. */
        assert_true(fabsf(logf(out[row].confidence / wanted[row].confidence)) <= 10 * t->tolerance);
    }
    return RQ_OK;
}

static const rq_backend_ops OPS = {
    .begin = begin,
    .end = end,
    .embed = embed,
    .mix = mix,
    .multiply = multiply,
    .store = store,
    .select = select_rows,
    .attend = attend,
    .route = route,
    .sum_experts = sum_experts,
    .tap = tap,
    .join = join,
    .remember = remember,
    .guess = guess,
    .store_index = store_index,
    .look_up = look_up,
    .recall = recall,
};

void check_batch(twins *t, const stretch *stretches, int count, scope scope)
{
    made_batch made;
    make_batch(&made, t, stretches, count);
    lockstep l = {{&OPS}, t, .scope = scope};
    rq_forward(&l.base, t->network, &made.batch,
               &(rq_forward_options){.first_layer = scope.first_layer});
    if (scope.head) {
        const int32_t rows[] = {made.batch.rows - 1, 0, made.batch.rows / 2};
        BOTH(t, head, rows, RQ_COUNT(rows));
        /* On a GPU the head always takes the kernels for decode. */
        t->batch = t->device->is_host ? t->batch : &(rq_batch){0};
        t->tolerance = rounding_of(t, &t->network->weights[RQ_W_HEAD], false);
        twins_compare_logits(t, RQ_COUNT(rows));
    }
    t->batch = NULL;
    test_free(made.pages);
}

void check_draft(twins *t, const int *positions, int count)
{
    enum { ALLOWED_TOKEN = 77 };
    uint32_t *allowed = test_calloc(RQ_CEIL_DIV(t->network->shape.vocab, 32), sizeof *allowed);
    allowed[ALLOWED_TOKEN / 32] = 1U << ALLOWED_TOKEN % 32;
    stretch stretches[MAX_SPANS] = {{0}};
    rq_draw draws[MAX_SPANS];
    for (int i = 0; i < count; i++) {
        stretches[i] = (stretch){positions[i], t->network->draft.block_size};
        draws[i] = (rq_draw){.allowed = allowed};
    }
    made_batch made;
    make_batch(&made, t, stretches, count);
    for (int i = 0; i < count; i++)
        made.spans[i].pages = NULL;

    lockstep l = {{&OPS}, .t = t};
    rq_guess guesses[RQ_DECODE_ROWS];
    rq_error err;
    assert_ok(rq_forward_drafter(guesses, &l.base, t->network, &made.batch, draws, &err), err);
    t->batch = NULL;
    test_free(made.pages);
    test_free(allowed);
}

void check_crowd(twins *t, int count, int longest, scope scope)
{
    stretch stretches[MAX_SPANS];
    for (int i = 0; i < count; i++)
        stretches[i] =
            (stretch){(int)(rq_mix64(i) % (t->options.context - longest)), 1 + i % longest};
    check_batch(t, stretches, count, scope);
}
