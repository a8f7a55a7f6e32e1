/* Exact skipping leaves the state and the logits that running everything does.
 *
 * usage: test_skipping [DEEP_V41]
 * By default it tests the demo model. tests/e2e/test_v41.py writes deep-v41, and names its folder.
 */
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "measure/scorer.h"
#include "model/load/config.h"
#include "model/model.h"
#include "model/skipping.h"
#include "support/driver.h"
#include "support/testing.h"

enum { VOCAB = 768, CONTEXT = 768, FAR = 37 };

static rq_model *model;
static const rq_network *network;
static int32_t text[CONTEXT];

static void the_released_model_has_a_reach_of_2414(void **state)
{
    (void)state;
    static rq_layer layers[40];
    for (int i = 0; i < 40; i++)
        layers[i].plan = (rq_layer_plan){.layer = i, .cache_from = RQ_MIN(i, 20), .ratio = 1};
    rq_network flash = {.layers = layers, .layer_count = 40, .architecture = RQ_ARCH_V41};
    assert_int_equal(rq_last_kv_source(&flash), 20);
    assert_int_equal(rq_reach(&flash), 2414);
    flash.draft = (rq_draft_network){.taps = {36, 37, 38}, .tap_count = 3};
    assert_int_equal(rq_reach(&flash), 2414);
    flash.draft.taps[2] = 39;
    assert_int_equal(rq_reach(&flash), 2414 + 127);
    flash.architecture = RQ_ARCH_V4;
    assert_int_equal(rq_reach(&flash), 0);
}

static void chunks_are_even_and_stop_at_the_reach(void **state)
{
    (void)state;
    for (uint64_t seed = 0; seed < 2000; seed++) {
        const uint64_t r = rq_mix64(seed);
        const rq_chunking chunking = {1 + (r & 0xFFF), 64 + (r >> 12 & 0x1FFF), 0};
        const int total = 1 + (r >> 32 & 0xFFFF);
        int smallest = total, largest = 0, skipped = 0, batches = 0;
        for (int left = total; left; batches++) {
            const rq_chunk chunk = rq_next_chunk(chunking, left);
            assert_in_range(chunk.rows, 1, RQ_MIN(left, chunking.max_rows));
            left -= chunk.rows;
            if (!chunk.skips)
                continue;
            skipped += chunk.rows;
            assert_int_equal(skipped, total - left);
            smallest = RQ_MIN(smallest, chunk.rows);
            largest = RQ_MAX(largest, chunk.rows);
        }
        assert_true(largest - smallest <= 1);
        assert_true(batches <= RQ_CEIL_DIV(total, chunking.max_rows) + 1);
        if (skipped)
            assert_int_equal(skipped, total - chunking.reach);
        else
            assert_true(total < chunking.reach + chunking.max_rows / 8 + 1);
    }
}

typedef struct {
    const char *device;
    bool exact;
} setting;

static uint8_t *read_part(const driver *d, rq_cache_part part, int index, size_t size)
{
    rq_error err;
    uint8_t *bytes = malloc(size);
    d->be->ops->cache_read(d->be, bytes, (rq_cache_range){part, index, 0, size});
    assert_ok(d->be->ops->finish(d->be, &err), err);
    return bytes;
}

static void assert_same_pages(const driver *d, size_t size)
{
    for (int page = 0; page < d->pages_each; page++) {
        uint8_t *whole = read_part(d, RQ_PAGES, d->pages[page], size);
        uint8_t *skipped = read_part(d, RQ_PAGES, d->pages[d->pages_each + page], size);
        assert_memory_equal(whole, skipped, size);
        free(whole);
        free(skipped);
    }
}

/* How many of the last positions before `end` have the same rows in all windows, the drafter's too.
 * All else in the two tails must be the same. */
static int compare_tails(const driver *d, const rq_layer_cache *layout, size_t size, int end)
{
    uint8_t *whole = read_part(d, RQ_TAILS, 0, size), *skipped = read_part(d, RQ_TAILS, 1, size);
    int same = RQ_WINDOW_SLOTS;
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++)
        for (int back = 0; back < RQ_WINDOW_SLOTS; back++) {
            const size_t at = layout[layer].window +
                              (size_t)(end - 1 - back) % RQ_WINDOW_SLOTS * RQ_FP8_ROW_BYTES;
            if (memcmp(whole + at, skipped + at, RQ_FP8_ROW_BYTES) != 0)
                same = RQ_MIN(same, back);
            memcpy(skipped + at, whole + at, RQ_FP8_ROW_BYTES);
        }
    assert_memory_equal(whole, skipped, size);
    free(whole);
    free(skipped);
    return same;
}

