/* Real ranks on this machine, over Gloo. With --slow, as `make test-ranks` gives it, they are held
 * to the goldens and to one rank at full width. */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "ranks/leader.h"
#include "ranks/planning.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"
#include "synth/synthetic.h"

#define SEVEN_MORE "localhost,localhost,localhost,localhost,localhost,localhost,localhost"

static const rq_rank_options ALONE = {0};
static const rq_rank_options GROUPS[] = {{.hosts = "localhost", .split = "3,1"},
                                         {.hosts = "localhost,localhost", .split = "1,5,2"},
                                         {.hosts = SEVEN_MORE, .split = "2,1,3,1,1,4,1,2"}};
static rq_path program;

static void require_gloo(void)
{
    const rq_carrier *carrier;
    rq_error err;
    if (rq_carrier_find(&carrier, program.text, &err) != RQ_OK) {
        print_message("skipped: %s\n", err.message);
        skip();
    }
}

static driver open_ranks(const rq_model *model, rq_rank_options ranks, rq_plan_request request)
{
    rq_error err;
    rq_plan plan;
    driver d = {.network = rq_model_network(model)};
    require_gloo();
    request.device = "cpu";
    request.threads = 1;
    request.ranks = ranks;
    request.ranks.program = program.text;
    assert_ok(rq_plan_make(&plan, d.network, &request, &err), err);
    assert_ok(rq_ranks_plan(&plan, model, d.network, &request, &err), err);
    assert_ok(rq_ranks_open(&d.be, d.network, &plan, &err), err);
    d.pages_each = plan.options.pages / plan.sequences;
    d.pages = calloc(plan.options.pages, sizeof *d.pages);
    for (int i = 0; i < plan.options.pages; i++)
        d.pages[i] = plan.options.pages - 1 - i;
    return d;
}

/* ---- The goldens ---- */

enum { MOST_PROMPTS = 9, MOST_POSITIONS = 2758, BATCH = 512, DECODED = 2 };

typedef struct {
    const char *path, *stem;
    int prompts, lengths[MOST_PROMPTS];
    golden_limits usual;
} demo;

/* The last tokens of each prompt take the decode path. */
static void hold_to_goldens(const rq_model *model, const demo *subject, const golden *prompts,
                            rq_rank_options ranks, bool exact)
{
    static float logits[MOST_POSITIONS * GOLDEN_VOCAB];
    const rq_plan_request request = {
        .exact = exact, .context = GOLDEN_LONGEST, .batch_rows = BATCH};
    driver d = open_ranks(model, ranks, request);
    const int vocab = d.network->shape.vocab;
    for (const golden *g = prompts; g < prompts + subject->prompts; g++)
        for (int at = 0, rows; at < g->length; at += rows) {
            rows = RQ_MAX(RQ_MIN(g->length - DECODED - at, BATCH), 1);
            driver_step(&d, logits + (size_t)(g->first + at) * vocab, &(feed){0, g->ids, at, rows},
                        1);
        }
    driver_close(&d);
    assert_predictions_among(vocab, logits, prompts, subject->prompts,
                             exact ? golden_limits_for(true) : subject->usual);
}

static void hold_demo(const demo *subject)
{
    static golden prompts[MOST_PROMPTS];
    rq_model *model;
    rq_error err;
    require_gloo();
    assert_ok(rq_model_open(&model, subject->path, &err), err);
    for (int i = 0, first = 0; i < subject->prompts; first += subject->lengths[i++]) {
        prompts[i].length = subject->lengths[i];
        prompts[i].first = first;
        golden_read(&prompts[i], subject->stem);
    }
    for (size_t i = 0; i < RQ_COUNT(GROUPS); i++)
        for (int exact = 0; exact <= 1; exact++)
            hold_to_goldens(model, subject, prompts, GROUPS[i], exact);
    rq_model_close(model);
}

static void test_v4_meets_its_goldens(void **state)
{
    (void)state;
    hold_demo(&(demo){DEMO_MODEL,
                      "prompt",
                      GOLDEN_PROMPTS,
                      {1, 3, 5, 127, 129, 260, 700, 1500},
                      golden_limits_for(false)});
}

static void test_v41_meets_its_goldens(void **state)
{
    (void)state;
    hold_demo(&(demo){DEMO_V41,
                      "v41/prompt",
                      MOST_PROMPTS,
                      {1, 2, 3, 6, 127, 129, 290, 700, 1500},
                      {0.05, 0.075, 1.5e-3, 0.975, 1.0}});
}

/* ---- Full width ---- */

enum { WIDE_VOCAB = 512, WIDE_TOKENS = 12 };

static void run_wide(float *logits, const rq_model *model, rq_rank_options ranks)
{
    int32_t tokens[WIDE_TOKENS];
    for (int i = 0; i < WIDE_TOKENS; i++)
        tokens[i] = rq_mix64(i) % WIDE_VOCAB;
    driver d = open_ranks(model, ranks, (rq_plan_request){.exact = true, .context = WIDE_TOKENS});
    driver_step(&d, logits, &(feed){0, tokens, 0, WIDE_TOKENS - 1}, 1);
    driver_step(&d, logits + (WIDE_TOKENS - 1) * WIDE_VOCAB, &(feed){0, tokens, WIDE_TOKENS - 1, 1},
                1);
    driver_close(&d);
}

