/* Real ranks on this machine.
 *
 *     test_ranks                     over Gloo
 *     test_ranks --slow              the same, held to the goldens and to one rank at full width
 *     test_ranks --cuda [PATTERN]    all that over NCCL, with every rank on the first GPU */
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/os.h"
#include "ranks/leader.h"
#include "ranks/planning.h"
#include "ranks/sums.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"
#include "synth/synthetic.h"

#define SEVEN_MORE "localhost,localhost,localhost,localhost,localhost,localhost,localhost"

static const rq_rank_options ALONE = {0};
static const rq_rank_options GROUPS[] = {{.hosts = "localhost", .split = "3,1"},
                                         {.hosts = "localhost,localhost", .split = "1,5,2"},
                                         {.hosts = SEVEN_MORE, .split = "2,1,3,1,1,4,1,2"}};
static const rq_rank_options TWO_CARDS = {.gpus = "0,0", .split = "3,1"},
                             FOUR_CARDS = {.gpus = "0,0,0,0", .split = "1,3,2,2"};
static rq_path program;
static const char *device = "cpu";

static bool on_gpu(void)
{
    return strcmp(device, "cuda") == 0;
}

static void require_gloo(void)
{
    const rq_carrier *carrier;
    rq_error err;
    if (!on_gpu() && rq_carrier_find(&carrier, program.text, &err) != RQ_OK) {
        print_message("skipped: %s\n", err.message);
        skip();
    }
}

/* Where the experts are that the device has no room for. */
typedef enum { ALL_FIT, IN_RAM, ON_DISK } tier;

/* Each rank leaves out another part of them. Those in RAM may cross the bus, and move. */
static void leave_experts_out(rq_plan *plan, const rq_network *network, tier where)
{
    for (int rank = 0; where != ALL_FIT && rank < plan->ranks.count; rank++) {
        rq_rank_share *share = &plan->ranks.of[rank].share;
        const int left = rq_all_experts(network) * (rank + 1) / plan->ranks.count;
        share->on_host = on_gpu() ? left : 0;
        share->on_disk = where == ON_DISK;
        share->copied = share->on_disk ? left / 2 : left;
    }
}

static driver open_ranks(const rq_model *model, rq_rank_options ranks, rq_plan_request request,
                         tier where)
{
    rq_error err;
    rq_plan plan;
    driver d = {.network = rq_model_network(model)};
    require_gloo();
    request.device = device;
    request.threads = on_gpu() ? 4 : 1;
    request.placement = where == ON_DISK ? "fixed" : NULL;
    request.ranks = ranks;
    request.ranks.program = program.text;
    assert_ok(rq_ranks_plan(&plan, model, d.network, &request, &err), err);
    leave_experts_out(&plan, d.network, where);
    assert_ok(rq_ranks_open(&d.be, d.network, &plan, &err), err);
    d.pages_each = plan.options.pages / plan.sequences;
    d.pages = calloc(plan.options.pages, sizeof *d.pages);
    for (int i = 0; i < plan.options.pages; i++)
        d.pages[i] = plan.options.pages - 1 - i;
    return d;
}

/* ---- The goldens ---- */

enum { MOST_PROMPTS = 9, MOST_POSITIONS = 2758, DECODED = 2 };
/* A GPU sums the longest prompt in several chunks. */
enum { CPU_BATCH = 512, GPU_BATCH = 1280 };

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
    const int batch = on_gpu() ? GPU_BATCH : CPU_BATCH;
    const rq_plan_request request = {
        .exact = exact, .context = GOLDEN_LONGEST, .batch_rows = batch};
    driver d = open_ranks(model, ranks, request, ALL_FIT);
    const int vocab = d.network->shape.vocab;
    for (const golden *g = prompts; g < prompts + subject->prompts; g++)
        for (int at = 0, rows; at < g->length; at += rows) {
            rows = RQ_MAX(RQ_MIN(g->length - DECODED - at, batch), 1);
            driver_step(&d, logits + (size_t)(g->first + at) * vocab, &(feed){0, g->ids, at, rows},
                        1);
        }
    driver_close(&d);
    assert_predictions_among(vocab, logits, prompts, subject->prompts,
                             exact ? golden_limits_for(true) : subject->usual);
}

/* For one group of ranks, or if that is NULL for each of GROUPS. */
static void hold_demo(const demo *subject, const rq_rank_options *only)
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
    for (size_t i = 0; i < (only ? 1 : RQ_COUNT(GROUPS)); i++)
        for (int exact = 0; exact <= 1; exact++)
            hold_to_goldens(model, subject, prompts, only ? *only : GROUPS[i], exact);
    rq_model_close(model);
}

static void test_v4_meets_its_goldens(void **state)
{
    hold_demo(&(demo){DEMO_MODEL,
                      "prompt",
                      GOLDEN_PROMPTS,
                      {1, 3, 5, 127, 129, 260, 700, 1500},
                      golden_limits_for(false)},
              *state);
}

static void test_v41_meets_its_goldens(void **state)
{
    hold_demo(&(demo){DEMO_V41,
                      "v41/prompt",
                      MOST_PROMPTS,
                      {1, 2, 3, 6, 127, 129, 290, 700, 1500},
                      {0.05, 0.075, 1.5e-3, 0.975, 1.0}},
              *state);
}

/* ---- Full width ---- */

enum { WIDE_VOCAB = 512, FEW_TOKENS = 12, MANY_TOKENS = 1200, WIDE_DECODED = 2 };

