/* `rorqual bench`: speed, beside what this machine's memory allows. */
#include <stdio.h>
#include <string.h>

#include "base/units.h"
#include "cli/commands.h"
#include "cli/describe_ranks.h"
#include "cli/setup.h"
#include "cli/terminal.h"
#include "measure/benchmark.h"
#include "measure/cold_tables.h"
#include "model/drafter/guess.h"
#include "ranks/planning.h"

enum { DEFAULT_PREFILL = 512, DEFAULT_DECODE = 64 };
static const double LEAST_DISK_SECONDS = 10e-6;

typedef struct {
    cli_model_options model;
    rq_draft_options draft;
    cli_integers depths, sequences, prompts;
    int decode, share;
    bool json, profile, cold;
} bench_options;

/* One depth, number of sequences and length of prompt. What was skipped stays zero. */
typedef struct {
    int depth, sequences, prompt;
    bool cold;
    rq_bench_result prefill, decode;
    rq_bench_round round;
} measurement;

static void parse(bench_options *o, int argc, char **argv)
{
    *o = (bench_options){.model.draft = "none",
                         .depths = {{0}, 1},
                         .sequences = {{1}, 1},
                         .prompts = {{DEFAULT_PREFILL}, 1},
                         .decode = DEFAULT_DECODE};
    const cli_option table[] = {
        {"depth", 0, "LIST", "Tokens that each stream starts with, such as 0,2k,32k (default: 0)",
         .integers = &o->depths, .max = RQ_MAX_CONTEXT},
        {"streams", 0, "LIST", "Sequences that run together (default: 1)",
         .integers = &o->sequences, .min = 1, .max = RQ_MAX_SEQUENCES},
        {"prefill", 0, "LIST", "Prompt tokens that each stream reads; 0 skips it (default: 512)",
         .integers = &o->prompts, .max = RQ_MAX_CONTEXT},
        {"decode", 0, "N", "Tokens that each stream decodes; 0 skips it (default: 64)",
         .integer = &o->decode, .max = RQ_MAX_CONTEXT - RQ_BENCH_SPARE_TOKENS},
        {"draft", 0, "none|lookup|model|mtp|dspark|FILE",
         "Also time rounds of drafting and checking; --synthetic makes an mtp or a dspark",
         .text = &o->model.draft},
        {"draft-tokens", 0, "N",
         "Drafts in a round (default: 1 for MTP, 5 for DSpark, 7 for lookup)",
         .integer = &o->model.draft_tokens, .min = 1, .max = RQ_MAX_DRAFT},
        {"cold", 0, NULL,
         "Measure again with V4.1's Engram tables out of the file cache, and time their disk",
         .on = &o->cold},
        {"share", 0, "N",
         "Time only what the first of N equal ranks computes, alone and with no exchanges",
         .integer = &o->share, .min = 2, .max = RQ_MAX_RANKS},
        {"json", 0, NULL, "Print the results as JSON", .on = &o->json},
        {"profile", 0, NULL, "Time each stage, which slows the whole", .on = &o->profile},
    };
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about =
            "Measures prefill and decode at each depth with each number of streams. The cache "
            "starts with random rows. Decode includes sampling, and is the total over streams.",
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_synthetic_options(&parser, &o->model);
    cli_add_card_options(&parser, &o->model);
    cli_add_model_options(&parser, &o->model);
    cli_parse(&parser, argc, argv);
}

static int largest(const cli_integers *list)
{
    int most = 0;
    for (int i = 0; i < list->count; i++)
        most = RQ_MAX(most, list->values[i]);
    return most;
}

/* The positions that a sequence needs past its depth. */
static int room_needed(const bench_options *o)
{
    return RQ_MAX(largest(&o->prompts), o->decode + RQ_BENCH_SPARE_TOKENS);
}

static double per_second(double amount, const rq_bench_result *result)
{
    return result->seconds > 0 ? amount / result->seconds : 0;
}

