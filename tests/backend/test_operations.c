/* Holds each operation of a back end to its plain C twin, on identical inputs.
 *
 *     test_operations [--device NAME] [--real] [--time] [--processors N] [--shared-memory BYTES]
 *                     [FILTER]
 *
 * The device is the one that `auto` takes. Without --real only the demo model's shape is tried;
 * with it, Flash's too. --time also prints the time of each stage, for each block type.
 */
#include "support/lockstep.h"

#include <getopt.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "format/blocks.h"
#include "model/forward.h"
#include "support/driver.h"
#include "synth/random.h"
#include "synth/synthetic.h"

static struct {
    const rq_device *device;
    rq_device_info info;
    bool real, time;
    int processors, shared_memory;
    int faults; /* of the running test */
} settings;

enum { MAX_STAGES = 32 };

static rq_backend_options options_for(bool exact, int context, int tails)
{
    return (rq_backend_options){.exact = exact,
                                .profile = settings.time,
                                .max_rows = MAX_ROWS,
                                .context = context,
                                .tails = tails,
                                .pages = tails * RQ_CEIL_DIV(context, RQ_PAGE_TOKENS),
                                .processors = settings.processors,
                                .shared_memory = settings.shared_memory};
}

static void open_twins(twins *t, const rq_network *network, bool exact, int context, int tails)
{
    twins_open(t, settings.device, network, options_for(exact, context, tails));
}

static rq_model *synthetic(const char *name, int layers, int experts)
{
    rq_model *model;
    rq_error err;
    const rq_synthetic_spec spec = {name, layers, experts, .overlap_experts = true};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    return model;
}

static void report(twins *t, const char *name)
{
    print_message("%-18s %-7s worst error %.1e\n", name, t->options.exact ? "exact" : "default",
                  t->worst);
    settings.faults += t->faults;
    twins_close(t);
}

/* Ends each test, so that one run shows everything that is wrong. */
static int count_faults(void **state)
{
    (void)state;
    const int faults = settings.faults;
    settings.faults = 0;
    return faults;
}

static void needs_real(void)
{
    if (!settings.real)
        skip();
}

/* ---- Shapes of batches ---- */

static void test_ragged_batches_from_an_empty_cache(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:q2", 0, 7);
    const scope all = {0, .head = true}, fused = {0, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 512, 3);
        CHECK(&t, all, {0, 1});
        CHECK(&t, all, {1, 2}, {0, 5});
        CHECK(&t, all, {3, 123}, {5, 1}, {0, 9});
        CHECK(&t, all, {126, 8}, {6, 7}, {9, 3});
        CHECK(&t, all, {134, 141}, {13, 33});
        CHECK(&t, all, {275, 1});
        CHECK(&t, fused, {276, 1});
        CHECK(&t, fused, {277, 5}, {46, 1});
        report(&t, "tiny:q2");
    }
    rq_model_close(model);
}

static void test_crowded_decode_steps(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:official", 0, 0);
    const scope all = {0, .ties = true, .head = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 1024, MAX_SPANS);
        twins_fill_cache(&t, pages_each(&t));
        check_crowd(&t, MAX_SPANS, 2, all);
        check_crowd(&t, 9, RQ_DECODE_SPAN, all);
        report(&t, "tiny:official");
    }
    rq_model_close(model);
}

static void check_long_caches(const char *name, int layers, int experts, scope scope, int prefill)
{
    rq_model *model = synthetic(name, layers, experts);
    twins t;
    open_twins(&t, rq_model_network(model), false, RQ_MAX_CONTEXT, 1);
    twins_fill_cache(&t, pages_each(&t));
    const int depths[] = {33000, 66000, RQ_MAX_CONTEXT - prefill - 2};
    for (size_t i = 0; i < RQ_COUNT(depths); i++) {
        CHECK(&t, scope, {depths[i], prefill});
        CHECK(&t, scope, {depths[i] + prefill, 2});
    }
    report(&t, name);
    rq_model_close(model);
}

static void test_long_caches(void **state)
{
    (void)state;
    check_long_caches("tiny:q2", 3, 0, (scope){1, .ties = true}, 9);
}

