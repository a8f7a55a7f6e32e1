/* What a plan adds up to, and its notice. */
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

#include "model/memory/plan.h"

size_t rq_plan_cache_bytes(const rq_plan *plan)
{
    return plan->options.tails * plan->sizes.tail_bytes +
           plan->options.pages * plan->sizes.page_bytes;
}

size_t rq_plan_host_bytes(const rq_plan *plan)
{
    const size_t on_device =
        plan->footprint.weights + plan->footprint.scratch + rq_plan_cache_bytes(plan);
    return (plan->info.unified ? on_device : 0) + plan->copied_bytes +
           plan->options.experts.cache_bytes;
}

bool rq_plan_overfills(const rq_plan *plan, const rq_rank_plan *rank)
{
    return rank->weight_bytes + rank->scratch_bytes + rq_plan_cache_bytes(plan) > rank->free_bytes;
}

void rq_plan_note(rq_plan *plan, const char *format, ...)
{
    char text[sizeof plan->notice];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    const size_t used = strlen(plan->notice);
    snprintf(plan->notice + used, sizeof plan->notice - used, used && *text ? "; %s" : "%s", text);
}
