#include "measure/benchmark.h"

#include <math.h>
#include <stdlib.h>

#include "base/clock.h"
#include "base/watch.h"
#include "engine/logprobs.h"
#include "measure/cold_tables.h"
#include "measure/random_cache.h"
#include "model/drafter/guess.h"
#include "model/forward.h"
#include "model/skipping.h"

enum {
    WARM_STEPS = 3,       /* a back end may record the first step of a new shape */
    HOST_WARM_ROWS = 128, /* enough to bring in nearly every mapped expert */
    /* Routing has collapsed if a layer's spread is this many times less than chance would give. */
    COLLAPSE_FACTOR = 8,
};

struct rq_benchmark {
    rq_backend *be;
    const rq_network *network, *whole; /* without the drafter, and with it */
    rq_network alone;
    const rq_plan *plan;
    rq_weight_totals weights;
    int page_stride;
    int32_t *pages;      /* 0, 1, 2...: each sequence has a stretch */
    int32_t *tokens;     /* [max_rows] */
    int32_t *ahead;      /* [RQ_NGRAM + max_rows] */
    float *logits;       /* [vocab] */
    uint64_t disk_bytes; /* that had been read when the clock started */
    uint64_t text;       /* the seed of all tokens. A new one names other rows of Engram's tables */

    /* The batch being built, and the rows to draw from. */
    rq_batch batch;
    rq_span spans[RQ_MAX_SEQUENCES];
    int32_t earlier[RQ_MAX_SEQUENCES][RQ_NGRAM];
    int32_t draw_rows[RQ_MAX_SEQUENCES], drawn[RQ_MAX_SEQUENCES];
    rq_draw draws[RQ_MAX_SEQUENCES];
    int draw_count;
};

/* The distinct experts that the rows of one batch picked. */
typedef struct {
    const rq_benchmark *bench;
    int total, fewest; /* over the layers */
    rq_status status;
    rq_error *err;
} census;

rq_status rq_benchmark_open(rq_benchmark **out, rq_backend *be, const rq_network *network,
                            const rq_plan *plan, int depth, rq_error *err)
{
    rq_benchmark *bench = *out = calloc(1, sizeof *bench);
    if (!bench)
        return rq_fail_memory(err);
    *bench = (rq_benchmark){
        .be = be,
        .network = &bench->alone,
        .whole = network,
        .alone = rq_without_drafter(network),
        .plan = plan,
        .page_stride = plan->options.pages / plan->sequences,
        .pages = calloc(plan->options.pages, sizeof(int32_t)),
        .tokens = calloc(plan->options.max_rows, sizeof(int32_t)),
        .ahead = calloc(RQ_NGRAM + plan->options.max_rows, sizeof(int32_t)),
        .logits = calloc(network->shape.vocab, sizeof(float)),
    };
    bench->weights = rq_network_weigh(&bench->alone);
    const rq_random_cache cache = {plan->sequences, RQ_CEIL_DIV(depth, RQ_PAGE_TOKENS),
                                   bench->page_stride, plan->options.exact, false};
    const rq_status status = bench->pages && bench->tokens && bench->ahead && bench->logits
                                 ? rq_random_cache_fill(be, network, &cache, err)
                                 : rq_fail_memory(err);
    if (status != RQ_OK) {
        rq_benchmark_close(bench);
        *out = NULL;
        return status;
    }
    for (int i = 0; i < plan->options.pages; i++)
        bench->pages[i] = i;
    return RQ_OK;
}

void rq_benchmark_close(rq_benchmark *bench)
{
    if (!bench)
        return;
    free(bench->logits);
    free(bench->ahead);
    free(bench->tokens);
    free(bench->pages);
    free(bench);
}

static void clear_batch(rq_benchmark *bench)
{
    bench->batch = (rq_batch){.tokens = bench->tokens, .spans = bench->spans};
    bench->draw_count = 0;
}

static void start_batch(rq_benchmark *bench)
{
    clear_batch(bench);
    bench->text++;
}