static void print_stages(FILE *to, const char *title, const rq_bench_result *result,
                         double bandwidth)
{
    rq_stage_time total = {.name = "total"};
    if (!result->stage_count)
        return;
    fprintf(to, "\n  %s, %d rows\n  %-24s %10s %10s %7s %9s\n", title, result->stage_rows, "stage",
            "ms", "floor ms", "share", "TFLOP/s");
    for (int i = 0; i <= result->stage_count; i++) {
        const rq_stage_time stage = i < result->stage_count ? result->stages[i] : total;
        const double least = stage.bytes / bandwidth;
        const double rate = stage.seconds > 0 ? 1 / stage.seconds : 0;
        fprintf(to, "  %-24s %10.3f %10.3f %6.1f%% %9.3f\n", stage.name, 1e3 * stage.seconds,
                1e3 * least, 100 * least * rate, 1e-12 * stage.flops * rate);
        total.seconds += stage.seconds;
        total.bytes += stage.bytes;
        total.flops += stage.flops;
    }
    fputc('\n', to);
}

/* Random tokens say nothing of acceptance, so speeds are computed, for each accepted length. */
static void print_round(const measurement *m, bool json)
{
    const rq_bench_round *r = &m->round;
    const double seconds = r->draft_seconds + r->check_seconds, plain = r->plain_seconds;
    if (json)
        printf(", \"round\": {\"drafts\": %d, \"cost\": %.6g, \"draft_cost\": %.6g, "
               "\"idle_cost\": %.6g, \"computed_tps\": [",
               r->drafts, seconds / plain, r->draft_seconds / plain, r->idle_seconds / plain);
    else
        printf("  a round of %d drafts costs %.2f plain steps, %.2f of them drafting; a step "
               "without drafts costs %.3f\n  t/s with 0 to %d accepted, computed: ",
               r->drafts, seconds / plain, r->draft_seconds / plain, r->idle_seconds / plain,
               r->drafts);
    for (int accepted = 0; accepted <= r->drafts; accepted++)
        printf("%s%.4g", accepted ? ", " : "", m->sequences * (1 + accepted) / seconds);
    fputs(json ? "]}" : "\n", stdout);
}

static void print_measurement(const bench_options *o, const measurement *m, double bandwidth,
                              bool first)
{
    const double prefill = per_second((double)m->sequences * m->prompt, &m->prefill);
    const double decode = per_second((double)m->sequences * o->decode, &m->decode);
    const double flops = per_second(m->prefill.least.flops, &m->prefill);
    /* It passes 1 if the weights are small enough to stay in a processor's cache. */
    const double share = per_second(m->decode.least.bytes, &m->decode) / bandwidth;
    if (o->json) {
        printf("%s{\"depth\": %d, \"streams\": %d, \"prefill_tps\": %.6g, \"decode_tps\": %.6g, "
               "\"bandwidth_share\": %.6g, \"bandwidth\": %.6g, \"prefill_flops\": %.6g, "
               "\"distinct_experts\": %.6g",
               first ? "[" : ",\n ", m->depth, m->sequences, prefill, decode, share, bandwidth,
               flops, m->decode.distinct_experts);
    } else {
        if (first || o->profile)
            printf("%8s %8s %12s %9s %11s %10s %15s\n", "depth", "streams", "prefill t/s",
                   "TFLOP/s", "decode t/s", "bandwidth", "experts a layer");
        printf("%8d %8d %12.1f %9.3f %11.1f %9.1f%% %15.1f\n", m->depth, m->sequences, prefill,
               1e-12 * flops, decode, 100 * share, m->decode.distinct_experts);
    }
    if (o->json || o->prompts.count > 1)
        printf(o->json ? ", \"prompt\": %d, \"prefill_ms\": %.6g" : "  %d tokens take %.1f ms\n",
               m->prompt, 1e3 * m->prefill.seconds);
    if (m->decode.host_share > 0 || m->decode.swaps)
        printf(o->json
                   ? ", \"host_percent\": %.4g, \"swaps\": %.0f"
                   : "  the CPU computed %.1f%% of the picks; %.0f experts have moved to the GPU\n",
               100 * m->decode.host_share, (double)m->decode.swaps);
    if (m->prefill.disk_bytes + m->decode.disk_bytes > 0)
        printf(o->json ? ", \"prefill_disk_gbs\": %.4g, \"decode_disk_gbs\": %.4g"
                       : "  experts came from disk at %.2f GB/s in prefill, and %.2f in decode\n",
               1e-9 * per_second(m->prefill.disk_bytes, &m->prefill),
               1e-9 * per_second(m->decode.disk_bytes, &m->decode));
    if (m->cold)
        fputs(o->json ? ", \"cold\": true" : "  with the tables cold\n", stdout);
    if (m->round.drafts)
        print_round(m, o->json);
    if (o->json)
        putchar('}');
    print_stages(o->json ? stderr : stdout, "a decode step", &m->decode, bandwidth);
    print_stages(o->json ? stderr : stdout, "a prefill batch", &m->prefill, bandwidth);
    fflush(stdout);
}

