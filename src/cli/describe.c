#include "cli/describe.h"

#include <stdio.h>
#include <string.h>

#include "base/units.h"
#include "cli/describe_experts.h"
#include "cli/describe_json.h"
#include "cli/describe_ranks.h"
#include "cli/environment.h"
#include "cli/terminal.h"
#include "model/memory/costs.h"
#include "model/memory/suit.h"

#define FIELD "  %-14s"

static int layers_of_ratio(const rq_network *network, int ratio)
{
    int count = 0;
    for (int i = 0; i < network->layer_count; i++)
        count += network->layers[i].plan.ratio == ratio;
    return count;
}

static void print_layers(const rq_network *network)
{
    printf(FIELD "%d: %d with only a window", "layers", network->layer_count,
           layers_of_ratio(network, 0));
    for (int ratio = 1; ratio <= RQ_MAX_POOLED; ratio++)
        if (layers_of_ratio(network, ratio))
            printf(", %d at ratio %d", layers_of_ratio(network, ratio), ratio);
    putchar('\n');
}

static void print_engram(const rq_model *model)
{
    const rq_network *network = rq_model_network_alone(model);
    int layer = 0;
    while (layer < network->layer_count && !rq_plan_of_layer(network, layer)->engram.rows)
        layer++;
    if (rq_model_lacks_tables(model))
        printf(FIELD "missing; --engram names its file\n", "Engram");
    else if (layer < network->layer_count)
        printf(
            FIELD "%s more in %s, which stay on disk\n", "Engram",
            rq_size((double)rq_engram_table_bytes(network)).text,
            rq_type_describe(rq_network_weight(network, layer, RQ_W_ENGRAM_TABLE, 0)->type)->name);
}

static void print_weights(const rq_network *network)
{
    const rq_weight_totals totals = rq_network_weigh(network);
    printf(FIELD "%.0f million, %.0f million of them for each token\n", "parameters",
           1e-6 * totals.total_values, 1e-6 * rq_active_values(network));
    printf(FIELD "%s, %.2f bits a parameter\n", "weights", rq_size(totals.total_bytes).text,
           8 * totals.total_bytes / totals.total_values);
    for (int type = 0; type < RQ_TYPE_LIMIT; type++)
        if (totals.type_bytes[type] > 0)
            printf("    %-12s%s\n", rq_type_describe(type)->name,
                   rq_size(totals.type_bytes[type]).text);
}

static void print_model(const rq_model *model)
{
    const rq_network *network = rq_model_network_alone(model);
    const rq_shape *shape = &network->shape;
    printf("Model\n" FIELD "%s\n", "name", rq_model_name(model));
    const char *hint = rq_model_revision_hint(model);
    printf(FIELD "%s%s%s\n", "chat format", rq_model_chat_format(model)->name,
           hint ? ", a guess: " : "", hint ? hint : "");
    print_layers(network);
    printf(FIELD "%d, with %d heads\n", "width", shape->width, shape->heads);
    printf(FIELD "%d of width %d, %d used\n", "experts", shape->experts, shape->expert_width,
           shape->experts_used);
    printf(FIELD "%d heads, selecting %d rows\n", "indexer", shape->index_heads, shape->top_k);
    printf(FIELD "%d\n", "vocabulary", shape->vocab);
    printf(FIELD "%d tokens\n", "made for", rq_model_context(model));
    print_weights(network);
    print_engram(model);
}

/* A path inside `root` is shown from there. */
static void print_drafter(const rq_model *model, const char *root)
{
    const rq_network *network = rq_model_network(model);
    const rq_draft_network *draft = &network->draft;
    if (!draft->kind)
        return;
    printf("\nDrafter\n" FIELD "%s\n", "kind", rq_drafter_name(draft->kind));
    const char *path = rq_model_drafter_path(model);
    if (root && strncmp(path, root, strlen(root)) == 0)
        path += strlen(root) + (path[strlen(root)] == '/');
    if (path[0])
        cli_printf(stdout, FIELD "%s\n", "from", path);
    printf(FIELD "%d\n" FIELD "%d\n", "stages", draft->stages, "tokens a pass", draft->block_size);
    printf(FIELD "%s\n", "weights", rq_size(rq_drafter_bytes(network)).text);
}