static void make_tokens(int32_t *out, const rq_benchmark *bench, int sequence, int position,
                        int count)
{
    const uint64_t seed = rq_mix64(bench->text * RQ_MAX_SEQUENCES + sequence);
    for (int i = 0; i < count; i++)
        out[i] = rq_mix64(seed + position + i) % bench->network->shape.vocab;
}

static void add_draw(rq_benchmark *bench, int sequence, int row, int position)
{
    bench->draw_rows[bench->draw_count] = row;
    bench->draws[bench->draw_count++] =
        (rq_draw){.temperature = 1, .top_p = 1, .seed = sequence, .position = position};
}

/* Adds random tokens of one sequence, and if `draws` asks for the token after them. */
static void add_span(rq_benchmark *bench, int sequence, int position, int rows, bool draws)
{
    rq_batch *batch = &bench->batch;
    int32_t *earlier = bench->earlier[batch->span_count];
    make_tokens(earlier, bench, sequence, position - RQ_NGRAM, RQ_NGRAM);
    bench->spans[batch->span_count++] = (rq_span){
        sequence, position, rows, bench->pages + sequence * bench->page_stride, earlier + RQ_NGRAM};
    make_tokens(bench->tokens + batch->rows, bench, sequence, position, rows);
    batch->rows += rows;
    if (draws)
        add_draw(bench, sequence, batch->rows - 1, position + rows);
}

static rq_status run_through(rq_benchmark *bench, const rq_network *network,
                             const rq_forward_options *options, rq_error *err)
{
    rq_backend *be = bench->be;
    rq_forward(be, network, &bench->batch, options);
    if (!bench->draw_count)
        return be->ops->finish(be, err);
    be->ops->head(be, bench->draw_rows, bench->draw_count);
    return be->ops->draw(be, bench->drawn, bench->draws, bench->draw_count, err);
}

static rq_status run_batch(rq_benchmark *bench, const rq_forward_options *options, rq_error *err)
{
    return run_through(bench, bench->network, options, err);
}

static void count_picks(void *user, rq_backend *be, int layer, rq_site site)
{
    census *c = user;
    int32_t picks[RQ_DECODE_ROWS * RQ_MAX_EXPERTS_USED];
    if (site != RQ_SITE_HIDDEN || c->status != RQ_OK)
        return;
    c->status = be->ops->get(be, picks, layer, RQ_ACT_PICKS, c->err);

    const int count = c->bench->batch.rows * c->bench->network->shape.experts_used;
    bool seen[RQ_MAX_EXPERTS] = {0};
    int distinct = 0;
    for (int i = 0; i < count && c->status == RQ_OK; i++) {
        distinct += !seen[picks[i]];
        seen[picks[i]] = true;
    }
    c->total += distinct;
    c->fewest = RQ_MIN(c->fewest, distinct);
}

static rq_status run_census(census *out, rq_benchmark *bench, rq_error *err)
{
    *out = (census){.bench = bench, .fewest = RQ_MAX_EXPERTS, .err = err};
    RQ_TRY(run_batch(bench, &(rq_forward_options){.observe = count_picks, .user = out}, err));
    return out->status;
}

static rq_status check_logits(rq_benchmark *bench, rq_error *err)
{
    RQ_TRY(rq_watch_check_all(err));
    for (int i = 0; i < bench->draw_count; i++) {
        RQ_TRY(bench->be->ops->logits(bench->be, bench->logits, i, 1, err));
        RQ_TRY(rq_log_softmax(bench->logits, bench->network->shape.vocab, err));
    }
    return RQ_OK;
}

rq_status rq_benchmark_check_routing(rq_benchmark *bench, int depth, rq_error *err)
{
    const rq_shape *shape = &bench->network->shape;
    census picked;
    start_batch(bench);
    add_span(bench, 0, depth, RQ_BENCH_SPARE_TOKENS, true);
    RQ_TRY(run_census(&picked, bench, err));
    RQ_TRY(check_logits(bench, err));

    const double miss = 1 - (double)shape->experts_used / shape->experts;
    const double by_chance = shape->experts * (1 - pow(miss, RQ_BENCH_SPARE_TOKENS));
    if (COLLAPSE_FACTOR * (picked.fewest - shape->experts_used) < by_chance - shape->experts_used)
        return rq_fail(
            err, RQ_ERR_FORMAT,
            "routing has collapsed: in one layer %d tokens used %d experts, where chance "
            "gives %.0f, so a speed would mean nothing",
            RQ_BENCH_SPARE_TOKENS, picked.fewest, by_chance);
    return RQ_OK;
}

