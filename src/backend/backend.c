#include "backend/backend.h"

#include <string.h>

#include "backend/devices.h"

static const rq_device *const DEVICES[] = {
#ifdef RQ_WITH_CUDA
    &rq_cuda_device,
#endif
    &rq_cpu_device,
};

rq_status rq_device_find(const rq_device **out, rq_device_info *info, const char *name,
                         rq_error *err)
{
    const bool any = strcmp(name, "auto") == 0;
    for (size_t i = 0; i < RQ_COUNT(DEVICES); i++) {
        if (!any && strcmp(name, DEVICES[i]->name) != 0)
            continue;
        *out = DEVICES[i];
        const rq_status status = DEVICES[i]->probe(info, err);
        if (status == RQ_OK || !any || i + 1 == RQ_COUNT(DEVICES))
            return status;
    }
    if (strcmp(name, "cuda") == 0)
        return rq_fail(err, RQ_ERR_DEVICE,
                       "this build has no CUDA support; use --device cpu, or install the CUDA "
                       "toolkit and build again");
    return rq_fail(err, RQ_ERR_ARGUMENT, "unknown device '%s'; choose auto, cpu or cuda", name);
}

int rq_activation_width(const rq_shape *shape, int ratio, rq_activation which)
{
    const bool indexed = ratio == RQ_RATIO_INDEXED;
    const int widths[RQ_ACT_COUNT] = {
        [RQ_ACT_STREAMS] = RQ_STREAMS * shape->width,
        [RQ_ACT_CONTROLS] = RQ_CONTROLS,
        [RQ_ACT_INPUT] = shape->width,
        [RQ_ACT_RAW_LATENT] = shape->q_rank,
        [RQ_ACT_RAW_KV] = RQ_HEAD_DIM,
        [RQ_ACT_POOL] = ratio ? 2 * rq_compressor_span(ratio, RQ_HEAD_DIM) : 0,
        [RQ_ACT_INDEX_POOL] = indexed ? 2 * rq_compressor_span(ratio, RQ_INDEX_DIM) : 0,
        [RQ_ACT_INDEX_WEIGHTS] = indexed ? shape->index_heads : 0,
        [RQ_ACT_LATENT] = shape->q_rank,
        [RQ_ACT_QUERIES] = shape->heads * RQ_HEAD_DIM,
        [RQ_ACT_INDEX_QUERIES] = indexed ? shape->index_heads * RQ_INDEX_DIM : 0,
        [RQ_ACT_SELECTION] = indexed ? shape->top_k : 0,
        [RQ_ACT_HEADS] = shape->heads * RQ_HEAD_DIM,
        [RQ_ACT_GROUPS] = shape->groups * shape->group_rank,
        [RQ_ACT_ROUTER] = shape->experts,
        [RQ_ACT_SHARED_HIDDEN] = shape->expert_width,
        [RQ_ACT_PICKS] = shape->experts_used,
        [RQ_ACT_PICK_WEIGHTS] = shape->experts_used,
        [RQ_ACT_HIDDEN] = shape->experts_used * shape->expert_width,
        [RQ_ACT_OUTPUT] = shape->width,
    };
    return widths[which];
}
