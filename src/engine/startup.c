#include "engine/startup.h"

#include "ranks/planning.h"

rq_status rq_startup_prepare(rq_startup *out, const char *path, const rq_engine_settings *settings,
                             rq_error *err)
{
    rq_draft_options draft;
    *out = (rq_startup){0};
    RQ_TRY(rq_draft_parse(&draft, settings->draft, err));
    RQ_TRY(rq_ranks_check(&settings->plan, err));
    RQ_TRY(
        rq_model_open_with(&out->model, path, (rq_open_options){.engram = settings->engram}, err));
    out->config =
        (rq_engine_config){draft.mode, settings->draft_tokens, settings->spill, settings->notices};

    rq_plan_request request = settings->plan;
    request.model_context = rq_model_context(out->model);
    request.cache_ram = settings->spill.ram_bytes == RQ_DEFAULT_RAM ? 0 : settings->spill.ram_bytes;
    rq_status status =
        rq_ranks_plan(&out->plan, out->model, rq_model_network(out->model), &request, err);
    if (status == RQ_OK)
        status = rq_draft_plan(&out->plan, &out->left_out, out->model, &request, &draft, err);
    if (status != RQ_OK) {
        rq_model_close(out->model);
        out->model = NULL;
    }
    return status;
}