static rq_host_traffic traffic(const rq_benchmark *bench)
{
    return bench->be->ops->traffic ? bench->be->ops->traffic(bench->be) : (rq_host_traffic){0};
}

static double start_timing(rq_benchmark *bench, rq_bench_case run)
{
    if (run.cold)
        rq_evict_tables(bench->network);
    bench->disk_bytes = traffic(bench).disk_bytes;
    return rq_seconds();
}

/* Stops the clock, and takes what the back end knows of its last batch. */
static rq_status end_timing(rq_bench_result *out, rq_benchmark *bench, double start, rq_error *err)
{
    *out = (rq_bench_result){.seconds = rq_seconds() - start, .stage_rows = bench->batch.rows};
    out->disk_bytes = (double)(traffic(bench).disk_bytes - bench->disk_bytes);
    if (bench->plan->options.profile)
        out->stage_count = bench->be->ops->profile(bench->be, out->stages, RQ_BENCH_MAX_STAGES);
    return check_logits(bench, err);
}

/* Of the cache, for all the tokens of a case that start at `position`. */
static rq_cost context_cost(const rq_benchmark *bench, const rq_network *network, rq_bench_case run,
                            int position)
{
    rq_cost sum = {0};
    for (int i = 0; i < run.tokens; i++) {
        const rq_cost one = rq_context_cost(network, position + i, bench->plan->options.exact);
        sum.bytes += run.sequences * one.bytes;
        sum.flops += run.sequences * one.flops;
    }
    return sum;
}

/* The prompts of a case as one line of rows: first the tokens of each sequence that skip, then the
 * rest of each. */
typedef struct {
    rq_bench_case run;
    int far; /* tokens of a sequence that skip */
    rq_chunking chunking;
} prompt_line;

static prompt_line line_up(const rq_benchmark *bench, rq_bench_case run, int reach)
{
    rq_chunking chunking = {reach, bench->plan->options.max_rows,
                            rq_plan_least_rows(bench->plan, bench->whole)};
    chunking.reach = reach < run.tokens ? reach * run.sequences : 0;
    const bool skips = rq_next_chunk(chunking, run.tokens * run.sequences).skips;
    chunking.reach = skips ? chunking.reach : 0;
    return (prompt_line){run, skips ? run.tokens - reach : 0, chunking};
}

/* The span that starts at row `at` of the line, and ends by `end`. */
static rq_span span_in_line(const prompt_line *line, int at, int end)
{
    const int far_rows = line->far * line->run.sequences;
    const bool far = at < far_rows;
    const int each = far ? line->far : line->run.tokens - line->far;
    const int row = far ? at : at - far_rows;
    return (rq_span){.tail = row / each,
                     .position = line->run.depth + (far ? 0 : line->far) + row % each,
                     .rows = RQ_MIN(each - row % each, end - at)};
}

static void announce(rq_benchmark *bench, const prompt_line *line, int at, int end)
{
    for (rq_span span; at < end; at += span.rows) {
        span = span_in_line(line, at, end);
        make_tokens(bench->ahead, bench, span.tail, span.position - RQ_NGRAM, RQ_NGRAM + span.rows);
        rq_announce(bench->be, bench->ahead + RQ_NGRAM, span.position, span.rows);
    }
}

/* Reads the line's first `total` rows. */
static rq_status read_prompts(rq_benchmark *bench, const prompt_line *line, int total,
                              rq_error *err)
{
    const int last = line->run.depth + line->run.tokens;
    rq_chunk chunk = rq_next_chunk(line->chunking, total);
    bench->text++;
    announce(bench, line, 0, chunk.rows);
    for (int done = 0; done < total;) {
        const int end = done + chunk.rows;
        const rq_chunk next = rq_next_chunk(line->chunking, total - end);
        announce(bench, line, end, end + next.rows);
        clear_batch(bench);
        for (rq_span span; done < end; done += span.rows) {
            span = span_in_line(line, done, end);
            add_span(bench, span.tail, span.position, span.rows, span.position + span.rows == last);
        }
        RQ_TRY(run_batch(bench, chunk.skips ? &(rq_forward_options){.skips = true} : NULL, err));
        chunk = next;
    }
    return RQ_OK;
}

