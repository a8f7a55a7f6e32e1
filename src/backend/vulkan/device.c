/* Vulkan as a device: what it offers, what it takes, and opening it. */
#include <stdlib.h>

#include "backend/vulkan/state.h"

enum { MOST_ROWS = 65535 }; /* a dimension of a grid that every driver allows */

static rq_status probe(rq_device_info *out, int number, rq_error *err)
{
    rq_vk_gpu gpu;
    const rq_status status = rq_vk_gpu_find(&gpu, number, err);
    *out = gpu.info;
    return status;
}

static rq_vk *new_backend(const rq_network *network, const rq_backend_options *options)
{
    rq_vk *vk = calloc(1, sizeof *vk);
    if (!vk)
        return NULL;
    vk->base.ops = &rq_vk_operations;
    vk->network = network;
    vk->shape = network->shape;
    vk->options = *options;
    return vk;
}

static rq_footprint footprint(const rq_network *network, const rq_backend_options *options)
{
    rq_vk *vk = new_backend(network, options);
    if (!vk)
        return (rq_footprint){0}; /* opening it will fail, and say why */
    rq_vk_take_weights(vk);
    const size_t weights = vk->arena.total;
    rq_vk_take_scratch(vk);
    const size_t scratch = vk->arena.total - weights + (options->unified ? RQ_VK_STAGING_BYTES : 0);
    free(vk);
    return (rq_footprint){.weights = weights, .scratch = scratch};
}

static float *new_floats(size_t rows, size_t width)
{
    return calloc(rows * width + 1, sizeof(float));
}

static rq_status start_host(rq_vk *vk, rq_error *err)
{
    const rq_network *network = vk->network;
    RQ_TRY(rq_pool_open(&vk->pool, vk->options.threads, err));
    RQ_TRY(rq_engram_open(&vk->engram, network, &vk->options, err));
    vk->layers = calloc(rq_layers_and_stages(network), sizeof *vk->layers);
    vk->layout = calloc(rq_layers_and_stages(network), sizeof *vk->layout);
    vk->tails = calloc(vk->options.tails + vk->options.pages + 1, sizeof *vk->tails);
    rq_vk_host_scratch *host = &vk->host;
    *host = (rq_vk_host_scratch){
        .ngrams = new_floats(vk->options.max_rows, rq_widest_activation(network, RQ_ACT_NGRAMS)),
        .logits = new_floats(RQ_MAX_LOGIT_ROWS, vk->shape.vocab),
        .draws = new_floats(rq_pool_threads(vk->pool), 2 * (size_t)vk->shape.vocab),
        .candidates =
            calloc(RQ_MAX_LOGIT_ROWS, rq_vk_candidates_a_row(vk) * sizeof *host->candidates),
    };
    if (!vk->layers || !vk->layout || !vk->tails || !host->ngrams || !host->logits ||
        !host->draws || !host->candidates)
        return rq_fail_memory(err);
    vk->pages = vk->tails + vk->options.tails;
    vk->sizes = rq_cache_layout(vk->layout, network, vk->options.exact);
    return RQ_OK;
}

static void take_all(rq_vk *vk)
{
    rq_vk_take_weights(vk);
    rq_vk_take_scratch(vk);
    for (int i = 0; i < vk->options.tails; i++)
        vk->tails[i] = rq_vk_take(&vk->arena, 1, vk->sizes.tail_bytes);
    for (int i = 0; i < vk->options.pages; i++)
        vk->pages[i] = rq_vk_take(&vk->arena, 1, vk->sizes.page_bytes);
}

static rq_status start(rq_vk *vk, rq_error *err)
{
    if (vk->options.experts.on_host)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "the Vulkan back end cannot leave experts on the host");
    if (vk->options.max_rows > MOST_ROWS)
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "the Vulkan back end takes batches of at most %d tokens", MOST_ROWS);
    RQ_TRY(rq_vk_check_weights(vk->network, err));
    RQ_TRY(rq_vk_gpu_find(&vk->gpu, vk->options.device_number, err));
    if (vk->options.exact) { /* both round their inputs */
        vk->gpu.integer_dots = false;
        vk->gpu.matrix_side = 0;
    }
    RQ_TRY(rq_vk_gpu_start(&vk->gpu, err));
    RQ_TRY(rq_vk_queue_open(&vk->queue, &vk->gpu, &vk->arena, err));
    if (vk->options.profile)
        RQ_TRY(rq_vk_stopwatch_open(&vk->watch, &vk->queue, err));
    RQ_TRY(start_host(vk, err));
    take_all(vk);
    RQ_TRY(rq_vk_arena_allocate(&vk->arena, &vk->gpu, err));
    take_all(vk);
    if (vk->options.notify && rq_vk_loses_weights(vk))
        vk->options.notify(
            "some weights are so much smaller than the rest of their matrix that the "
            "GPU rounds them to zero in prompts; 'rorqual check -m' shows whether that matters");
    return vk->base.ops->finish(&vk->base, err);
}

static rq_status open_vulkan(rq_backend **out, const rq_network *network,
                             const rq_backend_options *options, rq_error *err)
{
    *out = NULL;
    rq_vk *vk = new_backend(network, options);
    if (!vk)
        return rq_fail_memory(err);
    const rq_status status = start(vk, err);
    if (status != RQ_OK) {
        rq_vk_close(vk);
        return status;
    }
    *out = &vk->base;
    return RQ_OK;
}

void rq_vk_close(rq_vk *vk)
{
    rq_vk_stopwatch_close(&vk->watch);
    rq_vk_queue_close(&vk->queue);
    rq_vk_arena_free(&vk->arena, &vk->gpu);
    rq_vk_gpu_close(&vk->gpu);
    rq_engram_close(vk->engram);
    rq_pool_close(vk->pool);
    free(vk->host.ngrams);
    free(vk->host.logits);
    free(vk->host.draws);
    free(vk->host.candidates);
    free(vk->tails);
    free(vk->layout);
    free(vk->layers);
    free(vk);
}

const rq_device rq_vulkan_device = {"vulkan", probe, footprint, .open = open_vulkan};