static void test_long_caches_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_long_caches("flash:q2", 4, 8, (scope){2, .ties = true}, 9);
}

static void check_real_size(const char *name, int experts, int first_choice, int first_layer)
{
    rq_model *model = synthetic(name, 4, experts);
    const scope apart = {first_layer, .head = true}, fused = {first_layer, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 2 * first_choice, 11);
        twins_fill_cache(&t, pages_each(&t));
        CHECK(&t, apart, {first_choice - 6, 11});
        CHECK(&t, apart, {first_choice + 124, 1});
        CHECK(&t, fused, {first_choice + 125, 1});
        CHECK(&t, fused, {first_choice + 126, 6});
        if (!exact) {
            CHECK(&t, apart, {first_choice + 132, RQ_DECODE_ROWS + 6});
            check_crowd(&t, 11, 1, apart);
        }
        report(&t, name);
    }
    rq_model_close(model);
}

static void test_flash_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("flash:q2", 0, 2051, 2);
}

static void test_pro_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("pro:official", 8, 4099, 2);
}

/* ---- V4.1 ---- */

/* Its candidates prune from token 128 on. */
static void test_v41(void **state)
{
    (void)state;
    rq_model *model;
    rq_error err;
    const rq_synthetic_spec spec = {"tiny-v41:q2", .drafter = RQ_DRAFTER_DSPARK};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    const scope all = {0, .ties = true, .head = true}, fused = {0, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 512, 9);
        CHECK(&t, all, {0, 1}, {0, 2});
        CHECK(&t, all, {1, 140}, {2, 31});
        CHECK(&t, all, {141, 3}, {33, 8});
        CHECK(&t, fused, {144, 1});
        check_draft(&t, (int[]){145, 41}, 2);
        twins_fill_cache(&t, pages_each(&t));
        check_crowd(&t, 9, 2, all);
        report(&t, spec.name);
    }
    rq_model_close(model);
}

static void test_v41_long_caches_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_long_caches("v41:q2", 4, 8, (scope){0, .ties = true}, 9);
}

static void test_v41_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("v41:q2", 0, 16384, 0);
    check_real_size("v41:official", 8, 1025, 0);
}

/* ---- Plans ---- */

/* Not V4's: the last layer reads the rows and the selection of the one before, and no layer
 * normalises its queries. */
static void test_layers_that_share_rows_and_a_selection(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:q2", 3, 0);
    rq_layer layers[3];
    const rq_network network = rq_network_slice(layers, rq_model_network(model), 0, 3);
    layers[2].plan = layers[1].plan;
    layers[2].plan.layer = 2;
    for (size_t i = 0; i < RQ_COUNT(layers); i++)
        layers[i].plan.normalises_queries = false;
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, &network, exact, 512, 1);
        CHECK(&t, (scope){0}, {0, 270});
        CHECK(&t, (scope){0}, {270, 2});
        report(&t, "shared rows");
    }
    rq_model_close(model);
}

/* ---- Drafters ---- */

static void test_drafters(void **state)
{
    (void)state;
    for (rq_drafter_kind kind = RQ_DRAFTER_MTP; kind <= RQ_DRAFTER_DSPARK; kind++) {
        rq_model *model;
        rq_error err;
        const rq_synthetic_spec spec = {"tiny:official", 3, .drafter = kind};
        assert_ok(rq_synthetic_open(&model, &spec, &err), err);
        for (int exact = 0; exact < 2; exact++) {
            twins t;
            open_twins(&t, rq_model_network(model), exact, 256, 2);
            CHECK(&t, (scope){0}, {0, 140}, {0, 3});
            CHECK(&t, (scope){0}, {140, 2}, {3, 1});
            check_draft(&t, (int[]){142, 4}, 2);
            report(&t, kind == RQ_DRAFTER_MTP ? "MTP" : "DSpark");
        }
        rq_model_close(model);
    }
}

/* ---- Block types ---- */

#define TYPE_OF(type, decode, values, bytes) type,
static const rq_type TYPES[] = {RQ_F32, RQ_F16, RQ_BF16, RQ_FP8, RQ_FP4, RQ_BLOCK_TYPES(TYPE_OF)};