/* Of the first `layers` layers, for all the tokens of a case. */
static double prefill_flops(const rq_benchmark *bench, int layers, rq_bench_case run)
{
    rq_network part = *bench->network;
    part.layer_count = layers;
    const rq_weight_totals weights = rq_network_weigh(&part);
    const double used = weights.values[RQ_READ_ALL] + weights.values[RQ_READ_PICKED] *
                                                          part.shape.experts_used /
                                                          part.shape.experts;
    return 2 * used * run.sequences * run.tokens + context_cost(bench, &part, run, run.depth).flops;
}

rq_status rq_benchmark_prefill(rq_bench_result *out, rq_benchmark *bench, rq_bench_case run,
                               rq_error *err)
{
    const rq_network *network = bench->network;
    const prompt_line whole = line_up(bench, run, 0), line = line_up(bench, run, rq_reach(network));
    const int total = run.sequences * run.tokens;
    const int warm = bench->plan->on_host ? HOST_WARM_ROWS : bench->plan->options.max_rows;
    RQ_TRY(read_prompts(bench, &whole, RQ_MIN(warm, total), err));

    const double start = start_timing(bench, run);
    RQ_TRY(read_prompts(bench, &line, total, err));
    RQ_TRY(end_timing(out, bench, start, err));

    const rq_bench_case far = {run.depth, run.sequences, line.far, run.cold};
    const rq_bench_case near = {run.depth + line.far, run.sequences, run.tokens - line.far,
                                run.cold};
    out->least.flops = prefill_flops(bench, network->layer_count, near);
    if (line.far)
        out->least.flops += prefill_flops(bench, rq_last_kv_source(network), far);
    return RQ_OK;
}

/* A row for each sequence: the token that it drew, or a random one at the case's depth. */
static void prepare_step(rq_benchmark *bench, rq_bench_case run, int position)
{
    start_batch(bench);
    for (int sequence = 0; sequence < run.sequences; sequence++) {
        add_span(bench, sequence, position, 1, true);
        if (position > run.depth)
            bench->tokens[sequence] = bench->drawn[sequence];
    }
}

static rq_status decode_steps(rq_benchmark *bench, rq_bench_case run, int position, int steps,
                              rq_error *err)
{
    for (int i = 0; i < steps; i++) {
        prepare_step(bench, run, position + i);
        RQ_TRY(run_batch(bench, NULL, err));
    }
    return RQ_OK;
}

rq_status rq_benchmark_decode(rq_bench_result *out, rq_benchmark *bench, rq_bench_case run,
                              rq_error *err)
{
    const rq_network *network = bench->network;
    const int first = run.depth + WARM_STEPS;
    /* A GPU records a step anew where the context passes certain lengths, once in a process. */
    const int warm = WARM_STEPS + (bench->plan->on_host ? 0 : run.tokens);
    RQ_TRY(decode_steps(bench, run, run.depth, warm, err));

    const rq_host_traffic before = traffic(bench);
    const double start = start_timing(bench, run);
    RQ_TRY(decode_steps(bench, run, first, run.tokens, err));
    RQ_TRY(end_timing(out, bench, start, err));
    const rq_host_traffic after = traffic(bench);
    const double picks =
        1.0 * run.tokens * run.sequences * network->layer_count * network->shape.experts_used;
    if (!bench->plan->on_host) {
        out->host_share = (double)(after.host_picks - before.host_picks) / picks;
        out->swaps = after.swaps;
    }

    census picked;
    prepare_step(bench, run, first + run.tokens);
    RQ_TRY(run_census(&picked, bench, err));
    out->distinct_experts = (double)picked.total / network->layer_count;

    const double *bytes = bench->weights.bytes;
    const double step = bytes[RQ_READ_ALL] + bytes[RQ_READ_FOR_LOGITS] +
                        bytes[RQ_READ_PICKED] * out->distinct_experts / network->shape.experts;
    out->least.bytes = step * run.tokens + context_cost(bench, network, run, first).bytes;
    return RQ_OK;
}

