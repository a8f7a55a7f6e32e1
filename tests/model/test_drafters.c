/* The demo model's MTP block and DSpark stages against tests/golden, on every usable device.
 * Tests are named as in test_goldens.c, and the first argument is a filter. */
#include <math.h>
#include <string.h>

#include "model/drafter/guess.h"
#include "model/model.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"

enum { VOCAB = GOLDEN_VOCAB, ANCHORS = 259, BLOCK = 5, CROWD = 14, MOST_KEPT = 64 };

typedef struct {
    const char *device;
    bool exact;
    bool on_host; /* half of the experts */
} setting;

static const rq_network *with_mtp, *with_dspark, *alone;
static const int32_t *prose;

static driver open_for(const setting *s, const rq_network *network, int sequences)
{
    const rq_backend_options options = {
        .exact = s->exact,
        .threads = 1,
        .max_rows = ANCHORS + 1,
        .context = 2 * RQ_PAGE_TOKENS,
        .tails = sequences,
        .experts = {.on_host =
                        s->on_host * rq_layers_and_stages(network) * network->shape.experts / 2,
                    .copied = rq_layers_and_stages(network) * network->shape.experts,
                    .fixed = true}};
    return driver_open(s->device, network, options);
}

/* One greedy pass, after the model has computed all before `position`. */
static void guess(rq_guess *out, float *logits, const driver *d, int position, int32_t token)
{
    const rq_guess_request request = {.position = position, .token = token, .out = out};
    rq_error err;
    assert_ok(rq_make_guesses(d->be, d->network, &request, 1, &err), err);
    if (logits)
        assert_ok(d->be->ops->logits(d->be, logits, 0, d->network->draft.block_size, &err), err);
}

/* Computes the token at `position` in a decode step, or all up to it in one prefill. */
static void advance(const driver *d, int position, bool afresh)
{
    const feed whole = {0, prose, 0, position + 1}, last = {0, prose, position, 1};
    driver_step(d, NULL, afresh ? &whole : &last, 1);
}

static bool starts_afresh(int position)
{
    return position == 70 || position == 200;
}

/* Drafts that were held to a golden one, and those that equal it. */
typedef struct {
    int compared, equal;
} agreement;

static void check_mtp(agreement *top1, const setting *s)
{
    golden_limits limits = golden_limits_for(s->exact);
    int32_t drafts[ANCHORS];
    static golden expected = {.length = ANCHORS};
    static float logits[ANCHORS][VOCAB], kept[MOST_KEPT][VOCAB], whole[MOST_KEPT][VOCAB];
    driver d = open_for(s, with_mtp, 1);
    for (int t = 0; t < ANCHORS; t++) {
        rq_guess next;
        advance(&d, t, starts_afresh(t));
        guess(&next, logits[t], &d, t + 1, prose[t + 1]);
        drafts[t] = next.token;
        float sum = 0;
        for (int i = 0; i < VOCAB; i++) {
            assert_true(logits[t][i] <= logits[t][next.token]);
            sum += expf(logits[t][i]);
        }
        assert_float_equal(next.confidence, expf(logits[t][next.token]) / sum, 1e-4);
    }
    driver_close(&d);

    rq_catalog file = golden_open("tests/golden/mtp.safetensors");
    int32_t positions[MOST_KEPT];
    golden_tensor(expected.top_ids, sizeof expected.top_ids, &file, "top_ids");
    golden_tensor(expected.top_logprobs, sizeof expected.top_logprobs, &file, "top_logprobs");
    golden_tensor(whole, sizeof whole, &file, "logits");
    const int count = golden_tensor(positions, sizeof positions, &file, "positions");
    rq_catalog_free(&file);
    for (int i = 0; i < count; i++)
        memcpy(kept[i], logits[positions[i]], sizeof kept[i]);
    for (int t = 0; t < ANCHORS; t++, top1->compared++) {
        const float margin = expected.top_logprobs[t][0] - expected.top_logprobs[t][1];
        top1->equal += drafts[t] == expected.top_ids[t][0];
        assert_true(drafts[t] == expected.top_ids[t][0] || margin < limits.greedy_margin);
    }
    limits.top1 = 0; /* the caller's to judge */
    assert_predictions(logits[0], &expected, 1, limits);
    assert_divergence(kept[0], whole[0], count, limits.mean_kl);
}

/* A slot can be compared for as long as the tokens before it are the golden ones. Row
 * t - 1 of the goldens is for the anchor t. */
static void check_dspark(agreement *top1, const setting *s)
{
    const golden_limits limits = golden_limits_for(s->exact);
    static float got[MOST_KEPT][VOCAB], wanted[MOST_KEPT][VOCAB], logits[BLOCK][VOCAB];
    int compared = 0, equal = 0, kept = 0;
    int listed = 0;
    double error = 0;
    const golden_drafts *dspark = golden_read_drafts("tests/golden/dspark.safetensors");
    driver d = open_for(s, with_dspark, 1);
    advance(&d, 0, false);
    for (int t = 1; t <= ANCHORS; t++) {
        const bool in_full = listed < dspark->in_full && dspark->positions[listed] == t;
        rq_guess block[BLOCK];
        advance(&d, t, starts_afresh(t));
        guess(block, logits[0], &d, t + 1, dspark->ids[t - 1][0]);
        for (int i = 0; i < BLOCK; i++, equal++) {
            const float p = block[i].confidence;
            error += fabsf(logf(p / (1 - p)) - dspark->confidence[t - 1][i]);
            compared++;
            if (in_full) {
                memcpy(got[kept], logits[i], sizeof got[0]);
                memcpy(wanted[kept++], dspark->logits + (listed * BLOCK + i) * VOCAB,
                       sizeof got[0]);
            }
            if (block[i].token == dspark->ids[t - 1][1 + i])
                continue;
            assert_true(dspark->margin[t - 1][i] < limits.greedy_margin);
            break;
        }
        listed += in_full;
    }
    driver_close(&d);
    print_message("%d of %d drafts equal; mean error of the confidence's logit %.2g\n", equal,
                  compared, error / compared);
    assert_int_equal(listed, dspark->in_full);
    top1->compared += compared;
    top1->equal += equal;
    assert_true(error / compared <= limits.mean_error);
    assert_divergence(got[0], wanted[0], kept, limits.mean_kl);
}