static rq_status measure_all(const bench_options *o, rq_benchmark *bench, int deepest,
                             double bandwidth, bool cold, rq_error *err)
{
    for (int d = 0; d < o->depths.count; d++) {
        const int depth = RQ_MIN(o->depths.values[d], deepest);
        if (!o->model.synthetic.skewed)
            RQ_TRY(rq_benchmark_check_routing(bench, depth, err));
        for (int i = 0; i < o->sequences.count * o->prompts.count; i++) {
            measurement m = {o->depths.values[d], o->sequences.values[i / o->prompts.count],
                             o->prompts.values[i % o->prompts.count], .cold = cold};
            const rq_bench_case decode = {depth, m.sequences, o->decode, cold};
            const rq_bench_case prefill = {depth, m.sequences, m.prompt, cold};
            const bool decodes = o->decode && i % o->prompts.count == 0; /* once is enough */
            if (m.prompt)
                RQ_TRY(rq_benchmark_prefill(&m.prefill, bench, prefill, err));
            if (decodes)
                RQ_TRY(rq_benchmark_decode(&m.decode, bench, decode, err));
            if (decodes && o->draft.mode != RQ_DRAFT_NONE)
                RQ_TRY(rq_benchmark_rounds(&m.round, bench, decode, o->model.draft_tokens, err));
            print_measurement(o, &m, bandwidth, d == 0 && i == 0 && !cold);
        }
    }
    if (o->json && cold == o->cold)
        puts("]");
    return RQ_OK;
}

static rq_status show_disk(const rq_network *network, rq_error *err)
{
    rq_disk_speed disk;
    RQ_TRY(rq_measure_disk(&disk, network, err));
    cli_notice("the tables' disk gives a random row in %.0f microseconds%s, and %.0f a second with "
               "%d reads in flight, which would serve %.0f t/s",
               1e6 * disk.row_seconds,
               disk.row_seconds < LEAST_DISK_SECONDS ? " (so the system seems to keep them in RAM)"
                                                     : "",
               disk.rows_a_second, RQ_DISK_TEST_READS, disk.tokens_a_second);
    return RQ_OK;
}

static rq_status bench_backend(const bench_options *o, rq_backend *be, const rq_network *network,
                               const rq_plan *plan, rq_error *err)
{
    const int deepest = RQ_MIN(largest(&o->depths), plan->options.context - room_needed(o));
    double bandwidth;
    RQ_TRY(be->ops->bandwidth(be, &bandwidth, err));
    cli_notice("memory bandwidth %.1f GB/s; batches of %d rows%s%s", 1e-9 * bandwidth,
               plan->options.max_rows, o->model.synthetic.name ? "; random weights" : "",
               o->model.synthetic.skewed ? ", with skewed routing" : "");
    if (deepest < largest(&o->depths))
        cli_notice("the deepest runs start at %d, to end within the longest context", deepest);

    rq_benchmark *bench;
    RQ_TRY(rq_benchmark_open(&bench, be, network, plan, deepest, err));
    rq_status status = measure_all(o, bench, deepest, bandwidth, false, err);
    if (status == RQ_OK && o->cold)
        status = measure_all(o, bench, deepest, bandwidth, true, err);
    rq_benchmark_close(bench);
    return status == RQ_OK && o->cold ? show_disk(network, err) : status;
}

static rq_status bench_network(const bench_options *o, const rq_network *network,
                               const rq_plan *plan, rq_error *err)
{
    rq_backend *be;
    RQ_TRY(cli_open_backend(&be, network, plan, err));
    const rq_status status = bench_backend(o, be, network, plan, err);
    if (status == RQ_OK)
        cli_tell_exchanges(be);
    be->ops->close(be);
    return status;
}

