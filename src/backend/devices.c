#include "backend/devices.h"

#include <fnmatch.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Only in a build with RQ_WITH_VULKAN. */
extern const rq_device rq_vulkan_device;

static rq_status find_cuda(const rq_device **out, rq_device_info *info, int number, rq_error *err)
{
#ifdef RQ_WITH_CUDA
    *out = &rq_cuda_device;
    return rq_cuda_device.probe(info, number, err);
#else
    (void)out, (void)info, (void)number;
    return rq_fail(err, RQ_ERR_DEVICE, "this build has no CUDA support, because " RQ_WHY_NO_CUDA);
#endif
}

static rq_status find_vulkan(const rq_device **out, rq_device_info *info, int number, rq_error *err)
{
#ifdef RQ_WITH_VULKAN
    *out = &rq_vulkan_device;
    return rq_vulkan_device.probe(info, number, err);
#else
    (void)out, (void)info, (void)number;
    return rq_fail(err, RQ_ERR_DEVICE,
                   "this build has no Vulkan support, because " RQ_WHY_NO_VULKAN);
#endif
}

/* Whether `name` is KIND or KIND:N. */
static bool names_gpu(const char *name, const char *kind)
{
    if (strncmp(name, kind, strlen(kind)) != 0)
        return false;
    const char *rest = name + strlen(kind);
    return !*rest || fnmatch(":[0-9]", rest, 0) == 0 || fnmatch(":[1-9][0-9]", rest, 0) == 0;
}

/* A device that comes with a warning, as a software driver does, is taken only by name. */
static bool takes_vulkan(const rq_device **out, rq_device_info *info, const rq_error *why_no_cuda)
{
    if (find_vulkan(out, info, 0, NULL) != RQ_OK || info->notice[0])
        return false;
    snprintf(info->notice, sizeof info->notice, "CUDA was passed over: %.350s",
             why_no_cuda->message);
    return true;
}

rq_status rq_device_find(const rq_device **out, rq_device_info *info, const char *name,
                         rq_error *err)
{
    const bool vulkan = names_gpu(name, "vulkan");
    const bool cpu = strcmp(name, "cpu") == 0, gpu = vulkan || names_gpu(name, "cuda");
    if (!cpu && !gpu && strcmp(name, "auto") != 0)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "unknown device '%s'; choose auto, cpu, cuda or vulkan, or cuda:N or "
                       "vulkan:N for GPU number N",
                       name);

    const char *colon = strchr(name, ':');
    const int number = colon ? (int)strtol(colon + 1, NULL, 10) : 0;
    rq_error why;
    *info = (rq_device_info){0};
    if (!cpu && (vulkan ? find_vulkan : find_cuda)(out, info, number, &why) == RQ_OK)
        return RQ_OK;
    if (gpu)
        return rq_fail(err, why.status, "no usable GPU: %s; or use --device cpu", why.message);
    if (!cpu && takes_vulkan(out, info, &why))
        return RQ_OK;
    *out = &rq_cpu_device;
    *info = (rq_device_info){0};
    RQ_TRY(rq_cpu_device.probe(info, 0, err));
    if (!cpu)
        snprintf(info->notice, sizeof info->notice, "running on the CPU: %.350s", why.message);
    return RQ_OK;
}
