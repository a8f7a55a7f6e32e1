/* The goldens that an emulator can run in a minute or two, for `make test-arm64` and `make
 * test-vulkan`: the prompts through 260 tokens, which pass the window and the indexer's top-k.
 * model/test_goldens.c has them all.
 *
 * usage: test_short_goldens [DEVICE] */
#include "model/model.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"

enum { PROMPTS = GOLDEN_PROSE + 1, LONGEST = 260, DECODED = 3 };

static const char *device = "cpu";

/* Each prompt is prefilled, but for its last tokens, which are decoded. */
static void check_prompts(bool exact_mode)
{
    static float logits[GOLDEN_POSITIONS][GOLDEN_VOCAB];
    rq_error err;
    rq_model *model = NULL;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    const rq_backend_options options = {
        .exact = exact_mode, .threads = 1, .max_rows = LONGEST, .context = LONGEST, .tails = 1};
    driver d = driver_open(device, rq_model_network(model), options);
    for (const golden *g = golden_prompts(); g < golden_prompts() + PROMPTS; g++) {
        for (int done = 0, rows; done < g->length; done += rows) {
            rows = RQ_MAX(g->length - DECODED - done, 1);
            driver_step(&d, logits[g->first + done], &(feed){0, g->ids, done, rows}, 1);
        }
    }
    driver_close(&d);
    rq_model_close(model);
    assert_golden(logits[0], PROMPTS, golden_limits_for(exact_mode));
}

static void exact(void **state)
{
    (void)state;
    check_prompts(true);
}

static void rounded(void **state)
{
    (void)state;
    check_prompts(false);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        device = argv[1];
    const struct CMUnitTest tests[] = {cmocka_unit_test(exact), cmocka_unit_test(rounded)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