/* The cache starts full of NaN. The far tokens come in a batch of one row and in one that ends
 * within a pair. The last is left to a decode step, as the engine leaves it. */
static void the_state_and_logits_keep_their_bits(void **state)
{
    const setting *s = *state;
    const int reach = rq_reach(network), end = FAR + reach;
    driver d = driver_open(
        s->device, network,
        (rq_backend_options){
            .exact = s->exact, .threads = 1, .max_rows = CONTEXT, .context = CONTEXT, .tails = 2});
    static float logits[2][VOCAB];
    driver_step(&d, NULL, &(feed){0, text, 0, 1}, 1);
    driver_step(&d, NULL, &(feed){0, text, 1, FAR - 1}, 1);
    driver_skip(&d, &(feed){1, text, 0, 1}, 1);
    driver_skip(&d, &(feed){1, text, 1, FAR - 1}, 1);
    for (int sequence = 0; sequence < 2; sequence++) {
        driver_step(&d, NULL, &(feed){sequence, text, FAR, reach - 1}, 1);
        driver_step(&d, logits[sequence], &(feed){sequence, text, end - 1, 1}, 1);
    }
    assert_memory_equal(logits[0], logits[1], sizeof logits[0]);

    static rq_layer_cache layout[RQ_MAX_LAYERS + RQ_MAX_STAGES];
    const rq_cache_sizes sizes = rq_cache_layout(layout, network, s->exact);
    assert_same_pages(&d, sizes.page_bytes);
    const int same = compare_tails(&d, layout, sizes.tail_bytes, end);
    print_message("a reach of %d leaves the last %d window rows the same\n", reach, same);
    assert_true(same >= RQ_WINDOW);
    if (network->layer_count - rq_last_kv_source(network) == 2) /* deeper, the error rounds away */
        assert_int_equal(same, RQ_WINDOW);
    driver_close(&d);
}

static void score_skips_only_before_its_predictions(void **state)
{
    (void)state;
    enum { WINDOW = 330 };
    driver d = driver_open(
        "cpu", network,
        (rq_backend_options){
            .exact = true, .threads = 1, .max_rows = CONTEXT, .context = CONTEXT, .tails = 1});
    rq_scores scores[2];
    for (int i = 0; i < 2; i++) {
        rq_error err;
        const rq_score_job job = {.model = {d.be, network},
                                  .ids = text,
                                  .count = WINDOW,
                                  .chunk = 100,
                                  .window = i ? 0 : WINDOW};
        assert_ok(rq_score(&scores[i], &job, &err), err);
    }
    assert_true(rq_next_chunk((rq_chunking){rq_reach(network), 100, 0}, WINDOW / 2 + 1).skips);
    for (int i = WINDOW / 2; i < WINDOW - 1; i++)
        assert_true(fabsf(scores[0].next_logprob[i] - scores[1].next_logprob[i]) <= 1e-5);
    rq_scores_free(&scores[0]);
    rq_scores_free(&scores[1]);
    driver_close(&d);
}

int main(int argc, char **argv)
{
    rq_error err;
    if (rq_model_open(&model, argc > 1 ? argv[1] : DEMO_V41, &err) != RQ_OK ||
        rq_model_find_drafter(model, NULL, RQ_DRAFTER_DSPARK, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    network = rq_model_network(model);
    for (int i = 0; i < CONTEXT; i++)
        text[i] = (int32_t)(rq_mix64(i) % VOCAB);
    setting settings[] = {
        {"cpu", true}, {"cpu", false}, {tested_gpu(), true}, {tested_gpu(), false}};
    const struct CMUnitTest tests[] = {
        {"cpu_exact", the_state_and_logits_keep_their_bits, NULL, NULL, &settings[0]},
        {"cpu_usual", the_state_and_logits_keep_their_bits, NULL, NULL, &settings[1]},
        {"gpu_exact", the_state_and_logits_keep_their_bits, NULL, NULL, &settings[2]},
        {"gpu_usual", the_state_and_logits_keep_their_bits, NULL, NULL, &settings[3]},
        cmocka_unit_test(the_released_model_has_a_reach_of_2414),
        cmocka_unit_test(chunks_are_even_and_stop_at_the_reach),
        cmocka_unit_test(score_skips_only_before_its_predictions),
    };
    const size_t count = argc > 1 ? RQ_COUNT(settings) : RQ_COUNT(tests);
    const int failed = _cmocka_run_group_tests("skipping", tests, count, NULL, NULL);
    rq_model_close(model);
    return failed > 0;
}