/* Only the order of sums differs, so the limit is that of exact mode against the goldens. */
static void hold_to_one_rank(const char *name, int layers, rq_rank_options ranks)
{
    static float alone[WIDE_TOKENS * WIDE_VOCAB], shared[RQ_COUNT(alone)];
    const rq_synthetic_spec spec = {name,
                                    layers,
                                    .experts = 8,
                                    .vocab = WIDE_VOCAB,
                                    .engram_bytes = strstr(name, "v41") ? 8 << 20 : 0,
                                    .overlap_experts = true};
    rq_model *model;
    rq_error err;
    require_gloo();
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    run_wide(alone, model, ALONE);
    run_wide(shared, model, ranks);
    rq_model_close(model);
    double error = 0, size = 0;
    for (size_t i = 0; i < RQ_COUNT(alone); i++) {
        error += fabsf(shared[i] - alone[i]) / (WIDE_TOKENS * WIDE_VOCAB);
        size += fabsf(alone[i]) / (WIDE_TOKENS * WIDE_VOCAB);
    }
    print_message("%s: a mean error of %.2g in logits of %.2g\n", name, error, size);
    assert_true(error <= golden_limits_for(true).mean_error && size > 0.1);
}

static void test_full_width_agrees_with_one_rank(void **state)
{
    (void)state;
    hold_to_one_rank("flash:official", 3, GROUPS[0]);
    hold_to_one_rank("v41:official", 5, GROUPS[1]);
    hold_to_one_rank("flash:q2", 3, GROUPS[2]);
}

/* ---- Decode steps ---- */

enum { SEQUENCES = 5, SPAN = 3 };

/* The crowd's rows are summed in two exchanges, and the others in one. */
static void test_a_row_has_the_bits_that_it_would_alone(void **state)
{
    (void)state;
    static float crowd[SEQUENCES * SPAN][GOLDEN_VOCAB], alone[GOLDEN_VOCAB];
    const int32_t *text = golden_prompts()[GOLDEN_PROSE].ids;
    rq_model *model;
    rq_error err;
    require_gloo();
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    driver d =
        open_ranks(model, GROUPS[1], (rq_plan_request){.context = 8, .sequences = SEQUENCES});
    feed feeds[SEQUENCES];
    for (int i = 0; i < SEQUENCES; i++)
        feeds[i] = (feed){i, text + i, 0, SPAN};
    driver_step(&d, crowd[0], feeds, SEQUENCES);
    const rq_sum_counts counts = rq_ranks_counts(d.be, false);
    assert_int_equal(counts.exchanges, 2 * 2 * d.network->layer_count);
    for (int at = 0; at < SPAN; at++) {
        driver_step(&d, alone, &(feed){0, text + 2, at, 1}, 1);
        assert_memory_equal(alone, crowd[2 * SPAN + at], sizeof alone);
    }
    driver_close(&d);
    rq_model_close(model);
}

/* ---- The library ---- */

static bool keep_text(void *user, const char *text, size_t size)
{
    rq_buffer_append(user, text, size);
    return true;
}

static void test_the_library_finds_its_workers_on_the_path(void **state)
{
    (void)state;
    rq_engine_options opening = RQ_ENGINE_OPTIONS_INIT;
    rq_generate_options options = RQ_GENERATE_OPTIONS_INIT;
    rq_buffer answer = {0};
    rq_engine *engine;
    rq_error err;
    require_gloo();
    opening.device = "cpu";
    opening.context = 100;
    opening.hosts = "localhost";
    setenv("PATH", "/nowhere", true);
    assert_int_equal(rq_engine_open(&engine, DEMO_MODEL, &opening, &err), RQ_ERR_IO);
    assert_non_null(strstr(err.message, "need the program rorqual"));

    setenv("PATH", rq_path_format("/nowhere:%s", rq_path_parent(program.text).text).text, true);
    assert_ok(rq_engine_open(&engine, DEMO_MODEL, &opening, &err), err);
    options.temperature = 0;
    options.on_answer = keep_text;
    options.user = &answer;
    const rq_turn question = {"user", "What is 47 + 38?"};
    assert_ok(rq_generate_chat(NULL, engine, &question, 1, &options, &err), err);
    rq_engine_close(engine);
    assert_string_equal(answer.data, "47 + 38 = 85.");
    rq_buffer_free(&answer);
}

int main(int argc, char **argv)
{
    char own[PATH_MAX];
    if (!rq_program_path(own))
        return 1;
    program = rq_path_format("%s/../rorqual", rq_path_parent(own).text);
    const struct CMUnitTest quick[] = {
        cmocka_unit_test(test_a_row_has_the_bits_that_it_would_alone),
        cmocka_unit_test(test_the_library_finds_its_workers_on_the_path),
    };
    const struct CMUnitTest slow[] = {
        cmocka_unit_test(test_v4_meets_its_goldens),
        cmocka_unit_test(test_v41_meets_its_goldens),
        cmocka_unit_test(test_full_width_agrees_with_one_rank),
    };
    if (argc > 1 && strcmp(argv[1], "--slow") == 0)
        return cmocka_run_group_tests(slow, NULL, NULL);
    return cmocka_run_group_tests(quick, NULL, NULL);
}
