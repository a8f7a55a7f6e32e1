/* The device's memory, which shaders know only by address. */
#ifndef RQ_BACKEND_VULKAN_RUNTIME_MEMORY_H
#define RQ_BACKEND_VULKAN_RUNTIME_MEMORY_H

#include "backend/vulkan/runtime/gpu.h"

typedef VkDeviceAddress rq_vk_address;

/* One allocation, and a buffer that covers it. */
typedef struct {
    VkBuffer buffer;
    VkDeviceMemory memory;
    rq_vk_address address;
    size_t size;
    uint8_t *mapped; /* only if it is the host's */
} rq_vk_slab;

/* Allocates slab->size bytes. Even if it fails, the slab must be freed. */
rq_status rq_vk_slab_allocate(rq_vk_slab *slab, rq_vk_gpu *gpu, bool on_host, rq_error *err);
void rq_vk_slab_free(rq_vk_slab *slab, const rq_vk_gpu *gpu);

enum { RQ_VK_MAX_SLABS = 4096 }; /* the fewest allocations that a driver may allow */

/* Slabs cut into pieces. The same calls first measure them, then hand them out, so no slab has
 * room to spare. Zero it to start measuring. */
typedef struct {
    rq_vk_slab slabs[RQ_VK_MAX_SLABS];
    int count;    /* of slabs, once they are allocated */
    int current;  /* the slab that is being cut */
    size_t used;  /* of that one */
    size_t total; /* taken from all */
} rq_vk_arena;

/* A piece lies within one slab. It is 0 if it is empty, or the arena is being measured. */
rq_vk_address rq_vk_take(rq_vk_arena *arena, size_t count, size_t each);
/* Allocates what has been taken so far, and starts again from the beginning. */
rq_status rq_vk_arena_allocate(rq_vk_arena *arena, rq_vk_gpu *gpu, rq_error *err);
void rq_vk_arena_free(rq_vk_arena *arena, const rq_vk_gpu *gpu);
const rq_vk_slab *rq_vk_slab_of(const rq_vk_arena *arena, rq_vk_address address);

#endif