/* One layer of a network, with every matrix in one type. */
typedef struct {
    rq_network network;
    rq_layer layer;
    rq_expert experts[RQ_MAX_EXPERTS_USED];
    void *storage[64];
    int stored;
} retyped;

static void retype(retyped *r, rq_tensor *tensor, rq_type type)
{
    *tensor = (rq_tensor){.type = type, .rows = tensor->rows, .cols = tensor->cols};
    tensor->scale_tile = type == RQ_FP8 && tensor->rows > tensor->cols ? 32 : 0; /* a mixture */
    void *storage = r->storage[r->stored++] = malloc(rq_tensor_bytes(tensor));
    assert_non_null(storage);
    rq_random_fill(tensor, storage, 1 / sqrtf((float)tensor->cols), r->stored);
}

static void free_retyped(retyped *r)
{
    while (r->stored)
        free(r->storage[--r->stored]);
}

static void retype_expert(retyped *r, rq_expert *expert, rq_type type)
{
    retype(r, &expert->gate, type);
    retype(r, &expert->up, type);
    retype(r, &expert->down, type);
}

static void retype_layer(retyped *r, const rq_network *from, rq_type type)
{
    *r = (retyped){.network = *from, .layer = from->layers[0]};
    r->network.layers = &r->layer;
    r->network.layer_count = 1;
    rq_layer *l = &r->layer;
    const rq_weight_role dense[] = {RQ_W_Q_A,   RQ_W_Q_B,    RQ_W_KV,          RQ_W_OUT_A,
                                    RQ_W_OUT_B, RQ_W_ROUTER, RQ_W_SHARED_GATE, RQ_W_SHARED_DOWN};
    for (size_t i = 0; i < RQ_COUNT(dense); i++)
        retype(r, &l->weights[dense[i]], type);
    /* Files do mix a gate and an up matrix, but only of GGUF's types. */
    retype(r, &l->weights[RQ_W_SHARED_UP], type == RQ_FP8 || type == RQ_FP4 ? type : RQ_Q4_K);
    memcpy(r->experts, l->experts, from->shape.experts * sizeof *l->experts);
    l->experts = r->experts;
    for (int e = 0; e < from->shape.experts; e++)
        retype_expert(r, &r->experts[e], type);
}

static void print_times(twins *t, int rows)
{
    made_batch made;
    make_batch(&made, t, &(stretch){0, rows}, 1);
    for (int run = 0; run < 3; run++)
        rq_forward(t->tested, t->network, &made.batch, NULL);
    rq_stage_time stages[MAX_STAGES];
    const int count = t->tested->ops->profile(t->tested, stages, MAX_STAGES);
    print_message("  %4d rows, us:", rows);
    for (int i = 0; i < count; i++)
        print_message("%s %s %.1f", i ? ";" : "", stages[i].name, 1e6 * stages[i].seconds);
    print_message("\n");
    test_free(made.pages);
}

static void check_types(const char *name, int prefill_rows, int modes)
{
    rq_model *model = synthetic(name, 1, 7);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        for (int exact = 0; exact < modes; exact++) {
            twins t;
            open_twins(&t, &r.network, exact, MAX_ROWS, 2);
            CHECK(&t, (scope){0}, {0, prefill_rows});
            CHECK(&t, (scope){0}, {prefill_rows, 1});
            CHECK(&t, (scope){0}, {prefill_rows + 1, 8}, {0, 1});
            CHECK(&t, (scope){.fused = true}, {prefill_rows + 9, 1});
            if (settings.time && !exact) {
                print_times(&t, 1);
                print_times(&t, MAX_ROWS);
            }
            report(&t, rq_type_describe(TYPES[i])->name);
        }
        free_retyped(&r);
    }
    rq_model_close(model);
}

static void test_block_types(void **state)
{
    (void)state;
    check_types("tiny:q2", 37, 2);
}

/* CUDA has a loop for each of several lengths. These prompts leave 6, 16 and 26 rows after whole
 * bundles of 32, and each expert gets about six rows in seven. */
