#include "measure/check.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <xxhash.h>

#include "base/watch.h"
#include "engine/logprobs.h"
#include "engine/model_tokenizer.h"
#include "measure/reference.h"
#include "ranks/leader.h"
#include "ranks/planning.h"

enum {
    /* Few, for the CPU's sake, and odd, so that decoding starts within a compressor's group. */
    PREFILLED = 35,
    /* Random tokens start this far before a page's end, so that decoding crosses it. */
    BEFORE_PAGE_END = 80,
};

/* A row is far if its error is this many times the unit's median: a choice in it has flipped. */
static const double FAR = 4;
/* A limit is `MARGINS` times the same statistic of the reference's `unit`, plus `SPARE`: room for
 * near ties that flip by chance, even if none did in the unit. */
static const rq_row_errors MARGINS = {.median = 1.5, .worst = 1, .far_rows = 3};
static const rq_row_errors SPARE = {.worst = 0.5, .far_rows = 12};

static const char TEXT[] =
    "The harbour master kept a notebook of every whale that passed the lighthouse. On the first "
    "morning of spring she counted three, and on the second she counted seven, so that by the end "
    "of the week she had written down forty-two. Her brother, who repaired boats, did not believe "
    "the total. He wrote a small program to add the numbers again:\n\n"
    "def total(counts):\n    return sum(count for day, count in counts)\n\n"
    "It printed 42. \"Then the notebook is right,\" he said, \"but how do you know that you never "
    "counted the same whale twice?\" She showed him her drawings. Each tail had its own pattern of "
    "white marks, as a hand has its own lines, and no two pages were alike. After that he rowed "
    "out with her whenever the sea was calm, and held the notebook while she drew.\n\n";

typedef struct {
    rq_check_result *result;
    const rq_check_job *job;
    rq_trial_prompt prompt;
    rq_reference reference;
    bool same_bits;                      /* promised, unless experts move between host and GPU */
    uint64_t bits[RQ_TRIAL_MOST_TOKENS]; /* a hash of each row's logits in steps of one row */

    /* Of the rows of the way in hand. */
    double errors[RQ_TRIAL_MOST_TOKENS], units[RQ_TRIAL_MOST_TOKENS];
    int rows;
} checker;

/* The length at which every indexer has to choose rows or, if `pruning`, candidates too. */
static int choosing_length(const rq_network *network, bool pruning)
{
    int length = 0;
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_layer_plan *plan = rq_plan_of_layer(network, layer);
        const int candidates = pruning ? plan->candidate_blocks * RQ_CANDIDATE_ROWS : 0;
        length = RQ_MAX(length, plan->ratio * RQ_MAX(plan->top_k, candidates));
    }
    return length;
}

/* A text gets that far only in a small model; random tokens start at twice the length. */
static rq_trial_prompt size_prompt(const rq_check_job *job)
{
    const int choosing = choosing_length(rq_model_network(job->model), job->pruning);
    rq_trial_prompt prompt = {.count = PREFILLED + RQ_TRIAL_DECODED};
    if (job->random)
        prompt.depth = RQ_ROUND_UP(2 * RQ_MAX(choosing, 1), RQ_PAGE_TOKENS) - BEFORE_PAGE_END;
    else if (choosing && choosing < RQ_TRIAL_MOST_TOKENS - RQ_TRIAL_DECODED)
        prompt.count = RQ_TRIAL_MOST_TOKENS;
    return prompt;
}

/* The text repeats if it is too short. */
static rq_status encode_text(rq_trial_prompt *prompt, const rq_model *model, rq_error *err)
{
    rq_tokenizer *tokenizer;
    rq_tokens text = {0};
    RQ_TRY(rq_model_tokenizer(&tokenizer, model, err));
    const rq_status status =
        rq_tokenizer_encode(&text, tokenizer, TEXT, strlen(TEXT), RQ_TEXT_PLAIN, err);
    prompt->ids[0] = RQ_MAX(rq_tokenizer_marker(tokenizer, RQ_MARKER_BOS), 0);
    for (int i = 1; text.count && i < prompt->count; i++)
        prompt->ids[i] = text.ids[(i - 1) % text.count];
    rq_tokens_free(&text);
    rq_tokenizer_close(tokenizer);
    return status;
}

static rq_status make_prompt(rq_trial_prompt *out, const rq_check_job *job, rq_error *err)
{
    *out = size_prompt(job);
    if (!job->random)
        return encode_text(out, job->model, err);
    const uint64_t vocab = rq_model_network(job->model)->shape.vocab;
    for (int i = 0; i < out->count; i++)
        out->ids[i] = (int32_t)(rq_mix64(rq_mix64(job->seed) + i) % vocab);
    return RQ_OK;
}

rq_status rq_check_plan(rq_plan *out, const rq_check_job *job, const rq_plan_request *request,
                        rq_error *err)
{
    const rq_trial_prompt prompt = size_prompt(job);
    const rq_network *network = rq_model_network_alone(job->model);
    const rq_device *device;
    rq_device_info info;
    RQ_TRY(rq_ranks_find_device(&device, &info, request, err));

    rq_plan_request needs = *request;
    needs.context = RQ_MAX(request->context, prompt.depth + prompt.count);
    needs.sequences = RQ_TRIAL_SEQUENCES;
    needs.pool = RQ_POOL_PRIVATE;
    needs.placement = request->placement ? request->placement : "fixed";
    /* A full batch would take the CPU minutes. */
    if (!needs.batch_rows && strcmp(device->name, "cpu") == 0)
        needs.batch_rows = prompt.count;
    if (!device->is_host && (!needs.device || strcmp(needs.device, "auto") == 0))
        needs.device = device->name; /* or a GPU with too little room would pass for the CPU */
    return rq_ranks_plan(out, job->model, network, &needs, err);
}

