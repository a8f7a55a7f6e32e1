#include "cli/describe_json.h"

#include "cli/describe_ranks.h"
#include "cli/terminal.h"
#include "model/memory/costs.h"
#include "model/memory/suit.h"
#include "server/json_writer.h"

static void write_weights(rq_buffer *out, const rq_network *network)
{
    const rq_weight_totals totals = rq_network_weigh(network);
    api_write(out,
              "'parameters':%u,'active_parameters':%u,'weight_bytes':%u,'engram_bytes':%u,"
              "'bytes_by_type':{",
              (uint64_t)totals.total_values, (uint64_t)rq_active_values(network),
              (uint64_t)totals.total_bytes, (uint64_t)rq_engram_table_bytes(network));
    for (int type = 0; type < RQ_TYPE_LIMIT; type++) {
        if (totals.type_bytes[type] > 0) {
            api_write_comma(out);
            api_write(out, "%s:%u", rq_type_describe(type)->name,
                      (uint64_t)totals.type_bytes[type]);
        }
    }
    api_write(out, "}");
}

static void write_model(rq_buffer *out, const rq_model *model)
{
    const rq_network *network = rq_model_network_alone(model);
    const rq_shape *shape = &network->shape;
    api_write(out,
              "{'name':%s,'architecture':%s,'chat_format':%s,'chat_format_is_guess':%b,"
              "'layers':%d,'width':%d,'heads':%d,'experts':%d,'experts_used':%d,'expert_width':%d,"
              "'vocabulary':%d,'context':%d,",
              rq_model_name(model), network->architecture == RQ_ARCH_V41 ? "v4.1" : "v4",
              rq_model_chat_format(model)->name, rq_model_revision_hint(model) != NULL,
              network->layer_count, shape->width, shape->heads, shape->experts, shape->experts_used,
              shape->expert_width, shape->vocab, rq_model_context(model));
    write_weights(out, network);
    api_write(out, "}");
}

static void write_drafter(rq_buffer *out, const rq_network *network)
{
    const rq_draft_network *draft = &network->draft;
    if (draft->kind)
        api_write(out, "{'kind':%s,'stages':%d,'tokens':%d,'weight_bytes':%u}",
                  rq_drafter_name(draft->kind), draft->stages, draft->block_size,
                  (uint64_t)rq_drafter_bytes(network));
    else
        api_write(out, "null");
}

static void write_plan(rq_buffer *out, const rq_plan *plan)
{
    const rq_backend_options *options = &plan->options;
    api_write(out,
              "{'device':%s,'device_name':%s,'context':%d,'streams':%d,'batch':%d,"
              "'cache_tokens':%u,'weight_bytes':%u,'scratch_bytes':%u,'cache_bytes':%u,"
              "'budget_bytes':%u,'host_experts':%d,'host_expert_bytes':%u,"
              "'copied_expert_bytes':%u,'disk_expert_bytes':%u,'notice':%s}",
              plan->device->name, plan->info.name, options->context, plan->sequences,
              options->max_rows, (uint64_t)options->pages * RQ_PAGE_TOKENS,
              (uint64_t)plan->footprint.weights, (uint64_t)plan->footprint.scratch,
              (uint64_t)rq_plan_cache_bytes(plan), (uint64_t)plan->budget, options->experts.on_host,
              (uint64_t)plan->footprint.host_experts, (uint64_t)plan->copied_bytes,
              (uint64_t)plan->disk_bytes, plan->notice[0] ? plan->notice : NULL);
}

rq_status cli_print_description(const rq_model *model, const hub_outline *outline,
                                const rq_plan *plan, rq_error *err)
{
    static const char *const PLACES[] = {[RQ_FITS_GPU] = "gpu",
                                         [RQ_FITS_GPU_AND_HOST] = "gpu+cpu",
                                         [RQ_FITS_CPU] = "cpu",
                                         [RQ_FITS_NOWHERE] = "disk"};
    const rq_fit fit = rq_plan_fit(plan);
    rq_buffer out = {0};
    api_write(&out, "{'model':");
    write_model(&out, model);
    api_write(&out, ",'drafter':");
    write_drafter(&out, rq_model_network(model));
    api_write(&out, ",'plan':");
    write_plan(&out, plan);
    cli_write_ranks(&out, plan);
    api_write(&out, ",'download_bytes':%u,'fits':%b,'runs_from':%s}\n",
              outline ? outline->missing_bytes : 0, fit != RQ_FITS_NOWHERE, PLACES[fit]);
    return cli_print_and_free(&out, err);
}
