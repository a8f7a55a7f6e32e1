#include "backend/vulkan/runtime/memory.h"

#include <assert.h>

enum { SLAB_BYTES = 1 << 30, ALIGNMENT = 128, NO_TYPE = -1 };

/* Drivers list the faster of two types first. */
static int find_type(const rq_vk_gpu *gpu, const VkMemoryRequirements *needs,
                     VkMemoryPropertyFlags flags)
{
    for (uint32_t i = 0; i < gpu->memory.memoryTypeCount; i++) {
        const VkMemoryType type = gpu->memory.memoryTypes[i];
        if (needs->memoryTypeBits >> i & 1 && (type.propertyFlags & flags) == flags &&
            gpu->heap_room[type.heapIndex] >= needs->size)
            return (int)i;
    }
    return NO_TYPE;
}

/* Unified memory may come as two heaps, and only one of them is called the device's. */
static int choose_type(const rq_vk_gpu *gpu, const VkMemoryRequirements *needs, bool on_host)
{
    const VkMemoryPropertyFlags mappable =
        VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
    const int best = find_type(gpu, needs,
                               on_host ? mappable | VK_MEMORY_PROPERTY_HOST_CACHED_BIT
                                       : VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
    return best == NO_TYPE && (on_host || gpu->info.unified) ? find_type(gpu, needs, mappable)
                                                             : best;
}

rq_status rq_vk_slab_allocate(rq_vk_slab *slab, rq_vk_gpu *gpu, bool on_host, rq_error *err)
{
    static const char ACTION[] = "allocate memory";
    if (slab->size > gpu->largest_buffer)
        return rq_fail(err, RQ_ERR_MEMORY,
                       "one buffer needs %zu MiB, and the Vulkan driver allows %zu; lower --batch, "
                       "or use a smaller model file",
                       slab->size >> 20, gpu->largest_buffer >> 20);
    const VkBufferCreateInfo buffer = {
        VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, .size = slab->size,
        .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
                 VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
    RQ_TRY(rq_vk_check(gpu->CreateBuffer(gpu->device, &buffer, NULL, &slab->buffer), ACTION, err));
    VkMemoryRequirements needs;
    gpu->GetBufferMemoryRequirements(gpu->device, slab->buffer, &needs);
    const int type = choose_type(gpu, &needs, on_host);
    if (type == NO_TYPE)
        return rq_vk_check(on_host ? VK_ERROR_OUT_OF_HOST_MEMORY : VK_ERROR_OUT_OF_DEVICE_MEMORY,
                           ACTION, err);

    const VkMemoryAllocateFlagsInfo flags = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                             .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
    const VkMemoryAllocateInfo memory = {VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &flags, needs.size,
                                         type};
    VkDeviceMemory allocated;
    RQ_TRY(rq_vk_check(gpu->AllocateMemory(gpu->device, &memory, NULL, &allocated), ACTION, err));
    slab->memory = allocated;
    gpu->heap_room[gpu->memory.memoryTypes[type].heapIndex] -= needs.size;
    RQ_TRY(
        rq_vk_check(gpu->BindBufferMemory(gpu->device, slab->buffer, allocated, 0), ACTION, err));
    slab->address = gpu->GetBufferDeviceAddress(
        gpu->device, &(VkBufferDeviceAddressInfo){VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                                  .buffer = slab->buffer});
    if (!on_host)
        return RQ_OK;
    return rq_vk_check(
        gpu->MapMemory(gpu->device, allocated, 0, VK_WHOLE_SIZE, 0, (void **)&slab->mapped), ACTION,
        err);
}

void rq_vk_slab_free(rq_vk_slab *slab, const rq_vk_gpu *gpu)
{
    if (slab->buffer)
        gpu->DestroyBuffer(gpu->device, slab->buffer, NULL);
    if (slab->memory)
        gpu->FreeMemory(gpu->device, slab->memory, NULL);
}

/* A piece that is larger than a usual slab gets one of its own. */
rq_vk_address rq_vk_take(rq_vk_arena *arena, size_t count, size_t each)
{
    const size_t size = RQ_ROUND_UP(count * each, ALIGNMENT);
    if (!size)
        return 0;
    if (arena->used && arena->used + size > SLAB_BYTES && arena->current + 1 < RQ_VK_MAX_SLABS) {
        arena->current++;
        arena->used = 0;
    }
    rq_vk_slab *slab = &arena->slabs[arena->current];
    arena->used += size;
    arena->total += size;
    if (arena->count)
        return slab->address + arena->used - size;
    slab->size = arena->used;
    return 0;
}

rq_status rq_vk_arena_allocate(rq_vk_arena *arena, rq_vk_gpu *gpu, rq_error *err)
{
    arena->count = arena->current + 1;
    arena->current = 0;
    arena->used = arena->total = 0;
    for (int i = 0; i < arena->count; i++)
        RQ_TRY(rq_vk_slab_allocate(&arena->slabs[i], gpu, false, err));
    return RQ_OK;
}

void rq_vk_arena_free(rq_vk_arena *arena, const rq_vk_gpu *gpu)
{
    for (int i = 0; i < arena->count; i++)
        rq_vk_slab_free(&arena->slabs[i], gpu);
}

const rq_vk_slab *rq_vk_slab_of(const rq_vk_arena *arena, rq_vk_address address)
{
    const rq_vk_slab *slab = arena->slabs;
    for (; address - slab->address >= slab->size; slab++)
        assert(slab + 1 < arena->slabs + arena->count);
    return slab;
}
