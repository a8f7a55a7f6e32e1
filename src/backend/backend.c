#include "backend/backend.h"

#include <stdio.h>
#include <string.h>

#include "backend/devices.h"

static rq_status find_gpu(const rq_device **out, rq_device_info *info, rq_error *err)
{
#ifdef RQ_WITH_CUDA
    *out = &rq_cuda_device;
    return rq_cuda_device.probe(info, err);
#else
    (void)out, (void)info;
    return rq_fail(err, RQ_ERR_DEVICE, "this build has no CUDA support, because " RQ_WHY_NO_CUDA);
#endif
}

rq_status rq_device_find(const rq_device **out, rq_device_info *info, const char *name,
                         rq_error *err)
{
    const bool cpu = strcmp(name, "cpu") == 0, gpu = strcmp(name, "cuda") == 0;
    if (!cpu && !gpu && strcmp(name, "auto") != 0)
        return rq_fail(err, RQ_ERR_ARGUMENT, "unknown device '%s'; choose auto, cpu or cuda", name);

    rq_error why;
    *info = (rq_device_info){0};
    if (!cpu && find_gpu(out, info, &why) == RQ_OK)
        return RQ_OK;
    if (gpu)
        return rq_fail(err, why.status, "no usable GPU: %s; or use --device cpu", why.message);
    *out = &rq_cpu_device;
    RQ_TRY(rq_cpu_device.probe(info, err));
    if (!cpu)
        snprintf(info->notice, sizeof info->notice, "running on the CPU: %.350s", why.message);
    return RQ_OK;
}

rq_status rq_fail_not_finite(rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "the model computed a value that is not finite; if it does so with --exact too, "
                   "its weights are damaged, and otherwise please report it");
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
