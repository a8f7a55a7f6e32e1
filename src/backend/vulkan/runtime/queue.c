#include "backend/vulkan/runtime/queue.h"

#include <assert.h>
#include <string.h>

enum { ALIGNMENT = 128, ALARM_BYTES = ALIGNMENT };

static bool has_failed(const rq_vk_queue *queue)
{
    return queue->failure.status != RQ_OK;
}

static bool succeeds(rq_vk_queue *queue, VkResult result)
{
    return !has_failed(queue) && rq_vk_check(result, "run the model", &queue->failure) == RQ_OK;
}

static VkResult allocate_buffers(const rq_vk_queue *queue, VkCommandBuffer *out, int count)
{
    const VkCommandBufferAllocateInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO, NULL,
                                              queue->pool, VK_COMMAND_BUFFER_LEVEL_PRIMARY, count};
    return queue->gpu->AllocateCommandBuffers(queue->gpu->device, &info, out);
}

rq_status rq_vk_queue_open(rq_vk_queue *out, rq_vk_gpu *gpu, const rq_vk_arena *arena,
                           rq_error *err)
{
    static const char ACTION[] = "make a queue";
    *out = (rq_vk_queue){gpu, arena, .staging.size = RQ_VK_STAGING_BYTES, .staged = ALARM_BYTES};
    const VkCommandPoolCreateInfo pool = {VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO, NULL,
                                          VK_COMMAND_POOL_CREATE_RESET_COMMAND_BUFFER_BIT,
                                          gpu->family};
    RQ_TRY(rq_vk_check(gpu->CreateCommandPool(gpu->device, &pool, NULL, &out->pool), ACTION, err));
    RQ_TRY(rq_vk_check(allocate_buffers(out, out->buffers, RQ_VK_IN_FLIGHT), ACTION, err));
    RQ_TRY(rq_vk_check(allocate_buffers(out, out->recordings, RQ_VK_RECORDINGS), ACTION, err));
    const VkFenceCreateInfo fence = {.sType = VK_STRUCTURE_TYPE_FENCE_CREATE_INFO};
    for (int i = 0; i < RQ_VK_IN_FLIGHT; i++)
        RQ_TRY(
            rq_vk_check(gpu->CreateFence(gpu->device, &fence, NULL, &out->fences[i]), ACTION, err));
    RQ_TRY(rq_vk_slab_allocate(&out->staging, gpu, true, err));
    memset(out->staging.mapped, 0, ALARM_BYTES);
    return RQ_OK;
}

void rq_vk_queue_close(rq_vk_queue *queue)
{
    const rq_vk_gpu *gpu = queue->gpu;
    if (!gpu)
        return;
    gpu->DeviceWaitIdle(gpu->device);
    gpu->DestroyCommandPool(gpu->device, queue->pool, NULL);
    for (int i = 0; i < RQ_VK_IN_FLIGHT; i++)
        gpu->DestroyFence(gpu->device, queue->fences[i], NULL);
    rq_vk_pipelines_free(&queue->pipelines, gpu);
    rq_vk_slab_free(&queue->staging, gpu);
}

/* ---- Submitting ---- */

static void wait_until_in_flight(rq_vk_queue *queue, uint64_t most)
{
    const rq_vk_gpu *gpu = queue->gpu;
    while (!has_failed(queue) && queue->submitted - queue->completed > most) {
        const VkFence *fence = &queue->fences[queue->completed++ % RQ_VK_IN_FLIGHT];
        if (succeeds(queue, gpu->WaitForFences(gpu->device, 1, fence, VK_TRUE, UINT64_MAX)))
            succeeds(queue, gpu->ResetFences(gpu->device, 1, fence));
    }
}

static bool begin_buffer(rq_vk_queue *queue, VkCommandBuffer buffer,
                         VkCommandBufferUsageFlags usage)
{
    const VkCommandBufferBeginInfo info = {VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                           .flags = usage};
    return !has_failed(queue) && succeeds(queue, queue->gpu->BeginCommandBuffer(buffer, &info));
}

