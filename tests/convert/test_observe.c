/* A text that passes one layer at a time meets the same inputs as in a pass of the whole model. */
#include "support/testing.h"

#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "convert/calibrate/observe.h"
#include "model/forward.h"
#include "synth/synthetic.h"

/* Two sequences, in which candidates leave rows out; the first has a pair open at its end. */
enum { CHUNK = 171, TOKENS = CHUNK + 140, WIDTH = 256, LAYERS = 9 };

static rq_error err;

/* Of the input of each layer's experts. */
typedef struct {
    uint64_t hashes[LAYERS];
    int rows;
} digest;

static void add_rows(digest *d, int layer, const float *values, int rows)
{
    for (int row = 0; row < rows; row++)
        d->hashes[layer] =
            XXH3_64bits_withSeed(values + row * WIDTH, WIDTH * sizeof *values, d->hashes[layer]);
}

static void see(void *user, const rq_sighting *seen)
{
    if (seen->site == RQ_SITE_EXPERT_INPUT)
        add_rows(user, seen->layer, seen->values, seen->rows);
}

static void observe_whole(void *user, rq_backend *be, int layer, rq_site site)
{
    static float values[CHUNK * WIDTH];
    digest *d = user;
    if (site != RQ_SITE_EXPERT_INPUT)
        return;
    assert_ok(be->ops->get(be, values, layer, RQ_ACT_INPUT, &err), err);
    add_rows(d, layer, values, d->rows);
}

static digest pass_whole(const rq_network *network, const int32_t *tokens)
{
    const rq_backend_options options = {
        .threads = 1, .max_rows = CHUNK, .context = CHUNK, .tails = 1, .pages = 1, .exact = true};
    const rq_device *device = NULL;
    rq_device_info info;
    rq_backend *be = NULL;
    assert_ok(rq_device_find(&device, &info, "cpu", &err), err);
    assert_ok(device->open(&be, network, &options, &err), err);
    digest d = {0};
    for (int first = 0; first < TOKENS; first += CHUNK) {
        d.rows = RQ_MIN(CHUNK, TOKENS - first);
        const rq_span span = {.rows = d.rows, .pages = &(int32_t){0}};
        rq_forward(be, network, &(rq_batch){tokens + first, d.rows, &span, 1},
                   &(rq_forward_options){.observe = observe_whole, .user = &d});
    }
    be->ops->close(be);
    return d;
}

static void layers_that_share_rows_and_selections_run_alone(void **state)
{
    (void)state;
    rq_model *model = NULL;
    const rq_synthetic_spec spec = {.name = "tiny-v41:mxfp4", .layers = LAYERS, .threads = 1};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    const rq_network *network = rq_model_network(model);
    int pruning = 0;
    for (int layer = 0; layer < LAYERS; layer++)
        pruning += rq_scores_candidates(rq_plan_of_layer(network, layer), TOKENS - CHUNK - 1);
    assert_true(pruning > 0);

    int32_t tokens[TOKENS];
    for (int i = 0; i < TOKENS; i++)
        tokens[i] = (int32_t)(rq_mix64(i) % network->shape.vocab);
    const rq_corpus corpus = {
        tokens, TOKENS, CHUNK, {.device = "cpu", .threads = 1, .exact = true}};
    float *carried = malloc(rq_carried_bytes(network, TOKENS));
    assert_non_null(carried);
    memset(carried, 0xFF, rq_carried_bytes(network, TOKENS));
    digest alone = {0};
    const rq_watcher watcher = {.see = see, .user = &alone};
    assert_ok(rq_observe(carried, 0, model, &corpus, &watcher, (rq_progress){0}, &err), err);
    const digest whole = pass_whole(network, tokens);
    for (int layer = 0; layer < LAYERS; layer++)
        if (alone.hashes[layer] != whole.hashes[layer])
            fail_msg("layer %d differs", layer);
    free(carried);
    rq_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(layers_that_share_rows_and_selections_run_alone),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
