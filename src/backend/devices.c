#include "backend/devices.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static rq_status find_gpu(const rq_device **out, rq_device_info *info, int number, rq_error *err)
{
#ifdef RQ_WITH_CUDA
    *out = &rq_cuda_device;
    return rq_cuda_device.probe(info, number, err);
#else
    (void)out, (void)info, (void)number;
    return rq_fail(err, RQ_ERR_DEVICE, "this build has no CUDA support, because " RQ_WHY_NO_CUDA);
#endif
}

rq_status rq_device_find(const rq_device **out, rq_device_info *info, const char *name,
                         rq_error *err)
{
    const bool numbered =
        fnmatch("cuda:[0-9]", name, 0) == 0 || fnmatch("cuda:[1-9][0-9]", name, 0) == 0;
    const int number = numbered ? (int)strtol(strchr(name, ':') + 1, NULL, 10) : 0;
    const bool cpu = strcmp(name, "cpu") == 0, gpu = numbered || strcmp(name, "cuda") == 0;
    if (!cpu && !gpu && strcmp(name, "auto") != 0)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "unknown device '%s'; choose auto, cpu or cuda, or cuda:N for GPU number N",
                       name);

    rq_error why;
    *info = (rq_device_info){0};
    if (!cpu && find_gpu(out, info, number, &why) == RQ_OK)
        return RQ_OK;
    if (gpu)
        return rq_fail(err, why.status, "no usable GPU: %s; or use --device cpu", why.message);
    *out = &rq_cpu_device;
    RQ_TRY(rq_cpu_device.probe(info, 0, err));
    if (!cpu)
        snprintf(info->notice, sizeof info->notice, "running on the CPU: %.350s", why.message);
    return RQ_OK;
}
