#include "engine/draft/draft_options.h"

#include <strings.h>

#include "base/file.h"
#include "base/units.h"
#include "model/memory/costs.h"
#include "model/memory/pace.h"
#include "ranks/planning.h"

rq_status rq_draft_parse(rq_draft_options *out, const char *text, rq_error *err)
{
    static const struct {
        const char *name;
        rq_draft_options options;
    } known[] = {
        {"auto", {.mode = RQ_DRAFT_AUTO}},
        {"none", {.mode = RQ_DRAFT_NONE}},
        {"lookup", {.mode = RQ_DRAFT_LOOKUP}},
        {"model", {.mode = RQ_DRAFT_MODEL}},
        {"mtp", {.mode = RQ_DRAFT_MODEL, .kind = RQ_DRAFTER_MTP}},
        {"dspark", {.mode = RQ_DRAFT_MODEL, .kind = RQ_DRAFTER_DSPARK}},
    };
    for (size_t i = 0; i < RQ_COUNT(known); i++) {
        *out = known[i].options;
        if (!text || strcasecmp(text, known[i].name) == 0)
            return RQ_OK;
    }
    *out = (rq_draft_options){.mode = RQ_DRAFT_MODEL, .path = text};
    if (rq_is_file(text) || rq_is_folder(text))
        return RQ_OK;
    return rq_fail(err, RQ_ERR_ARGUMENT,
                   "unknown draft '%s'; choose auto, none, lookup, model, mtp or dspark, or name a "
                   "drafter's file",
                   text);
}

static rq_status refuse_absent(const rq_model *model, const rq_draft_options *options,
                               rq_error *err)
{
    return rq_fail(
        err, RQ_ERR_IO,
        "%s comes with no %s%sdrafter; name one with --draft FILE, or use --draft lookup",
        options->path ? options->path : rq_model_name(model),
        options->kind ? rq_drafter_name(options->kind) : "", options->kind ? " " : "");
}

/* A drafter that costs the model none of its faster memory is always worth having, since it runs
 * only while it pays. */
static bool slows_down(const rq_plan *with, const rq_plan *alone, const rq_model *model)
{
    return (with->options.experts.on_host || with->disk_bytes) &&
           rq_usual_speed(with, rq_model_network(model)) <=
               rq_usual_speed(alone, rq_model_network_alone(model));
}

static rq_status plan_drafter(rq_plan *plan, rq_model *model, const rq_plan_request *request,
                              const rq_draft_options *options, rq_error *err)
{
    const bool insists = options->mode == RQ_DRAFT_MODEL;
    RQ_TRY(rq_model_find_drafter(model, options->path, options->kind, err));
    const rq_network *network = rq_model_network(model);
    if (!network->draft.kind)
        return insists ? refuse_absent(model, options, err) : RQ_OK;
    const char *name = rq_drafter_name(network->draft.kind);

    rq_plan with;
    rq_error why;
    const rq_status status = rq_ranks_plan_again(&with, plan, network, request, &why);
    const rq_size_text size = rq_size(rq_drafter_bytes(network));
    if (status != RQ_OK ||
        (!insists && with.options.context < RQ_MIN(plan->options.context, RQ_USEFUL_CONTEXT)))
        return rq_fail(err, RQ_ERR_MEMORY, "the %s drafter (%s) does not fit in memory%s%s", name,
                       size.text, insists ? "; with it, " : "", insists ? why.message : "");
    if (!insists && slows_down(&with, plan, model))
        return rq_fail(err, RQ_ERR_MEMORY,
                       "the %s drafter (%s) would probably cost more speed than it gains, as "
                       "experts would have to make room for it; --draft model loads it anyway",
                       name, size.text);
    *plan = with;
    return RQ_OK;
}

rq_status rq_draft_plan(rq_plan *plan, rq_error *left_out, rq_model *model,
                        const rq_plan_request *request, const rq_draft_options *options,
                        rq_error *err)
{
    const bool insists = options->mode == RQ_DRAFT_MODEL;
    const bool wanted = insists || options->mode == RQ_DRAFT_AUTO;
    const rq_status status =
        wanted ? plan_drafter(plan, model, request, options, insists ? err : left_out) : RQ_OK;
    if (left_out)
        left_out->status = insists ? RQ_OK : status;
    if (!wanted || status != RQ_OK)
        rq_model_drop_drafter(model);
    return insists ? status : RQ_OK;
}
