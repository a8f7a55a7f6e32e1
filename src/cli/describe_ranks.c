#include "cli/describe_ranks.h"

#include <stdio.h>

#include "base/units.h"
#include "cli/terminal.h"
#include "ranks/leader.h"
#include "server/json_writer.h"

static double percent_of(const rq_rank_plans *ranks, int rank, rq_unit_kind kind)
{
    const rq_shard_range *range = &ranks->of[rank].share.range;
    return 100.0 * (range->end[kind] - range->first[kind]) /
           ranks->of[ranks->count - 1].share.range.end[kind];
}

static rq_path place_of(const rq_plan *plan, const rq_rank_plan *rank)
{
    return plan->on_host ? rq_path_format("%s", rank->host)
                         : rq_path_format("%s, %s:%d, %s", rank->host, plan->device->name,
                                          rank->info.number, rank->info.name);
}

void cli_describe_ranks(const rq_plan *plan)
{
    const rq_rank_plans *ranks = &plan->ranks;
    printf("\nRanks, each with the whole cache\n  %4s %7s %9s %7s %10s %10s %10s %10s %10s  %s\n",
           "rank", "threads", "attention", "experts", "weights", "scratch", "may take",
           "RAM copies", "on disk", "where");
    for (int i = 0; i < ranks->count; i++) {
        const rq_rank_share *share = &ranks->of[i].share;
        printf("  %4d %7d %8.1f%% %6.1f%% %10s %10s %10s %10s %10s  %s\n", i, share->threads,
               percent_of(ranks, i, RQ_ATTENTION_UNITS), percent_of(ranks, i, RQ_EXPERT_UNITS),
               rq_size(share->weight_bytes).text, rq_size(share->scratch_bytes).text,
               rq_size(share->budget).text, rq_size(share->copied_bytes).text,
               rq_size(share->disk_bytes).text, place_of(plan, &ranks->of[i]).text);
    }
}

void cli_write_ranks(rq_buffer *out, const rq_plan *plan)
{
    if (!plan->ranks.count)
        return;
    api_write(out, ",'ranks':[");
    for (const rq_rank_plan *rank = plan->ranks.of; rank < plan->ranks.of + plan->ranks.count;
         rank++) {
        const rq_rank_share *share = &rank->share;
        const int *first = share->range.first, *end = share->range.end;
        api_write_comma(out);
        api_write(out,
                  "{'host':%s,'device_number':%d,'threads':%d,'attention_units':[%d,%d],"
                  "'expert_units':[%d,%d],'weight_bytes':%u,'copied_bytes':%u,'scratch_bytes':%u,"
                  "'budget_bytes':%u,'experts_on_host':%d,'disk_bytes':%u}",
                  rank->host, rank->info.number, share->threads, first[RQ_ATTENTION_UNITS],
                  end[RQ_ATTENTION_UNITS], first[RQ_EXPERT_UNITS], end[RQ_EXPERT_UNITS],
                  (uint64_t)share->weight_bytes, (uint64_t)share->copied_bytes,
                  (uint64_t)share->scratch_bytes, (uint64_t)share->budget, share->on_host,
                  (uint64_t)share->disk_bytes);
    }
    api_write(out, "]");
}

void cli_tell_ranks(const rq_plan *plan)
{
    const rq_rank_plans *ranks = &plan->ranks;
    for (int i = 0; i < ranks->count; i++) {
        const rq_rank_share *share = &ranks->of[i].share;
        const rq_path rest = rq_path_format("; its part of %d experts (%s) stays on the host",
                                            share->on_host, rq_size(share->host_expert_bytes).text);
        cli_notice("rank %d (%s) has %.0f%% of the attention and %.0f%% of each expert%s", i,
                   place_of(plan, &ranks->of[i]).text, percent_of(ranks, i, RQ_ATTENTION_UNITS),
                   percent_of(ranks, i, RQ_EXPERT_UNITS), share->on_host ? rest.text : "");
    }
}

void cli_tell_exchanges(const rq_backend *be)
{
    for (int prefill = 0; prefill <= 1; prefill++) {
        const rq_sum_counts counts = rq_ranks_counts(be, prefill);
        if (counts.passes)
            cli_notice("in %s, rank 0 made %.4g exchanges a pass, and sent %.0f bytes a token",
                       prefill ? "prefill" : "decode", (double)counts.exchanges / counts.passes,
                       (double)counts.bytes_sent / counts.tokens);
    }
}
