#include "support/golden.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "format/safetensors.h"
#include "support/testing.h"

static void read_ids(int32_t *out, const json_object *list, size_t count)
{
    assert_int_equal(rq_json_length(list), count);
    for (size_t i = 0; i < count; i++)
        out[i] = json_object_get_int(json_object_array_get_idx(list, i));
}

static void read_floats(float *out, const json_object *list, size_t count)
{
    assert_int_equal(rq_json_length(list), count);
    for (size_t i = 0; i < count; i++)
        out[i] = (float)json_object_get_double(json_object_array_get_idx(list, i));
}

void golden_read(golden *g, const char *stem)
{
    json_object *file = NULL;
    rq_error err;
    const rq_path path = rq_path_format("tests/golden/%s-%04d.json", stem, g->length);
    assert_ok(rq_json_read(&file, path.text, &err), err);
    read_ids(g->ids, rq_json_get(file, "ids"), g->length);
    read_ids(g->ids + g->length, rq_json_get(file, "greedy"), GOLDEN_GREEDY);
    read_floats(g->greedy_margin, rq_json_get(file, "greedy_margin"), GOLDEN_GREEDY);
    const json_object *ids = rq_json_get(file, "top_ids");
    const json_object *logprobs = rq_json_get(file, "top_logprobs");
    for (int t = 0; t < g->length; t++) {
        read_ids(g->top_ids[t], json_object_array_get_idx(ids, t), GOLDEN_TOP);
        read_floats(g->top_logprobs[t], json_object_array_get_idx(logprobs, t), GOLDEN_TOP);
    }
    json_object_put(file);
}

rq_catalog golden_open(const char *path)
{
    rq_catalog catalog = {0};
    rq_mapping file;
    rq_error err;
    assert_ok(rq_catalog_map(&file, &catalog, path, &err), err);
    assert_ok(rq_safetensors_parse(&catalog, file, path, NULL, NULL, &err), err);
    assert_ok(rq_catalog_finish(&catalog, NULL, 0, path, &err), err);
    return catalog;
}

int golden_tensor(void *out, size_t capacity, const rq_catalog *catalog, const char *name)
{
    const rq_record *record = rq_catalog_find(catalog, "%s", name);
    assert_non_null(record);
    assert_true(record->type == RQ_F32 || record->type == RQ_I32);
    const size_t count = record->dims[0] * record->dims[1] * record->dims[2];
    assert_true(count * sizeof(float) <= capacity);
    memcpy(out, record->data, count * sizeof(float));
    return (int)count;
}

const golden_drafts *golden_read_drafts(const char *path)
{
    static golden_drafts drafts;
    rq_catalog file = golden_open(path);
    golden_tensor(drafts.text, sizeof drafts.text, &file, "ids");
    golden_tensor(drafts.ids, sizeof drafts.ids, &file, "draft_ids");
    golden_tensor(drafts.confidence, sizeof drafts.confidence, &file, "confidence");
    golden_tensor(drafts.margin, sizeof drafts.margin, &file, "margin");
    golden_tensor(drafts.logits, sizeof drafts.logits, &file, "logits");
    drafts.in_full = golden_tensor(drafts.positions, sizeof drafts.positions, &file, "positions");
    rq_catalog_free(&file);
    return &drafts;
}

const golden *golden_prompts(void)
{
    static const int lengths[GOLDEN_PROMPTS] = {1, 3, 5, 127, 129, 260, 700, GOLDEN_LONGEST};
    static golden prompts[GOLDEN_PROMPTS];
    for (int i = 0, first = 0; i < GOLDEN_PROMPTS; first += lengths[i++]) {
        if (prompts[i].length)
            continue;
        prompts[i].length = lengths[i];
        prompts[i].first = first;
        golden_read(&prompts[i], "prompt");
    }
    return prompts;
}

golden_limits golden_limits_for(bool exact)
{
    return exact ? (golden_limits){1e-3, 2e-3, 1e-5, 0.998, 0.2}
                 : (golden_limits){0.04, 0.06, 1.2e-3, 0.98, 1.0};
}

int likeliest(const float *logits, int vocab)
{
    int best = 0;
    for (int t = 1; t < vocab; t++)
        best = logits[t] > logits[best] ? t : best;
    return best;
}

static double log_sum_exp(const float *logits, int vocab)
{
    const float largest = logits[likeliest(logits, vocab)];
    double sum = 0;
    for (int t = 0; t < vocab; t++)
        sum += expf(logits[t] - largest);
    return largest + log(sum);
}

/* One token's part of KL(p || q), in a form that is never negative and has the same sum. */
static double divergence(double log_p, double log_q)
{
    return expf((float)log_p) * (expm1f((float)(log_q - log_p)) - (log_q - log_p));
}

static int by_value(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Each comparison is phrased so that a NaN fails. */
void assert_predictions_among(int vocab, const float *logits, const golden *g, int prompts,
                              golden_limits limits)
{
    double errors[2 * GOLDEN_LONGEST] = {0};
    double error = 0;
    double kl = 0;
    double agreeing = 0;
    int rows = 0;
    for (; prompts-- > 0; g++) {
        for (int t = 0; t < g->length; t++, rows++, logits += vocab) {
            assert_true(rows < (int)RQ_COUNT(errors));
            const double total = log_sum_exp(logits, vocab);
            for (int i = 0; i < GOLDEN_TOP; i++) {
                const double logprob = logits[g->top_ids[t][i]] - total;
                errors[rows] += fabs(logprob - g->top_logprobs[t][i]) / GOLDEN_TOP;
                kl += divergence(g->top_logprobs[t][i], logprob);
            }
            error += errors[rows];
            agreeing += likeliest(logits, vocab) == g->top_ids[t][0];
        }
    }
    qsort(errors, rows, sizeof *errors, by_value);
    print_message("median e %.2g, mean e %.2g, mean KL over the top 16 %.2g, top-1 %.2f%%\n",
                  errors[rows / 2], error / rows, kl / rows, 100 * agreeing / rows);
    assert_true(error / rows <= limits.mean_error);
    assert_true(errors[rows / 2] <= limits.median_error);
    assert_true(kl / rows <= limits.mean_kl);
    assert_true(agreeing / rows >= limits.top1);
}

void assert_predictions(const float *logits, const golden *g, int prompts, golden_limits limits)
{
    assert_predictions_among(GOLDEN_VOCAB, logits, g, prompts, limits);
}

void assert_golden(const float *logits, int prompts, golden_limits limits)
{
    assert_predictions(logits, golden_prompts(), prompts, limits);
}

void assert_divergence(const float *logits, const float *reference, int rows, double limit)
{
    double kl = 0;
    for (int row = 0; row < rows; row++, logits += GOLDEN_VOCAB, reference += GOLDEN_VOCAB) {
        const double total = log_sum_exp(logits, GOLDEN_VOCAB);
        const double reference_total = log_sum_exp(reference, GOLDEN_VOCAB);
        for (int t = 0; t < GOLDEN_VOCAB; t++)
            kl += divergence(reference[t] - reference_total, logits[t] - total);
    }
    print_message("mean KL over the whole vocabulary %.2g\n", kl / rows);
    assert_true(kl / rows <= limit);
}
