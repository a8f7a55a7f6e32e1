/* Finding a Vulkan device and opening it. The loader is opened at run time, so the program starts
 * on a machine that has none. */
#ifndef RQ_BACKEND_VULKAN_RUNTIME_GPU_H
#define RQ_BACKEND_VULKAN_RUNTIME_GPU_H

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include "backend/backend.h"

// clang-format off
#define RQ_VK_FUNCTIONS(X) \
    X(GetInstanceProcAddr) \
    X(EnumeratePhysicalDevices) X(EnumerateDeviceExtensionProperties) \
    X(GetPhysicalDeviceProperties) X(GetPhysicalDeviceProperties2) X(GetPhysicalDeviceFeatures2) \
    X(GetPhysicalDeviceMemoryProperties2) X(GetPhysicalDeviceQueueFamilyProperties) \
    X(CreateDevice) X(DestroyDevice) X(GetDeviceQueue) X(DeviceWaitIdle) X(QueueSubmit) \
    X(CreateBuffer) X(DestroyBuffer) X(GetBufferMemoryRequirements) X(GetBufferDeviceAddress) \
    X(AllocateMemory) X(FreeMemory) X(BindBufferMemory) X(MapMemory) \
    X(CreateShaderModule) X(DestroyShaderModule) X(CreatePipelineLayout) X(DestroyPipelineLayout) \
    X(CreateComputePipelines) X(DestroyPipeline) \
    X(CreateCommandPool) X(DestroyCommandPool) X(AllocateCommandBuffers) \
    X(BeginCommandBuffer) X(EndCommandBuffer) \
    X(CreateFence) X(DestroyFence) X(WaitForFences) X(ResetFences) \
    X(CreateQueryPool) X(DestroyQueryPool) X(GetQueryPoolResults) \
    X(CmdBindPipeline) X(CmdPushConstants) X(CmdDispatch) X(CmdPipelineBarrier) X(CmdCopyBuffer) \
    X(CmdResetQueryPool) X(CmdWriteTimestamp)
// clang-format on

typedef struct {
    void *loader;
#define RQ_VK_MEMBER(name) PFN_vk##name name;
    RQ_VK_FUNCTIONS(RQ_VK_MEMBER)
#undef RQ_VK_MEMBER
    VkInstance instance;
    VkPhysicalDevice physical;
    uint32_t family; /* of queues */
    rq_device_info info;
    bool ample_shared;     /* a workgroup may have 48 KB of shared memory, not only 32 */
    int lanes;             /* in a subgroup */
    bool integer_dots;     /* are worth using */
    int matrix_side;       /* of the cooperative matrices to use; 0 if there are none */
    size_t largest_buffer; /* in bytes */
    double tick_seconds;   /* of a timestamp; 0 if it has none */
    uint64_t tick_mask;
    VkPhysicalDeviceMemoryProperties memory;
    size_t heap_room[VK_MAX_MEMORY_HEAPS];

    VkDevice device; /* these two after rq_vk_gpu_start() */
    VkQueue queue;
} rq_vk_gpu;

/* Devices are numbered from the likeliest to be fast, so software drivers come last. Fails, saying
 * why, if that one cannot be used. */
rq_status rq_vk_gpu_find(rq_vk_gpu *out, int number, rq_error *err);
/* Opens the device that was found, until it is closed. */
rq_status rq_vk_gpu_start(rq_vk_gpu *gpu, rq_error *err);
void rq_vk_gpu_close(rq_vk_gpu *gpu);

/* RQ_OK for success, and otherwise "Vulkan could not <action>: <cause>". */
rq_status rq_vk_check(VkResult result, const char *action, rq_error *err);

#endif
