/* The forward pass of DeepSeek-V4.1 against tests/golden/v41.
 *
 * usage: test_v41_goldens [DEEP_V41 [FILTER]]
 * By default, or with "", it tests the demo model. tests/e2e/test_v41.py writes deep-v41, and names
 * its folder.
 */
#include <math.h>
#include <string.h>

#include "model/drafter/guess.h"
#include "model/model.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"

enum { VOCAB = 768, MOST_PROMPTS = 9, MOST_POSITIONS = 2758, ROW_BYTES = VOCAB * sizeof(float) };

typedef struct {
    const char *stem;
    int prompts, lengths[MOST_PROMPTS];
    golden_limits usual, exact;
    int singly; /* tokens that go one by one, at most; candidates prune from 288 on */
} subject;

static const subject TINY = {"v41/prompt",
                             9,
                             {1, 2, 3, 6, 127, 129, 290, 700, 1500},
                             {0.05, 0.075, 1.5e-3, 0.975, 1.0},
                             {1e-3, 2e-3, 1e-5, 0.998, 0.3},
                             GOLDEN_LONGEST};
static const subject DEEP = {"v41/deep",
                             2,
                             {67, 701},
                             {0.012, 0.012, 1.2e-4, 0.985, 0.1},
                             {6e-5, 1.5e-4, 1.5e-7, 0.997, 0.03},
                             352};

/* The sizes of a prompt's batches, in turn and over again. A zero ends the list. */
static const int WHOLE[] = {GOLDEN_LONGEST, 0};
static const int ODD[] = {3, 61, 1, 7, 131, 2, 65, 259, 9, 0};
static const int SINGLE[] = {1, 0};

static const subject *tested;
static rq_model *model;
static golden prompts[MOST_PROMPTS];
static float logits[MOST_POSITIONS][VOCAB];

/* A test's state points to one. */
typedef struct {
    const char *device;
    bool exact;
    int on_host; /* experts */
} setting;

static driver open_for(void **state, const rq_network *network, int sequences)
{
    const setting *s = *state;
    return driver_open(
        s->device, network,
        (rq_backend_options){.exact = s->exact,
                             .experts = {s->on_host, .copied = s->on_host / 2, .fixed = true},
                             .threads = 1,
                             .max_rows = GOLDEN_LONGEST,
                             .context = GOLDEN_LONGEST + GOLDEN_GREEDY,
                             .tails = sequences});
}

static golden_limits limits_for(void **state)
{
    return ((const setting *)*state)->exact ? tested->exact : tested->usual;
}

/* Feeds the golden continuations of all prompts together. */
static void assert_greedy(const driver *d, golden_limits limits)
{
    for (int step = 0; step < GOLDEN_GREEDY; step++) {
        feed feeds[MOST_PROMPTS];
        for (int i = 0; i < tested->prompts; i++)
            feeds[i] = (feed){i, prompts[i].ids, prompts[i].length + step - 1, 1};
        driver_step(d, logits[0], feeds, tested->prompts);
        for (int i = 0; i < tested->prompts; i++)
            if (likeliest(logits[i], VOCAB) != prompts[i].ids[prompts[i].length + step])
                assert_true(prompts[i].greedy_margin[step] < limits.greedy_margin);
    }
}

/* Each batch has a span from every prompt that is not finished, unless they go `alone`. */
static void check_goldens(void **state, const int *sizes, bool alone)
{
    static float rows[GOLDEN_LONGEST][VOCAB];
    driver d = open_for(state, rq_model_network_alone(model), tested->prompts);
    int done[MOST_PROMPTS] = {0};
    for (int turn = 0, count = 1; count; turn = sizes[turn + 1] ? turn + 1 : 0) {
        feed feeds[MOST_PROMPTS];
        count = 0;
        for (int i = 0; i < tested->prompts && !(alone && count); i++) {
            const int most = sizes == SINGLE && done[i] >= tested->singly ? WHOLE[0] : sizes[turn];
            const int size = RQ_MIN(most, prompts[i].length - done[i]);
            if (size > 0)
                feeds[count++] = (feed){i, prompts[i].ids, done[i], size};
            done[i] += size;
        }
        if (count)
            driver_step(&d, rows[0], feeds, count);
        for (int i = 0, row = 0; i < count; row += feeds[i++].rows)
            memcpy(logits[prompts[feeds[i].sequence].first + feeds[i].position], rows[row],
                   (size_t)feeds[i].rows * ROW_BYTES);
    }
    assert_predictions_among(VOCAB, logits[0], prompts, tested->prompts, limits_for(state));
    if (alone)
        assert_greedy(&d, limits_for(state));
    driver_close(&d);
}

static void one_prefill(void **state)
{
    check_goldens(state, WHOLE, true);
}

static void odd_chunks(void **state)
{
    check_goldens(state, ODD, false);
}

static void token_by_token(void **state)
{
    check_goldens(state, SINGLE, false);
}

