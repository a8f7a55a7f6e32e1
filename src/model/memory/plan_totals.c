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
    size_t bytes = (plan->info.unified ? on_device : 0) + plan->copied_bytes +
                   plan->options.experts.cache_bytes;
    for (const rq_rank_plan *rank = plan->ranks.of + 1; rank < plan->ranks.of + plan->ranks.count;
         rank++)
        if (strcmp(rank->host, plan->ranks.of[0].host) == 0)
            bytes += rank->share.copied_bytes + rank->share.cache_bytes;
    return bytes;
}

rq_column_copies rq_columns_to_copy(const rq_device *device, const rq_backend_options *options)
{
    if (!device->is_host)
        return RQ_COPY_NO_COLUMNS;
    return options->experts.on_disk ? RQ_COPY_DENSE_COLUMNS : RQ_COPY_ALL_COLUMNS;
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