static void test_block_types_in_bundles_of_every_length(void **state)
{
    (void)state;
    if (strcmp(settings.device->name, "cuda") != 0)
        skip();
    const int rows[] = {70, 80, 106, 122, 145};
    rq_model *model = synthetic("tiny:q2", 1, 7);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        twins t;
        open_twins(&t, &r.network, false, 256, 1);
        for (size_t j = 0; j < RQ_COUNT(rows); j++)
            CHECK(&t, (scope){0}, {0, rows[j]});
        report(&t, rq_type_describe(TYPES[i])->name);
        free_retyped(&r);
    }
    rq_model_close(model);
}

/* Feeds each sequence `span` tokens of its own from the start, and returns the first one's logits.
 */
static const float *decode_together(const driver *d, float *logits, int sequences, int span)
{
    int32_t tokens[RQ_DECODE_ROWS];
    feed feeds[RQ_DECODE_ROWS];
    for (int i = 0; i < RQ_DECODE_ROWS; i++)
        tokens[i] = (int32_t)(rq_mix64(i) % d->network->shape.vocab);
    for (int i = 0; i < sequences; i++)
        feeds[sequences - 1 - i] = (feed){i, tokens + i * span, 0, span};
    driver_step(d, logits, feeds, sequences);
    return logits + (size_t)(sequences - 1) * span * d->network->shape.vocab;
}

/* CUDA chooses among its kernels by type and by the number of rows, and the goldens have few types.
 */
static void check_same_bits(const char *name)
{
    static const int batches[][2] = {{1, 2}, {1, 8}, {9, 1}, {7, 3}, {37, 1}, {8, 8}};
    if (strcmp(settings.device->name, "cuda") != 0)
        skip();
    const rq_backend_options options = {.max_rows = RQ_DECODE_ROWS,
                                        .context = RQ_PAGE_TOKENS,
                                        .tails = RQ_DECODE_ROWS,
                                        .processors = settings.processors,
                                        .shared_memory = settings.shared_memory};
    rq_model *model = synthetic(name, 1, RQ_MAX_EXPERTS_USED);
    const size_t row_bytes = rq_model_network(model)->shape.vocab * sizeof(float);
    float *alone = malloc(row_bytes), *logits = malloc(RQ_DECODE_ROWS * row_bytes);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        driver d = driver_open("cuda", &r.network, options);
        decode_together(&d, alone, 1, 1);
        for (size_t j = 0; j < RQ_COUNT(batches); j++) {
            const float *crowded = decode_together(&d, logits, batches[j][0], batches[j][1]);
            if (memcmp((const void *)alone, (const void *)crowded, row_bytes) != 0) {
                print_error("%s differs in %d sequences of %d rows\n",
                            rq_type_describe(TYPES[i])->name, batches[j][0], batches[j][1]);
                settings.faults++;
            }
        }
        driver_close(&d);
        free_retyped(&r);
    }
    free(alone);
    free(logits);
    rq_model_close(model);
}

static void test_same_bits_in_any_batch(void **state)
{
    (void)state;
    check_same_bits("tiny:q2");
}

static void test_same_bits_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_same_bits("flash:q2");
}

/* The prompts reach each of the loops, as above. */
static void check_fp8(const char *name, const int *rows, size_t count)
{
    if (strcmp(settings.device->name, "cuda") != 0)
        skip();
    rq_model *model = synthetic(name, 1, 7);
    rq_backend_options options = options_for(false, 256, 1);
    options.fp8 = true;
    twins t;
    twins_open(&t, settings.device, rq_model_network(model), options);
    for (size_t i = 0; i < count; i++)
        CHECK(&t, (scope){0}, {0, rows[i]});
    report(&t, name);
    rq_model_close(model);
}

static void test_experts_in_fp8(void **state)
{
    (void)state;
    const int rows[] = {70, 80, 106, 122, 145};
    check_fp8("tiny:official", rows, RQ_COUNT(rows));
    check_fp8("tiny:mxfp4", rows, RQ_COUNT(rows));
}

