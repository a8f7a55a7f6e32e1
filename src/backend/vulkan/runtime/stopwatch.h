/* The time that the device spends on each kind of stage, from its timestamps. */
#ifndef RQ_BACKEND_VULKAN_RUNTIME_STOPWATCH_H
#define RQ_BACKEND_VULKAN_RUNTIME_STOPWATCH_H

#include "backend/vulkan/runtime/queue.h"

enum { RQ_VK_LAPS = 2048, RQ_VK_STAGE_KINDS = 32 };

/* One that is all zeros does nothing. */
typedef struct {
    rq_vk_queue *queue;
    VkQueryPool timestamps;
    rq_stage_time stages[RQ_VK_STAGE_KINDS];
    uint8_t laps[RQ_VK_LAPS]; /* the stage of each pair of timestamps that has not been read */
    int lap_count;
} rq_vk_stopwatch;

rq_status rq_vk_stopwatch_open(rq_vk_stopwatch *out, rq_vk_queue *queue, rq_error *err);
void rq_vk_stopwatch_close(rq_vk_stopwatch *watch);

void rq_vk_stopwatch_clear(rq_vk_stopwatch *watch);
/* Around what is enqueued for a stage. It is known by the address of its name. */
void rq_vk_lap_begin(rq_vk_stopwatch *watch, const char *name);
void rq_vk_lap_end(rq_vk_stopwatch *watch);
/* What the stage in hand must read and compute. */
void rq_vk_lap_count(rq_vk_stopwatch *watch, double bytes, double flops);
/* For a stage that the host ran. */
void rq_vk_stopwatch_add(rq_vk_stopwatch *watch, const char *name, double seconds);
/* Waits, and returns how many stages it wrote. */
int rq_vk_stopwatch_read(rq_vk_stopwatch *watch, rq_stage_time *out, int capacity);

#endif
