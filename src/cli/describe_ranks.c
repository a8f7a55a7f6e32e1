#include "cli/describe_ranks.h"

#include <stdio.h>

#include "base/units.h"
#include "cli/terminal.h"
#include "ranks/leader.h"
#include "server/json_writer.h"

static double share_of(const rq_rank_plans *ranks, int rank, rq_unit_kind kind)
{
    const rq_shard_range *range = &ranks->of[rank].range;
    return (double)(range->end[kind] - range->first[kind]) /
           ranks->of[ranks->count - 1].range.end[kind];
}

void cli_describe_ranks(const rq_plan *plan)
{
    const rq_rank_plans *ranks = &plan->ranks;
    if (!ranks->count)
        return;
    printf("\nRanks, each with the whole cache\n  %4s %7s %9s %7s %10s %10s %10s %10s  %s\n",
           "rank", "threads", "attention", "experts", "weights", "copied", "scratch", "may take",
           "host");
    for (int i = 0; i < ranks->count; i++) {
        const rq_rank_plan *rank = &ranks->of[i];
        printf("  %4d %7d %8.1f%% %6.1f%% %10s %10s %10s %10s  %s\n", i, rank->threads,
               100 * share_of(ranks, i, RQ_ATTENTION_UNITS),
               100 * share_of(ranks, i, RQ_EXPERT_UNITS), rq_size(rank->weight_bytes).text,
               rq_size(rank->copied_bytes).text, rq_size(rank->scratch_bytes).text,
               rq_size(rank->free_bytes).text, rank->host);
    }
}

void cli_write_ranks(rq_buffer *out, const rq_plan *plan)
{
    if (!plan->ranks.count)
        return;
    api_write(out, ",'ranks':[");
    for (int i = 0; i < plan->ranks.count; i++) {
        const rq_rank_plan *rank = &plan->ranks.of[i];
        const int *first = rank->range.first, *end = rank->range.end;
        api_write_comma(out);
        api_write(out,
                  "{'host':%s,'threads':%d,'attention_units':[%d,%d],'expert_units':[%d,%d],"
                  "'weight_bytes':%u,'copied_bytes':%u,'scratch_bytes':%u,'budget_bytes':%u}",
                  rank->host, rank->threads, first[RQ_ATTENTION_UNITS], end[RQ_ATTENTION_UNITS],
                  first[RQ_EXPERT_UNITS], end[RQ_EXPERT_UNITS], (uint64_t)rank->weight_bytes,
                  (uint64_t)rank->copied_bytes, (uint64_t)rank->scratch_bytes,
                  (uint64_t)rank->free_bytes);
    }
    api_write(out, "]");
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