VkCommandBuffer rq_vk_commands(rq_vk_queue *queue)
{
    VkCommandBuffer next = queue->buffers[queue->submitted % RQ_VK_IN_FLIGHT];
    if (!queue->recording && !queue->open) {
        wait_until_in_flight(queue, RQ_VK_IN_FLIGHT - 1);
        queue->open = begin_buffer(queue, next, VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT);
    }
    if (has_failed(queue))
        return NULL;
    return queue->recording ? queue->recording : next;
}

static void submit_with(rq_vk_queue *queue, VkCommandBuffer recording)
{
    assert(!queue->recording);
    const VkCommandBuffer buffers[] = {rq_vk_commands(queue), recording};
    queue->open = false;
    if (!buffers[0] || !succeeds(queue, queue->gpu->EndCommandBuffer(buffers[0])))
        return;
    const VkSubmitInfo info = {VK_STRUCTURE_TYPE_SUBMIT_INFO,
                               .commandBufferCount = recording ? 2 : 1, .pCommandBuffers = buffers};
    VkFence fence = queue->fences[queue->submitted++ % RQ_VK_IN_FLIGHT];
    succeeds(queue, queue->gpu->QueueSubmit(queue->gpu->queue, 1, &info, fence));
}

void rq_vk_submit(rq_vk_queue *queue)
{
    if (queue->open)
        submit_with(queue, NULL);
}

void rq_vk_wait(rq_vk_queue *queue)
{
    if (queue->open || queue->submitted > queue->completed) {
        VkCommandBuffer commands = rq_vk_commands(queue);
        const VkMemoryBarrier to_host = {VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL,
                                         VK_ACCESS_MEMORY_WRITE_BIT, VK_ACCESS_HOST_READ_BIT};
        if (commands)
            queue->gpu->CmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                                           VK_PIPELINE_STAGE_HOST_BIT, 0, 1, &to_host, 0, NULL, 0,
                                           NULL);
        rq_vk_submit(queue);
    }
    wait_until_in_flight(queue, 0);
    for (const rq_vk_read *read = queue->reads; read < queue->reads + queue->read_count; read++)
        memcpy(read->to, read->from, read->size);
    queue->read_count = 0;
    queue->staged = ALARM_BYTES;
}

/* ---- Shaders ---- */

void rq_vk_dispatch(rq_vk_queue *queue, rq_vk_kernel kernel, rq_vk_grid grid, const void *args,
                    size_t size)
{
    const rq_vk_gpu *gpu = queue->gpu;
    VkCommandBuffer commands = rq_vk_commands(queue);
    VkPipeline pipeline;
    assert(size <= RQ_VK_ARGUMENT_BYTES);
    if (!commands ||
        rq_vk_pipeline_for(&pipeline, &queue->pipelines, gpu, kernel, &queue->failure) != RQ_OK)
        return;
    gpu->CmdBindPipeline(commands, VK_PIPELINE_BIND_POINT_COMPUTE, pipeline);
    gpu->CmdPushConstants(commands, queue->pipelines.layout, VK_SHADER_STAGE_COMPUTE_BIT, 0, size,
                          args);
    gpu->CmdDispatch(commands, grid.x, grid.y, grid.z);
}

/* To wait for copies costs some drivers more, so those do it themselves. */
static void barrier_between(rq_vk_queue *queue, VkPipelineStageFlags before,
                            VkPipelineStageFlags after)
{
    const bool shaders_alone = (before | after) == VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT;
    const VkMemoryBarrier barrier = {
        VK_STRUCTURE_TYPE_MEMORY_BARRIER, NULL,
        shaders_alone ? VK_ACCESS_SHADER_WRITE_BIT : VK_ACCESS_MEMORY_WRITE_BIT,
        shaders_alone ? VK_ACCESS_SHADER_READ_BIT | VK_ACCESS_SHADER_WRITE_BIT
                      : VK_ACCESS_MEMORY_READ_BIT | VK_ACCESS_MEMORY_WRITE_BIT};
    VkCommandBuffer commands = rq_vk_commands(queue);
    if (commands)
        queue->gpu->CmdPipelineBarrier(commands, before, after, 0, 1, &barrier, 0, NULL, 0, NULL);
}