/* The limit on top-1 agreement is for thousands of positions, so both drafters' are pooled: of
 * MTP's 259, one near tie is 0.4%. */
static void goldens(void **state)
{
    const setting *s = *state;
    agreement top1 = {0};
    check_mtp(&top1, s);
    check_dspark(&top1, s);
    assert_true(top1.equal >= golden_limits_for(s->exact).top1 * top1.compared);
}

/* More sequences than one batch of DSpark holds, each at its own length and with its own seed. */
static void check_crowd(const setting *s, const rq_network *network)
{
    rq_guess together[CROWD][BLOCK] = {0}, apart[CROWD][BLOCK] = {0};
    rq_guess_request requests[CROWD];
    rq_error err;
    driver d = open_for(s, network, CROWD);
    for (int i = 0; i < CROWD; i++) {
        driver_step(&d, NULL, &(feed){i, prose + i, 0, 1 + i}, 1);
        const rq_draw draw = {.temperature = 1, .top_p = 1, .seed = i, .position = 2 + i};
        requests[i] = (rq_guess_request){i, 1 + i, prose[1 + 2 * i], draw, apart[i]};
        assert_ok(rq_make_guesses(d.be, network, &requests[i], 1, &err), err);
        requests[i].out = together[i];
    }
    assert_ok(rq_make_guesses(d.be, network, requests, CROWD, &err), err);
    assert_memory_equal(together, apart, sizeof apart);
    driver_close(&d);
}

static void same_bits_in_a_crowd(void **state)
{
    check_crowd(*state, with_mtp);
    check_crowd(*state, with_dspark);
}

/* After wrong tokens and the longest drafts have been taken back, at the window's edge. */
static void check_taking_back(const setting *s, const rq_network *network)
{
    enum { START = RQ_WINDOW + 4, STEPS = 2 * RQ_SPARE_SLOTS };
    static float logits[2][STEPS][BLOCK][VOCAB];
    memset(logits, 0, sizeof logits);
    for (int disturbed = 0; disturbed < 2; disturbed++) {
        driver d = open_for(s, network, 1);
        advance(&d, START - 1, true);
        for (int t = START; t < START + STEPS; t++) {
            rq_guess out[BLOCK];
            const int longest = rq_longest_guess(&network->draft);
            for (int i = 0; disturbed && i < longest; i += network->draft.block_size)
                guess(out, NULL, &d, t + i, prose[i]);
            if (disturbed)
                driver_step(&d, NULL, &(feed){0, prose + 1, t, RQ_SPARE_SLOTS}, 1);
            advance(&d, t, false);
            guess(out, logits[disturbed][t - START][0], &d, t + 1, prose[t + 1]);
        }
        driver_close(&d);
    }
    assert_memory_equal(logits[0], logits[1], sizeof logits[0]);
}

static void taking_tokens_back(void **state)
{
    check_taking_back(*state, with_mtp);
    check_taking_back(*state, with_dspark);
}

static void the_model_keeps_its_bits(void **state)
{
    enum { PROMPT = 80, ROWS = PROMPT + RQ_DECODE_SPAN };
    static float logits[3][ROWS][VOCAB];
    const rq_network *networks[] = {with_mtp, with_dspark, alone};
    for (size_t i = 0; i < RQ_COUNT(networks); i++) {
        driver d = open_for(*state, networks[i], 1);
        driver_step(&d, logits[i][0], &(feed){0, prose, 0, PROMPT}, 1);
        driver_step(&d, logits[i][PROMPT], &(feed){0, prose, PROMPT, RQ_DECODE_SPAN}, 1);
        driver_close(&d);
        assert_memory_equal(logits[i], logits[0], sizeof logits[0]);
    }
}

static int run_cases(setting s)
{
    static const struct CMUnitTest cases[] = {
        cmocka_unit_test(goldens),
        cmocka_unit_test(same_bits_in_a_crowd),
        cmocka_unit_test(taking_tokens_back),
        cmocka_unit_test(the_model_keeps_its_bits),
    };
    return run_cases_in(s.on_host ? "host" : s.device, s.exact, &s, cases, RQ_COUNT(cases));
}

static rq_status open_with_drafter(rq_model **out, const char *path, rq_error *err)
{
    RQ_TRY(rq_model_open(out, path, err));
    return rq_model_find_drafter(*out, NULL, RQ_DRAFTER_NONE, err);
}

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    rq_model *mtp = NULL, *stages = NULL;
    rq_error err;
    if (open_with_drafter(&mtp, DEMO_MODEL, &err) != RQ_OK ||
        open_with_drafter(&stages, DEMO_DSPARK, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return 1;
    }
    alone = rq_model_network_alone(mtp);
    with_mtp = rq_model_network(mtp);
    with_dspark = rq_model_network(stages);
    prose = golden_prompts()[GOLDEN_PROSE].ids;
    int failed = 0;
    for (int exact = 0; exact < 2; exact++)
        failed += run_cases((setting){"cpu", exact, false}) +
                  run_cases((setting){tested_gpu(), exact, false}) +
                  run_cases((setting){"cuda", exact, true});
    rq_model_close(stages);
    rq_model_close(mtp);
    return failed > 0;
}