/* F16 still holds a block of 512 times the usual size. Only Hopper multiplies in FP8. */
static void test_fp8_refuses_a_huge_block(void **state)
{
    (void)state;
    if (!strstr(settings.info.details, "compute_90a"))
        skip();
    rq_model *model = synthetic("tiny:q2", 1, 7);
    retyped r;
    retype_layer(&r, rq_model_network(model), RQ_FP4);
    *(uint8_t *)r.experts[3].down.scales += 9;
    rq_backend_options options = options_for(false, 256, 1);
    rq_backend *be;
    rq_error err;
    assert_ok(settings.device->open(&be, &r.network, &options, &err), err);
    be->ops->close(be);
    options.fp8 = true;
    assert_int_equal(settings.device->open(&be, &r.network, &options, &err), RQ_ERR_UNSUPPORTED);
    assert_non_null(strstr(err.message, "without --fp8"));
    free_retyped(&r);
    rq_model_close(model);
}

static void test_experts_in_fp8_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_fp8("flash:official", (const int[]){70}, 1);
}

static void test_block_types_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_types("flash:q2", 9, 1);
}

/* ---- Drawing ---- */

static rq_draw varied_draw(uint64_t seed, const rq_adjustment *adjustments, const uint32_t *allowed)
{
    const float temperatures[] = {0, 0.3F, 1, 2};
    const int top_ks[] = {0, 1, 5, 200};
    const float top_ps[] = {1, 0.95F, 0.5F, 0.01F}, min_ps[] = {0, 0, 0.05F, 1};
    const uint64_t bits = rq_mix64(seed);
    return (rq_draw){.temperature = temperatures[bits & 3],
                     .top_k = top_ks[bits >> 2 & 3],
                     .top_p = top_ps[bits >> 4 & 3],
                     .min_p = min_ps[bits >> 6 & 3],
                     .seed = seed,
                     .position = (int)(bits >> 48),
                     .adjustments = adjustments,
                     .adjustment_count = bits >> 8 & 1 ? 300 : 0,
                     .allowed = bits >> 9 & 1 ? allowed : NULL};
}

typedef struct {
    double value;
    int32_t token;
} candidate;

static int best_first(const void *a, const void *b)
{
    const candidate *x = a, *y = b;
    return x->value != y->value ? (x->value < y->value) - (x->value > y->value)
                                : x->token - y->token;
}

/* The rule of backend/draw.h, by sorting. It shares nothing with either back end but the noise. */
static int32_t draw_by_sorting(const float *logits, int vocab, const rq_draw *draw)
{
    candidate *all = test_malloc(vocab * sizeof *all);
    for (int32_t token = 0; token < vocab; token++)
        all[token] = (candidate){logits[token], token};
    for (const rq_adjustment *by = draw->adjustments;
         by < draw->adjustments + draw->adjustment_count; by++)
        all[by->token].value = rq_adjusted(logits[by->token], *by);
    for (int token = 0; draw->allowed && token < vocab; token++)
        if (!(draw->allowed[token / 32] >> token % 32 & 1))
            all[token].value = -INFINITY;
    qsort(all, vocab, sizeof *all, best_first);

    int32_t drawn = all->token;
    const int kept = draw->temperature == 0 ? 0 : draw->top_k ? draw->top_k : vocab;
    double total = 0, before = 0, winning = -INFINITY;
    for (int i = 0; i < kept; i++)
        total += exp((all[i].value - all->value) / draw->temperature);
    for (int i = 0; i < kept && (draw->top_p == 1 || before < draw->top_p * total); i++) {
        const double mass = exp((all[i].value - all->value) / draw->temperature);
        const double noisy = all[i].value / draw->temperature +
                             rq_draw_noise(rq_draw_key(draw->seed, draw->position), all[i].token);
        before += mass;
        if (mass >= draw->min_p && noisy > winning) {
            winning = noisy;
            drawn = all[i].token;
        }
    }
    test_free(all);
    return drawn;
}