/* What a driver in software has time for: the prompts through the first whose candidates prune. */
static void short_prompts(void **state)
{
    enum { SHORT = 290 };
    driver d = open_for(state, rq_model_network_alone(model), 1);
    int count = 0;
    for (const golden *g = prompts; count < tested->prompts && g->length <= SHORT; g++, count++)
        driver_step(&d, logits[g->first], &(feed){0, g->ids, 0, g->length}, 1);
    assert_predictions_among(VOCAB, logits[0], prompts, count, limits_for(state));
    driver_close(&d);
}

/* Before each true token, eight wrong ones are fed at its place and then forgotten. That reopens a
 * pair at every other step, and takes Engram's n-grams back. */
static void taking_tokens_back(void **state)
{
    enum { STEPS = 4 };
    const int32_t *text = prompts[tested->prompts - 1].ids;
    driver d = open_for(state, rq_model_network_alone(model), 2);
    for (int start = 0; start <= 66; start += 66) {
        for (int sequence = 0; start && sequence < 2; sequence++)
            driver_step(&d, NULL, &(feed){sequence, text, 0, start}, 1);
        driver_step(&d, logits[0], &(feed){0, text, start, STEPS}, 1);
        for (int step = 0; step < STEPS; step++) {
            driver_step(&d, NULL, &(feed){1, text + 500, start + step, RQ_SPARE_SLOTS}, 1);
            driver_step(&d, logits[STEPS], &(feed){1, text, start + step, 1}, 1);
            assert_memory_equal(logits[step], logits[STEPS], ROW_BYTES);
        }
    }
    driver_close(&d);
}

enum { BLOCK = GOLDEN_BLOCK };

/* At the anchors whose logits are kept. A slot counts while those before it are the golden ones. */
static void drafts(void **state)
{
    rq_error err;
    assert_ok(rq_model_find_drafter(model, NULL, RQ_DRAFTER_DSPARK, &err), err);
    const golden_drafts *dspark = golden_read_drafts("tests/golden/v41/deep-dspark.safetensors");
    driver d = open_for(state, rq_model_network(model), 1);
    double logit_error = 0, confidence_error = 0;
    int compared = 0;
    for (int kept = 0, done = 0; kept < dspark->in_full; done = dspark->positions[kept++] + 1) {
        const int t = dspark->positions[kept];
        rq_guess block[BLOCK];
        const rq_guess_request request = {
            .position = t + 1, .token = dspark->ids[t][0], .out = block};
        driver_step(&d, NULL, &(feed){0, dspark->text, done, t + 1 - done}, 1);
        assert_ok(rq_make_guesses(d.be, d.network, &request, 1, &err), err);
        assert_ok(d.be->ops->logits(d.be, logits[0], 0, BLOCK, &err), err);
        for (int i = 0; i < BLOCK; i++) {
            const float p = block[i].confidence;
            confidence_error += fabsf(logf(p / (1 - p)) - dspark->confidence[t][i]);
            for (int v = 0; v < VOCAB; v++)
                logit_error +=
                    fabsf(logits[i][v] - dspark->logits[(kept * BLOCK + i) * VOCAB + v]) / VOCAB;
            compared++;
            if (block[i].token != dspark->ids[t][1 + i]) {
                assert_true(dspark->margin[t][i] < 0.01);
                break;
            }
        }
    }
    driver_close(&d);
    print_message("%d drafts; mean error of logits %.2g, of confidence %.2g\n", compared,
                  logit_error / compared, confidence_error / compared);
    assert_true(logit_error / compared <= 6e-4 && confidence_error / compared <= 6e-4);
}

static const struct CMUnitTest CASES[] = {
    cmocka_unit_test(short_prompts),      cmocka_unit_test(one_prefill),
    cmocka_unit_test(odd_chunks),         cmocka_unit_test(token_by_token),
    cmocka_unit_test(taking_tokens_back), cmocka_unit_test(drafts)};

/* The first case is the demo model's. The last needs a drafter, and its limits are those of exact
 * mode. */
static int run_cases(setting *s)
{
    const size_t count = RQ_COUNT(CASES) - (tested == &TINY || !s->exact);
    const size_t first = tested == &DEEP;
    return run_cases_in(s->on_host ? "host" : s->device, s->exact, s, CASES + first, count - first);
}

int main(int argc, char **argv)
{
    rq_error err;
    tested = argc > 1 && argv[1][0] ? &DEEP : &TINY;
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    if (rq_model_open(&model, tested == &DEEP ? argv[1] : DEMO_V41, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    for (int i = 0, first = 0; i < tested->prompts; first += tested->lengths[i++]) {
        prompts[i].length = tested->lengths[i];
        prompts[i].first = first;
        golden_read(&prompts[i], tested->stem);
    }
    setting settings[] = {
        {"cpu", true, 0},         {"cpu", false, 0}, {tested_gpu(), true, 0},
        {tested_gpu(), false, 0}, {"cuda", true, 7}, {"cuda", false, 7},
    };
    int failed = 0;
    for (size_t i = 0; i < RQ_COUNT(settings); i++)
        failed += run_cases(&settings[i]);
    rq_model_close(model);
    return failed > 0;
}
