#include "measure/report.h"

#include <math.h>
#include <sys/utsname.h>

#include "base/units.h"
#include "model/memory/costs.h"

#define FIELD "  %-16s"

static void print_limit(rq_buffer *out, const char *option, int value)
{
    if (value)
        rq_buffer_printf(out, FIELD "%d\n", option, value);
}

void rq_report_machine(rq_buffer *out, const rq_plan *plan)
{
    const rq_backend_options *options = &plan->options;
    rq_buffer_printf(out, "Rorqual %s, held to the CPU's exact mode\n", rq_version());
    rq_buffer_printf(out, FIELD "%s%s\n", "device", plan->info.name,
                     options->exact ? ", in exact mode" : "");
    if (!plan->on_host)
        rq_buffer_printf(out, FIELD "%s\n", "", plan->info.details);
    if (plan->info.notice[0])
        rq_buffer_printf(out, FIELD "%s\n", "note", plan->info.notice);

    struct utsname system = {0};
    uname(&system);
    const rq_device *cpu;
    rq_device_info host = {0};
    rq_device_find(&cpu, &host, "cpu", NULL);
    rq_buffer_printf(out, FIELD "%s %s; %s; %s free\n", "host", system.sysname, system.machine,
                     host.details, rq_size((double)host.free_bytes).text);
    if (plan->ranks.count)
        rq_buffer_printf(out, FIELD "%d\n", "ranks", plan->ranks.count);
    print_limit(out, "--threads", plan->ranks.count ? 0 : options->threads);
    print_limit(out, "--processors", plan->on_host ? 0 : options->processors);
    print_limit(out, "--shared-memory", plan->on_host ? 0 : options->shared_memory);
}

void rq_report_model(rq_buffer *out, const char *title, const rq_model *model, const rq_plan *plan)
{
    const rq_network *network = rq_model_network_alone(model);
    const rq_weight_totals totals = rq_network_weigh(network);
    rq_buffer_printf(out, "\n%s: %d layers of width %d, %d experts, %s\n" FIELD, title,
                     network->layer_count, network->shape.width, network->shape.experts,
                     rq_size(totals.total_bytes).text, "types");
    const char *separator = "";
    for (int type = 0; type < RQ_TYPE_LIMIT; type++) {
        if (totals.type_bytes[type] > 0) {
            rq_buffer_printf(out, "%s%s", separator, rq_type_describe(type)->name);
            separator = " ";
        }
    }
    rq_buffer_printf(out, "\n" FIELD "batch %d, scratch %s, cache %s", "plan",
                     plan->options.max_rows, rq_size((double)plan->footprint.scratch).text,
                     rq_size((double)rq_plan_cache_bytes(plan)).text);
    const rq_expert_options *experts = &plan->options.experts;
    if (experts->on_host)
        rq_buffer_printf(out, ", %d experts on the host", experts->on_host);
    if (plan->mapped_bytes || plan->disk_bytes)
        rq_buffer_printf(out, ", %s of experts %s",
                         rq_size((double)(plan->mapped_bytes + plan->disk_bytes)).text,
                         plan->disk_bytes ? "on disk" : "left in the file");
    rq_buffer_printf(out, ", within %s\n", rq_size((double)plan->budget).text);
}

typedef struct {
    char text[24];
} way_name;

static way_name name_of(const rq_check_result *result, int way)
{
    way_name name;
    snprintf(name.text, sizeof name.text, "%s %d", way < RQ_WAY_ONE_ROW ? "prefill" : "decode",
             result->ways[way].step_rows);
    return name;
}

static void explain_failure(rq_buffer *out, const char *name, const rq_way_result *way)
{
    if (isinf(way->errors.worst))
        rq_buffer_printf(out, "  FAILED %s: a logit is not finite\n", name);
    else if (rq_share_of_limit(way) > 1)
        rq_buffer_printf(out,
                         "  FAILED %s: median error %.4f (limit %.4f), worst %.2f (%.2f), %d rows "
                         "far off (%d)\n",
                         name, way->errors.median, way->limits.median, way->errors.worst,
                         way->limits.worst, way->errors.far_rows, way->limits.far_rows);
    if (way->unequal_rows)
        rq_buffer_printf(out, "  FAILED %s: %d of %d rows differ from those of decode 1\n", name,
                         way->unequal_rows, RQ_TRIAL_DECODED);
    if (way->wrong_draws)
        rq_buffer_printf(out, "  FAILED %s: %d greedy tokens were not the likeliest\n", name,
                         way->wrong_draws);
}

void rq_report_result(rq_buffer *out, const rq_check_result *result)
{
    static const char *const LABELS[] = {"rows a step", "median error", "share of limit",
                                         "tokens a second"};
    rq_buffer lines[RQ_COUNT(LABELS)] = {0};
    for (int w = 0; w < RQ_WAY_COUNT; w++) {
        const rq_way_result *way = &result->ways[w];
        if (!way->step_rows)
            continue;
        rq_buffer_printf(&lines[0], "%14s", name_of(result, w).text);
        rq_buffer_printf(&lines[1], "%14.4f", way->errors.median);
        rq_buffer_printf(&lines[2], "%13.0f%%", 100 * rq_share_of_limit(way));
        rq_buffer_printf(&lines[3], "%14.1f", way->tokens_a_second);
    }
    for (size_t i = 0; i < RQ_COUNT(LABELS); i++) {
        if (lines[i].size)
            rq_buffer_printf(out, FIELD "%s\n", LABELS[i], lines[i].data);
        out->failed |= lines[i].failed;
        rq_buffer_free(&lines[i]);
    }
    for (int w = 0; w < RQ_WAY_COUNT; w++)
        if (result->ways[w].step_rows)
            explain_failure(out, name_of(result, w).text, &result->ways[w]);
    if (result->stopped.status != RQ_OK)
        rq_buffer_printf(out, "  FAILED to finish: %s\n", result->stopped.message);
}