static void check_draws(const char *name)
{
    enum { ROWS = RQ_MAX_LOGIT_ROWS, ROUNDS = 8, ADJUSTED = 300 };
    rq_model *model = synthetic(name, 1, 7);
    const size_t vocab = rq_model_network(model)->shape.vocab;
    twins t;
    open_twins(&t, rq_model_network(model), false, ROWS, 1);
    rq_backend *be = t.tested;
    made_batch made;
    make_batch(&made, &t, &(stretch){0, ROWS}, 1);
    rq_forward(be, t.network, &made.batch, NULL);

    int32_t rows[ROWS], tokens[ROWS];
    for (int i = 0; i < ROWS; i++)
        rows[i] = i;
    rq_adjustment adjustments[ADJUSTED];
    for (int i = 0; i < ADJUSTED; i++)
        adjustments[i] =
            (rq_adjustment){(int32_t)(i * (vocab / ADJUSTED)), 1.3F, (float)(i % 7) - 2};
    uint32_t *allowed = test_malloc(RQ_CEIL_DIV(vocab, 32) * sizeof *allowed);
    for (size_t i = 0; i < RQ_CEIL_DIV(vocab, 32); i++)
        allowed[i] = (uint32_t)rq_mix64(i);
    float *logits = test_malloc(ROWS * vocab * sizeof *logits);
    rq_error err;
    be->ops->head(be, rows, ROWS);
    assert_ok(be->ops->logits(be, logits, 0, ROWS, &err), err);

    for (int round = 0; round < ROUNDS; round++) {
        rq_draw draws[ROWS];
        for (int i = 0; i < ROWS; i++)
            draws[i] = varied_draw((uint64_t)round * ROWS + i, adjustments, allowed);
        assert_ok(be->ops->draw(be, tokens, draws, ROWS, &err), err);
        for (int i = 0; i < ROWS; i++)
            assert_int_equal(tokens[i], draw_by_sorting(logits + i * vocab, (int)vocab, &draws[i]));
    }
    test_free(logits);
    test_free(allowed);
    test_free(made.pages);
    twins_close(&t);
    rq_model_close(model);
}

static void test_draws(void **state)
{
    (void)state;
    check_draws("tiny:q2");
}

static void test_draws_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_draws("flash:q2");
}

static bool read_arguments(int argc, char **argv)
{
    const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                     {"real", no_argument, NULL, 'r'},
                                     {"time", no_argument, NULL, 't'},
                                     {"processors", required_argument, NULL, 'p'},
                                     {"shared-memory", required_argument, NULL, 's'},
                                     {0}};
    const char *device = "auto";
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == '?')
            return false;
        device = option == 'd' ? optarg : device;
        settings.real |= option == 'r';
        settings.time |= option == 't';
        if (option == 'p' || option == 's')
            *(option == 'p' ? &settings.processors : &settings.shared_memory) =
                (int)strtol(optarg, NULL, 10);
    }
    if (optind < argc)
        cmocka_set_test_filter(argv[optind]);
    rq_error err;
    if (rq_device_find(&settings.device, &settings.info, device, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return false;
    }
    print_message("device: %s\n", settings.info.name);
    return true;
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_ragged_batches_from_an_empty_cache, count_faults),
        cmocka_unit_test_teardown(test_crowded_decode_steps, count_faults),
        cmocka_unit_test_teardown(test_long_caches, count_faults),
        cmocka_unit_test_teardown(test_layers_that_share_rows_and_a_selection, count_faults),
        cmocka_unit_test_teardown(test_v41, count_faults),
        cmocka_unit_test_teardown(test_drafters, count_faults),
        cmocka_unit_test_teardown(test_block_types, count_faults),
        cmocka_unit_test_teardown(test_block_types_in_bundles_of_every_length, count_faults),
        cmocka_unit_test_teardown(test_same_bits_in_any_batch, count_faults),
        cmocka_unit_test_teardown(test_experts_in_fp8, count_faults),
        cmocka_unit_test_teardown(test_fp8_refuses_a_huge_block, count_faults),
        cmocka_unit_test_teardown(test_draws, count_faults),
        cmocka_unit_test_teardown(test_flash_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_pro_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_long_caches_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_v41_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_v41_long_caches_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_block_types_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_same_bits_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_experts_in_fp8_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_draws_at_real_size, count_faults),
    };
    return read_arguments(argc, argv) ? cmocka_run_group_tests(tests, NULL, NULL) : 2;
}
