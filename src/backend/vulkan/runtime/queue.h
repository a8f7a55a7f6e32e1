/* Work for the device, in order: copies, and *stages* of shaders that may run side by side.
 *
 * Calls only enqueue, though they wait when a buffer is full. The first failure is kept, and from
 * then on nothing runs. */
#ifndef RQ_BACKEND_VULKAN_RUNTIME_QUEUE_H
#define RQ_BACKEND_VULKAN_RUNTIME_QUEUE_H

#include "backend/vulkan/runtime/memory.h"
#include "backend/vulkan/runtime/pipelines.h"

enum {
    RQ_VK_STAGING_BYTES = 64 << 20, /* on the host; all that crosses passes through it */
    RQ_VK_PIECE_BYTES = RQ_VK_STAGING_BYTES / 4,
    RQ_VK_IN_FLIGHT = 16, /* submissions */
    RQ_VK_RECORDINGS = 64,
    RQ_VK_READS = 256,
};

typedef struct {
    void *to;
    const void *from;
    size_t size;
} rq_vk_read;

typedef struct {
    rq_vk_gpu *gpu;
    const rq_vk_arena *arena; /* has every address that is copied to or from */
    rq_vk_pipelines pipelines;
    rq_error failure;

    VkCommandPool pool;
    VkCommandBuffer buffers[RQ_VK_IN_FLIGHT]; /* used in turn */
    VkFence fences[RQ_VK_IN_FLIGHT];
    uint64_t submitted, completed;
    bool open; /* the next buffer has commands */

    VkCommandBuffer recordings[RQ_VK_RECORDINGS];
    int keys[RQ_VK_RECORDINGS];
    int recorded;              /* how many have ever been made; the oldest gives way */
    VkCommandBuffer recording; /* takes the commands for now, if set */

    rq_vk_slab staging; /* starts with the alarm */
    size_t staged;
    rq_vk_read reads[RQ_VK_READS]; /* out of staging, once the device is done */
    int read_count;
} rq_vk_queue;

/* Even if it fails, the queue must be closed. */
rq_status rq_vk_queue_open(rq_vk_queue *out, rq_vk_gpu *gpu, const rq_vk_arena *arena,
                           rq_error *err);
void rq_vk_queue_close(rq_vk_queue *queue);

/* Where the next command goes, or NULL after a failure. */
VkCommandBuffer rq_vk_commands(rq_vk_queue *queue);

typedef struct {
    int x, y, z; /* workgroups */
} rq_vk_grid;

void rq_vk_dispatch(rq_vk_queue *queue, rq_vk_kernel kernel, rq_vk_grid grid, const void *args,
                    size_t size);
/* What comes next sees all that came before. */
void rq_vk_barrier(rq_vk_queue *queue);
/* Starts what has been enqueued. */
void rq_vk_submit(rq_vk_queue *queue);
void rq_vk_wait(rq_vk_queue *queue);

/* Each copy is a stage of its own. */
void rq_vk_copy(rq_vk_queue *queue, rq_vk_address to, rq_vk_address from, size_t size);
void rq_vk_upload(rq_vk_queue *queue, rq_vk_address to, const void *from, size_t size);
/* `to` is filled by the next wait. */
void rq_vk_download(rq_vk_queue *queue, void *to, rq_vk_address from, size_t size);
/* An upload of at most RQ_VK_PIECE_BYTES. The caller fills them in before it next uses the queue.
 */
void *rq_vk_send(rq_vk_queue *queue, rq_vk_address to, size_t size);

/* A word that shaders may set; and after a wait, whether one has since this was last asked. */
rq_vk_address rq_vk_alarm(const rq_vk_queue *queue);
bool rq_vk_take_alarm(rq_vk_queue *queue);

/* Recordings are known by a key that is not 0. Unless that one exists (true), the commands from
 * here to rq_vk_end_recording() become it, and do not run. They must not upload, download or
 * submit. */
bool rq_vk_begin_recording(rq_vk_queue *queue, int key);
void rq_vk_end_recording(rq_vk_queue *queue);
/* Starts what has been enqueued, and then a recording. */
void rq_vk_replay(rq_vk_queue *queue, int key);

#endif