typedef struct {
    const char *name;
    int layers;
    const rq_rank_options *ranks;
    tier tier;
    bool rounds; /* in the default mode, and with a prompt of several chunks */
} wide_case;

static int length_of(wide_case c)
{
    return c.rounds ? MANY_TOKENS : FEW_TOKENS;
}

static void run_wide(float *logits, const rq_model *model, wide_case c, rq_rank_options ranks)
{
    static int32_t tokens[MANY_TOKENS];
    const int length = length_of(c);
    for (int i = 0; i < length; i++)
        tokens[i] = rq_mix64(i) % WIDE_VOCAB;
    driver d =
        open_ranks(model, ranks, (rq_plan_request){.exact = !c.rounds, .context = length}, c.tier);
    for (int at = 0, rows = length - WIDE_DECODED; at < length; at += rows, rows = 1)
        driver_step(&d, logits + at * WIDE_VOCAB, &(feed){0, tokens, at, rows}, 1);
    driver_close(&d);
}

static void assert_close(const float *got, const float *wanted, int rows, wide_case c)
{
    double error = 0, size = 0;
    for (int i = 0; i < rows * WIDE_VOCAB; i++) {
        error += fabsf(got[i] - wanted[i]) / (rows * WIDE_VOCAB);
        size += fabsf(wanted[i]) / (rows * WIDE_VOCAB);
    }
    print_message("%s, %d rows: a mean error of %.2g in logits of %.2g\n", c.name, rows, error,
                  size);
    assert_true(error <= golden_limits_for(!c.rounds).mean_error && size > 0.1);
}

/* Only the order and the rounding of sums differ, so the limit is the mode's against the goldens.
 */
static void hold_to_one_rank(wide_case c)
{
    static float alone[MANY_TOKENS * WIDE_VOCAB], shared[RQ_COUNT(alone)];
    const rq_synthetic_spec spec = {c.name,
                                    c.layers,
                                    .experts = 8,
                                    .vocab = WIDE_VOCAB,
                                    .engram_bytes = strstr(c.name, "v41") ? 8 << 20 : 0,
                                    .overlap_experts = true};
    rq_model *model;
    rq_error err;
    require_gloo();
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    run_wide(alone, model, c, ALONE);
    run_wide(shared, model, c, *c.ranks);
    rq_model_close(model);
    const int prompt = length_of(c) - WIDE_DECODED;
    assert_close(shared, alone, prompt, c);
    assert_close(shared + prompt * WIDE_VOCAB, alone + prompt * WIDE_VOCAB, WIDE_DECODED, c);
}

static void test_full_width_agrees_with_one_rank(void **state)
{
    (void)state;
    hold_to_one_rank((wide_case){"flash:official", 3, .ranks = &GROUPS[0]});
    hold_to_one_rank((wide_case){"v41:official", 5, &GROUPS[1], .tier = ON_DISK});
    hold_to_one_rank((wide_case){"flash:q2", 3, .ranks = &GROUPS[2]});
}

static void test_one_case_at_full_width(void **state)
{
    hold_to_one_rank(*(const wide_case *)*state);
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
    driver d = open_ranks(model, on_gpu() ? FOUR_CARDS : GROUPS[1],
                          (rq_plan_request){.context = 8, .sequences = SEQUENCES}, ALL_FIT);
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

/* ---- On a GPU ---- */

static int run_on_gpu(const char *pattern)
{
    static const wide_case WIDE[] = {
        {"flash:official", 3, .ranks = &TWO_CARDS},  {"v41:official", 5, .ranks = &FOUR_CARDS},
        {"pro:q2", 3, &FOUR_CARDS, .tier = IN_RAM},  {"flash:q2", 3, &FOUR_CARDS, IN_RAM, true},
        {"v41:mixed", 5, &TWO_CARDS, ON_DISK, true},
    };
#define CASE(title, test, state)                                                                   \
    {                                                                                              \
        title, test, .initial_state = (void *)(state)                                              \
    }
    const struct CMUnitTest tests[] = {
        CASE("two_v4_goldens", test_v4_meets_its_goldens, &TWO_CARDS),
        CASE("two_v41_goldens", test_v41_meets_its_goldens, &TWO_CARDS),
        CASE("two_flash_exact", test_one_case_at_full_width, &WIDE[0]),
        CASE("two_v41_on_disk", test_one_case_at_full_width, &WIDE[4]),
        CASE("four_rows_alone", test_a_row_has_the_bits_that_it_would_alone, NULL),
        CASE("four_flash_on_host", test_one_case_at_full_width, &WIDE[3]),
        CASE("four_pro_exact_on_host", test_one_case_at_full_width, &WIDE[2]),
        CASE("four_v41_exact", test_one_case_at_full_width, &WIDE[1]),
        CASE("four_v4_goldens", test_v4_meets_its_goldens, &FOUR_CARDS),
        CASE("four_v41_goldens", test_v41_meets_its_goldens, &FOUR_CARDS),
    };
    device = "cuda";
    cmocka_set_test_filter(pattern);
    return cmocka_run_group_tests(tests, NULL, NULL);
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
    if (argc > 1 && strcmp(argv[1], "--cuda") == 0)
        return run_on_gpu(argc > 2 ? argv[2] : "*");
    if (argc > 1 && strcmp(argv[1], "--slow") == 0)
        return cmocka_run_group_tests(slow, NULL, NULL);
    return cmocka_run_group_tests(quick, NULL, NULL);
}