static void report_progress(const checker *c, double share)
{
    enum { WHOLE = 1000 };
    if (c->job->progress.report)
        c->job->progress.report(c->job->progress.user, (uint64_t)(share * WHOLE), WHOLE);
}

/* The reference is the first half of the progress, and the ways are the second. */
static void follow_reference(void *user, uint64_t done, uint64_t total)
{
    report_progress(user, 0.5 * (double)done / (double)total);
}

static void take_row(void *user, rq_way way, int token, const float *logits, int32_t drawn)
{
    checker *c = user;
    rq_way_result *result = &c->result->ways[way];
    const int vocab = c->reference.vocab;
    const double error = rq_reference_error(&c->reference, token, logits);
    c->errors[c->rows] = error;
    c->units[c->rows++] = c->reference.unit[token];

    rq_scored_token best = {0};
    rq_top_tokens(&best, 1, logits, vocab);
    result->wrong_draws += isfinite(error) && drawn != best.token;

    const uint64_t bits = XXH3_64bits(logits, vocab * sizeof *logits);
    if (way == RQ_WAY_ONE_ROW)
        c->bits[token] = bits;
    result->unequal_rows += c->same_bits && way > RQ_WAY_ONE_ROW && bits != c->bits[token];

    const int rows = way < RQ_WAY_ONE_ROW ? c->prompt.count : RQ_TRIAL_DECODED;
    report_progress(c, 0.5 + 0.5 * (way + (double)c->rows / rows) / RQ_WAY_COUNT);
}

static rq_row_errors summarise(double *errors, int count, double far)
{
    rq_row_errors summary = {.median = rq_median(errors, count)};
    for (int i = 0; i < count; i++) {
        summary.worst = fmax(summary.worst, errors[i]);
        summary.far_rows += errors[i] > far;
    }
    return summary;
}

static double share_of(double error, double limit)
{
    return error == 0 ? 0 : error / limit;
}

double rq_share_of_limit(const rq_way_result *way)
{
    return fmax(share_of(way->errors.median, way->limits.median),
                fmax(share_of(way->errors.far_rows, way->limits.far_rows),
                     share_of(way->errors.worst, way->limits.worst)));
}

static void judge_way(void *user, rq_way way, int step_rows, double step_seconds)
{
    checker *c = user;
    rq_way_result *result = &c->result->ways[way];
    const double far = FAR * rq_median(c->units, c->rows);
    const rq_row_errors unit = summarise(c->units, c->rows, far);
    result->step_rows = step_rows;
    result->tokens_a_second = step_rows / step_seconds;
    result->errors = summarise(c->errors, c->rows, far);
    result->limits = (rq_row_errors){MARGINS.median * unit.median + SPARE.median,
                                     MARGINS.worst * unit.worst + SPARE.worst,
                                     MARGINS.far_rows * unit.far_rows + SPARE.far_rows};
    result->passed =
        rq_share_of_limit(result) <= 1 && !result->unequal_rows && !result->wrong_draws;
    c->rows = 0;
}

static rq_status try_device(checker *c, const rq_network *network, const rq_plan *plan,
                            rq_error *err)
{
    rq_backend *be;
    rq_error why;
    rq_status status = rq_ranks_open(&be, network, plan, &why);
    const bool opened = status == RQ_OK;
    if (opened) {
        const rq_trial_listener listener = {take_row, judge_way, c};
        status = rq_trial_run(be, network, plan, &c->prompt, listener, &why);
        be->ops->close(be);
    }
    /* The reference was finite, so a value that is not is the device's fault. */
    if (status == RQ_ERR_DEVICE || (opened && status == RQ_ERR_FORMAT))
        c->result->stopped = why;
    else if (status != RQ_OK)
        return rq_fail(err, status, "%s", why.message);
    return RQ_OK;
}

rq_status rq_check(rq_check_result *out, const rq_check_job *job, const rq_plan *plan,
                   rq_error *err)
{
    const rq_network *network = rq_model_network_alone(job->model);
    const rq_expert_options *experts = &plan->options.experts;
    *out = (rq_check_result){0};
    checker c = {.result = out, .job = job, .same_bits = !experts->on_host || experts->fixed};
    RQ_TRY(make_prompt(&c.prompt, job, err));

    /* One after the other, so that a model need not fit in memory twice. */
    rq_status status = rq_reference_compute(&c.reference, network, &c.prompt, plan->options.threads,
                                            (rq_progress){follow_reference, &c}, err);
    if (status == RQ_OK)
        status = try_device(&c, network, plan, err);
    free(c.reference.logits);
    RQ_TRY(rq_watch_check_all(err));

    out->passed = status == RQ_OK && out->stopped.status == RQ_OK;
    for (int way = 0; way < RQ_WAY_COUNT; way++)
        out->passed &= out->ways[way].passed || !out->ways[way].step_rows;
    return status;
}