/* Each sequence's token at `position`, and room for its drafts, with a draw after every row. */
static void prepare_check(rq_benchmark *bench, int sequences, int position, int drafts)
{
    start_batch(bench);
    for (int sequence = 0; sequence < sequences; sequence++) {
        add_span(bench, sequence, position, 1 + drafts, false);
        for (int i = 0; i <= drafts; i++)
            add_draw(bench, sequence, sequence * (1 + drafts) + i, position + i + 1);
    }
}

/* Puts the drafter's guesses in the prepared batch. */
static rq_status fill_in_drafts(rq_benchmark *bench, int drafts, rq_error *err)
{
    const rq_draft_network *draft = &bench->whole->draft;
    const int sequences = bench->batch.span_count;
    for (int done = 0; draft->kind && done < drafts; done += draft->block_size) {
        rq_guess guesses[RQ_MAX_SEQUENCES][RQ_MAX_DRAFT];
        rq_guess_request requests[RQ_MAX_SEQUENCES];
        for (int s = 0, row = done; s < sequences; s++, row += 1 + drafts)
            requests[s] = (rq_guess_request){s, bench->spans[s].position + done, bench->tokens[row],
                                             bench->draws[row], guesses[s]};
        RQ_TRY(rq_make_guesses(bench->be, bench->whole, requests, sequences, err));
        for (int s = 0, row = done; s < sequences; s++, row += 1 + drafts)
            for (int i = 0; i < RQ_MIN(draft->block_size, drafts - done); i++)
                bench->tokens[row + 1 + i] = guesses[s][i].token;
    }
    return RQ_OK;
}

/* Adds `weight` times the seconds since *clock to *total, and restarts the clock. */
static void take_lap(double *total, double *clock, double weight)
{
    const double now = rq_seconds();
    *total += weight * (now - *clock);
    *clock = now;
}

/* Each of the three starts from `position`, and so takes back the one before. */
static rq_status time_round(rq_bench_round *out, rq_benchmark *bench, int sequences, int position,
                            double weight, rq_error *err)
{
    double clock = rq_seconds();
    prepare_check(bench, sequences, position, 0);
    RQ_TRY(run_batch(bench, NULL, err));
    take_lap(&out->plain_seconds, &clock, weight);
    prepare_check(bench, sequences, position, 0);
    RQ_TRY(run_through(bench, bench->whole, NULL, err));
    take_lap(&out->idle_seconds, &clock, weight);
    prepare_check(bench, sequences, position, out->drafts);
    RQ_TRY(fill_in_drafts(bench, out->drafts, err));
    take_lap(&out->draft_seconds, &clock, weight);
    RQ_TRY(run_through(bench, bench->whole, NULL, err));
    take_lap(&out->check_seconds, &clock, weight);
    return RQ_OK;
}

rq_status rq_benchmark_rounds(rq_bench_round *out, rq_benchmark *bench, rq_bench_case run,
                              int drafts, rq_error *err)
{
    const rq_draft_network *draft = &bench->whole->draft;
    const int longest = draft->kind ? rq_longest_guess(draft) : RQ_MAX_DRAFT;
    const int fitting = RQ_DECODE_ROWS / run.sequences - 1;
    *out = (rq_bench_round){.drafts = RQ_MIN(drafts, RQ_MIN(longest, fitting))};
    if (!out->drafts)
        return RQ_OK;
    const int first = run.depth + WARM_STEPS;
    const int warm = WARM_STEPS + (bench->plan->on_host ? 0 : run.tokens);
    for (int i = 1; i <= warm; i++)
        RQ_TRY(time_round(out, bench, run.sequences, run.depth + i, 0, err));
    for (int i = 1; i <= run.tokens; i++)
        RQ_TRY(time_round(out, bench, run.sequences, first + i, 1.0 / run.tokens, err));
    return check_logits(bench, err);
}
