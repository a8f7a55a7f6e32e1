#include "model/memory/suit.h"

rq_fit rq_plan_fit(const rq_plan *plan)
{
    bool on_disk = plan->disk_bytes, on_host = plan->options.experts.on_host;
    for (int i = 0; i < plan->ranks.count; i++) {
        on_disk |= plan->ranks.of[i].share.disk_bytes > 0;
        on_host |= plan->ranks.of[i].share.on_host > 0;
    }
    if (on_disk)
        return RQ_FITS_NOWHERE;
    if (plan->on_host)
        return RQ_FITS_CPU;
    return on_host ? RQ_FITS_GPU_AND_HOST : RQ_FITS_GPU;
}

/* Those whose types have the fastest kernels, smallest first. */
static const rq_published_file FILES[] = {
    {"antirez/deepseek-v4-gguf:OutQ8-chat-v2-imatrix-0731", "DeepSeek-V4-Flash with 2-bit experts",
     81, 81},
    {"ggml-org/DeepSeek-V4-Flash-0731-GGUF:MXFP4",
     "DeepSeek-V4-Flash with its original 4-bit experts", 144, 144},
    {"ggml-org/DeepSeek-V4.1-Flash-1017-GGUF:Q2_K_S", "DeepSeek-V4.1-Flash with 2-bit experts", 278,
     174},
};

enum {
    WORKING_GIB = 6,    /* for scratch and a useful context */
    LEAST_GPU_GIB = 10, /* for that and the weights that cannot stay on the host */
};

static rq_fit fit_of(const rq_published_file *file, const rq_device *device,
                     const rq_device_info *info)
{
    const double needed = 0x1p30 * (file->weights_gib + WORKING_GIB);
    const double own = (double)info->free_bytes,
                 host = info->unified ? 0 : (double)info->host_bytes;
    if (device->is_host)
        return own >= needed ? RQ_FITS_CPU : RQ_FITS_NOWHERE;
    if (own < (device->shares_experts ? 0x1p30 * LEAST_GPU_GIB : needed))
        return host >= needed ? RQ_FITS_CPU : RQ_FITS_NOWHERE;
    if (own >= needed)
        return RQ_FITS_GPU;
    return own + host >= needed ? RQ_FITS_GPU_AND_HOST : RQ_FITS_NOWHERE;
}

/* Once weights are read from the host's memory, their size sets the speed. So the choice is the
 * largest that a GPU holds whole, or else the smallest. */
rq_suggestion rq_suggest_file(const rq_device *device, const rq_device_info *info)
{
    rq_suggestion best = {FILES, fit_of(FILES, device, info), NULL};
    for (const rq_published_file *file = FILES + 1; file < FILES + RQ_COUNT(FILES); file++) {
        const rq_fit fit = fit_of(file, device, info);
        if (fit == RQ_FITS_GPU)
            best.file = file;
        else if (fit == RQ_FITS_GPU_AND_HOST || (fit == RQ_FITS_CPU && best.fit == fit))
            best.larger = file;
    }
    return best;
}