void rq_vk_barrier(rq_vk_queue *queue)
{
    barrier_between(queue, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT,
                    VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
}

rq_vk_address rq_vk_alarm(const rq_vk_queue *queue)
{
    return queue->staging.address;
}

bool rq_vk_take_alarm(rq_vk_queue *queue)
{
    const bool raised = queue->staging.mapped[0];
    queue->staging.mapped[0] = 0;
    return raised;
}

/* ---- Copies ---- */

static const rq_vk_slab *slab_of(const rq_vk_queue *queue, rq_vk_address address)
{
    const bool staged = address - queue->staging.address < queue->staging.size;
    return staged ? &queue->staging : rq_vk_slab_of(queue->arena, address);
}

void rq_vk_copy(rq_vk_queue *queue, rq_vk_address to, rq_vk_address from, size_t size)
{
    if (!size || to == from)
        return;
    const rq_vk_slab *source = slab_of(queue, from), *target = slab_of(queue, to);
    const VkBufferCopy region = {from - source->address, to - target->address, size};
    barrier_between(queue, VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT, VK_PIPELINE_STAGE_TRANSFER_BIT);
    VkCommandBuffer commands = rq_vk_commands(queue);
    if (commands)
        queue->gpu->CmdCopyBuffer(commands, source->buffer, target->buffer, 1, &region);
    barrier_between(queue, VK_PIPELINE_STAGE_TRANSFER_BIT,
                    VK_PIPELINE_STAGE_TRANSFER_BIT | VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT);
}

/* Returns an offset into staging, which is used once between two waits. */
static size_t stage(rq_vk_queue *queue, size_t size)
{
    assert(size <= RQ_VK_PIECE_BYTES && !queue->recording);
    if (queue->staged + size > queue->staging.size || queue->read_count == RQ_VK_READS)
        rq_vk_wait(queue);
    const size_t at = queue->staged;
    queue->staged += RQ_ROUND_UP(size, ALIGNMENT);
    return at;
}

void *rq_vk_send(rq_vk_queue *queue, rq_vk_address to, size_t size)
{
    const size_t at = stage(queue, size);
    rq_vk_copy(queue, to, queue->staging.address + at, size);
    return queue->staging.mapped + at;
}

void rq_vk_upload(rq_vk_queue *queue, rq_vk_address to, const void *from, size_t size)
{
    for (size_t done = 0; done < size; done += RQ_VK_PIECE_BYTES) {
        const size_t piece = RQ_MIN(size - done, RQ_VK_PIECE_BYTES);
        memcpy(rq_vk_send(queue, to + done, piece), (const uint8_t *)from + done, piece);
    }
}

void rq_vk_download(rq_vk_queue *queue, void *to, rq_vk_address from, size_t size)
{
    for (size_t done = 0; done < size; done += RQ_VK_PIECE_BYTES) {
        const size_t piece = RQ_MIN(size - done, RQ_VK_PIECE_BYTES), at = stage(queue, piece);
        rq_vk_copy(queue, queue->staging.address + at, from + done, piece);
        queue->reads[queue->read_count++] =
            (rq_vk_read){(uint8_t *)to + done, queue->staging.mapped + at, piece};
    }
}

/* ---- Recordings ---- */

static VkCommandBuffer find_recording(const rq_vk_queue *queue, int key)
{
    for (int i = 0; i < RQ_VK_RECORDINGS; i++)
        if (queue->keys[i] == key)
            return queue->recordings[i];
    return NULL;
}

bool rq_vk_begin_recording(rq_vk_queue *queue, int key)
{
    if (find_recording(queue, key))
        return true;
    const int slot = queue->recorded++ % RQ_VK_RECORDINGS;
    if (queue->keys[slot]) /* it may still be running */
        rq_vk_wait(queue);
    queue->keys[slot] = key;
    queue->recording = queue->recordings[slot];
    begin_buffer(queue, queue->recording, VK_COMMAND_BUFFER_USAGE_SIMULTANEOUS_USE_BIT);
    return false;
}

void rq_vk_end_recording(rq_vk_queue *queue)
{
    if (queue->recording && !has_failed(queue))
        succeeds(queue, queue->gpu->EndCommandBuffer(queue->recording));
    queue->recording = NULL;
}

void rq_vk_replay(rq_vk_queue *queue, int key)
{
    submit_with(queue, find_recording(queue, key));
}