static rq_status bench_shard(const bench_options *o, rq_shard *shard,
                             const rq_plan_request *request, rq_error *err)
{
    rq_plan plan;
    RQ_TRY(rq_plan_make(&plan, &shard->network, request, err));
    cli_notice("the first of %d ranks on %s (%s): weights %s, and %d experts on the host", o->share,
               plan.device->name, plan.info.name, rq_size(plan.footprint.weights).text,
               plan.options.experts.on_host);
    RQ_TRY(rq_shard_fill(shard, rq_columns_to_copy(plan.device, &plan.options), request->threads,
                         err));
    plan.options.profile = o->profile;
    return bench_network(o, &shard->network, &plan, err);
}

static rq_status bench_share(const bench_options *o, const rq_network *whole,
                             const rq_plan_request *request, rq_error *err)
{
    int proportions[RQ_MAX_RANKS];
    rq_shard_range ranges[RQ_MAX_RANKS];
    for (int rank = 0; rank < o->share; rank++)
        proportions[rank] = 1;
    rq_divide_units(ranges, &whole->shape, proportions, o->share);
    rq_shard shard;
    rq_status status = rq_shard_lay_out(&shard, whole, ranges[0], true, err);
    if (status == RQ_OK)
        status = bench_shard(o, &shard, request, err);
    rq_shard_close(&shard);
    return status;
}

static rq_status bench_model(bench_options *o, rq_model *model, rq_error *err)
{
    rq_plan_request request = o->model.plan;
    request.synthetic = o->model.synthetic.name != NULL;
    const int needed = RQ_MIN(largest(&o->depths) + room_needed(o), RQ_MAX_CONTEXT);
    if (request.context && request.context < needed)
        return rq_fail(err, RQ_ERR_CONTEXT, "these runs need -c %d or more", needed);
    request.context = RQ_MAX(request.context, needed);
    request.sequences = largest(&o->sequences);
    if (o->share)
        return bench_share(o, rq_model_network_alone(model), &request, err);

    rq_plan plan;
    RQ_TRY(cli_plan_with_drafts(&plan, model, &request, &o->draft, err));
    const rq_network *network = rq_model_network(model);
    if (!o->model.draft_tokens)
        o->model.draft_tokens = network->draft.kind ? network->draft.block_size : RQ_MAX_DRAFT;
    plan.options.profile = o->profile;

    if (!o->cold)
        return bench_network(o, network, &plan, err);
    rq_filed_tables filed;
    rq_status status = rq_filed_tables_open(&filed, &plan.options, network, err);
    if (status == RQ_OK)
        status = bench_network(o, &filed.network, &plan, err);
    rq_filed_tables_close(&filed);
    return status;
}

/* Made-up experts may overlap only if they are copied, so the device is settled first. */
static rq_status settle_device(cli_model_options *model, rq_error *err)
{
    const rq_device *device;
    rq_device_info info;
    RQ_TRY(rq_ranks_find_device(&device, &info, &model->plan, err));
    if (!model->plan.device || strcmp(model->plan.device, "auto") == 0)
        model->plan.device = device->name;
    if (device->is_host && info.notice[0])
        cli_notice("%s", info.notice);
    model->synthetic.overlap_experts = !device->is_host;
    return RQ_OK;
}

rq_status cli_bench(int argc, char **argv, rq_error *err)
{
    bench_options o;
    parse(&o, argc, argv);
    if (!largest(&o.prompts) && !o.decode)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--prefill 0 with --decode 0 leaves nothing to time");
    RQ_TRY(rq_draft_parse(&o.draft, o.model.draft, err));
    const rq_plan_request *plan = &o.model.plan;
    if (o.share &&
        (plan->ranks.hosts || plan->ranks.gpus || o.cold || o.draft.mode != RQ_DRAFT_NONE ||
         (plan->device && strstr(plan->device, "vulkan"))))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "--share cannot go with --hosts, --gpus, --cold, --draft or Vulkan");
    if (o.model.synthetic.name)
        RQ_TRY(settle_device(&o.model, err));

    rq_model *model;
    RQ_TRY(cli_open_weights(&model, &o.model, err));
    const rq_status status = bench_model(&o, model, err);
    rq_model_close(model);
    return status;
}