static void print_plan(const rq_plan *plan)
{
    const rq_backend_options *options = &plan->options;
    const rq_footprint taken = plan->footprint;
    printf("\nMemory plan\n" FIELD "%s (%s)\n", "device", plan->device->name, plan->info.name);
    printf(FIELD "%d tokens\n", "context", options->context);
    printf(FIELD "%d\n", "streams", plan->sequences);
    printf(FIELD "%d rows\n", "batch", options->max_rows);
    printf(FIELD "%s\n", "weights", taken.weights ? rq_size(taken.weights).text : "only mapped");
    printf(FIELD "%s\n", "scratch", rq_size(taken.scratch).text);
    printf(FIELD "%s: %d of %d tokens, %zu bytes a token\n", "pages",
           rq_size((double)options->pages * plan->sizes.page_bytes).text, options->pages,
           RQ_PAGE_TOKENS, RQ_CEIL_DIV(plan->sizes.page_bytes, RQ_PAGE_TOKENS));
    printf(FIELD "%s: %d of %s\n", "tails",
           rq_size((double)options->tails * plan->sizes.tail_bytes).text, options->tails,
           rq_size(plan->sizes.tail_bytes).text);
    printf(FIELD "%s of %s\n", "total",
           rq_size(taken.weights + taken.scratch + rq_plan_cache_bytes(plan)).text,
           rq_size(plan->budget).text);
    if (plan->notice[0])
        cli_notice("%s", plan->notice);
}

static void print_verdict(const rq_plan *plan, const rq_network *network)
{
    static const char *const WITH_RANKS[] = {
        [RQ_FITS_GPU] = "\nIt fits these ranks, and runs wholly on their GPUs.",
        [RQ_FITS_GPU_AND_HOST] = "\nIt fits these ranks, with some experts on their hosts.",
        [RQ_FITS_CPU] = "\nIt fits these ranks, and runs on their CPUs.",
        [RQ_FITS_NOWHERE] = "\nIt does not fit these ranks. It would run slowly, from disk."};
    const rq_fit fit = rq_plan_fit(plan);
    if (plan->ranks.count)
        puts(WITH_RANKS[fit]);
    else if (fit == RQ_FITS_NOWHERE && plan->host_cap)
        puts("\nIt does not fit in --host-memory. It would run slowly, from the disk.");
    else if (fit == RQ_FITS_NOWHERE)
        puts("\nIt does not fit this machine's free memory. It would run slowly, from the disk.");
    else if (fit == RQ_FITS_CPU)
        puts("\nIt fits this machine, and runs on the CPU.");
    else if (fit == RQ_FITS_GPU_AND_HOST)
        printf("\nIt fits this machine, with %.0f%% of its experts on the host.\n",
               100 * rq_plan_host_share(plan, network));
    else
        puts("\nIt fits this machine, and runs wholly on the GPU.");
}

/* `outline` is NULL for a model that is here. */
static rq_status describe(rq_model *model, const hub_outline *outline,
                          const cli_model_options *options, rq_error *err)
{
    rq_draft_options draft;
    RQ_TRY(rq_draft_parse(&draft, options->draft, err));
    if (!options->json)
        print_model(model);
    if (outline && !options->json)
        printf(FIELD "%s\n", "to download", rq_size((double)outline->missing_bytes).text);
    fflush(stdout);

    rq_plan plan;
    rq_plan_request request = options->plan;
    const rq_path folder = cli_own_cache_folder();
    request.pool = request.sequences ? RQ_POOL_LARGE : RQ_POOL_SMALL;
    request.counts_folder = outline ? NULL : folder.text; /* they are filed by the weights */
    request.model_context = rq_model_context(model);
    RQ_TRY(cli_plan_quietly(&plan, model, &request, &draft, err));
    if (options->json)
        return cli_print_description(model, outline, &plan, err);
    print_drafter(model, outline ? outline->root.text : NULL);
    print_plan(&plan);
    if (plan.ranks.count)
        cli_describe_ranks(&plan);
    else
        RQ_TRY(cli_describe_experts(&plan, rq_model_network(model), !outline, err));
    print_verdict(&plan, rq_model_network(model));
    return RQ_OK;
}

rq_status cli_describe(rq_model *model, const cli_model_options *options, rq_error *err)
{
    return describe(model, NULL, options, err);
}

rq_status cli_describe_outline(const hub_outline *outline, const cli_model_options *options,
                               rq_error *err)
{
    return describe(outline->model, outline, options, err);
}
