#include "backend/vulkan/runtime/stopwatch.h"

#include <assert.h>
#include <string.h>

rq_status rq_vk_stopwatch_open(rq_vk_stopwatch *out, rq_vk_queue *queue, rq_error *err)
{
    const rq_vk_gpu *gpu = queue->gpu;
    if (!gpu->tick_mask)
        return rq_fail(err, RQ_ERR_DEVICE,
                       "the Vulkan driver has no timestamps, which a profile needs");
    out->queue = queue;
    const VkQueryPoolCreateInfo info = {VK_STRUCTURE_TYPE_QUERY_POOL_CREATE_INFO,
                                        .queryType = VK_QUERY_TYPE_TIMESTAMP,
                                        .queryCount = 2 * RQ_VK_LAPS};
    return rq_vk_check(gpu->CreateQueryPool(gpu->device, &info, NULL, &out->timestamps),
                       "start a profile", err);
}

void rq_vk_stopwatch_close(rq_vk_stopwatch *watch)
{
    if (!watch->timestamps)
        return;
    const rq_vk_gpu *gpu = watch->queue->gpu;
    gpu->DeviceWaitIdle(gpu->device);
    gpu->DestroyQueryPool(gpu->device, watch->timestamps, NULL);
}

void rq_vk_stopwatch_clear(rq_vk_stopwatch *watch)
{
    memset(watch->stages, 0, sizeof watch->stages);
    watch->lap_count = 0;
}

static int find_stage(rq_vk_stopwatch *watch, const char *name)
{
    int i = 0;
    while (watch->stages[i].name && watch->stages[i].name != name)
        i++;
    assert(i + 1 < RQ_VK_STAGE_KINDS);
    watch->stages[i].name = name;
    return i;
}

static void collect_laps(rq_vk_stopwatch *watch)
{
    const rq_vk_gpu *gpu = watch->queue->gpu;
    uint64_t ticks[RQ_VK_LAPS][2];
    rq_vk_wait(watch->queue);
    if (watch->lap_count && watch->queue->failure.status == RQ_OK &&
        gpu->GetQueryPoolResults(gpu->device, watch->timestamps, 0, 2 * watch->lap_count,
                                 sizeof ticks, ticks, sizeof **ticks,
                                 VK_QUERY_RESULT_64_BIT | VK_QUERY_RESULT_WAIT_BIT) == VK_SUCCESS)
        for (int i = 0; i < watch->lap_count; i++)
            watch->stages[watch->laps[i]].seconds +=
                gpu->tick_seconds * (double)((ticks[i][1] - ticks[i][0]) & gpu->tick_mask);
    watch->lap_count = 0;
}

static void stamp(const rq_vk_stopwatch *watch, int query)
{
    const rq_vk_gpu *gpu = watch->queue->gpu;
    VkCommandBuffer commands = rq_vk_commands(watch->queue);
    if (commands && query == 0)
        gpu->CmdResetQueryPool(commands, watch->timestamps, 0, 2 * RQ_VK_LAPS);
    if (commands)
        gpu->CmdWriteTimestamp(commands, VK_PIPELINE_STAGE_BOTTOM_OF_PIPE_BIT, watch->timestamps,
                               query);
}

void rq_vk_lap_begin(rq_vk_stopwatch *watch, const char *name)
{
    if (!watch->timestamps)
        return;
    if (watch->lap_count == RQ_VK_LAPS)
        collect_laps(watch);
    watch->laps[watch->lap_count] = find_stage(watch, name);
    stamp(watch, 2 * watch->lap_count);
}

void rq_vk_lap_end(rq_vk_stopwatch *watch)
{
    if (watch->timestamps)
        stamp(watch, 2 * watch->lap_count++ + 1);
}

void rq_vk_lap_count(rq_vk_stopwatch *watch, double bytes, double flops)
{
    rq_stage_time *stage = &watch->stages[watch->laps[watch->lap_count]];
    stage->bytes += bytes;
    stage->flops += flops;
}

void rq_vk_stopwatch_add(rq_vk_stopwatch *watch, const char *name, double seconds)
{
    watch->stages[find_stage(watch, name)].seconds += seconds;
}

int rq_vk_stopwatch_read(rq_vk_stopwatch *watch, rq_stage_time *out, int capacity)
{
    if (!watch->timestamps)
        return 0;
    collect_laps(watch);
    int count = 0;
    for (; count < capacity && watch->stages[count].name; count++)
        out[count] = watch->stages[count];
    return count;
}
