/* Shaders, compiled by the driver when they are first used. */
#ifndef RQ_BACKEND_VULKAN_RUNTIME_PIPELINES_H
#define RQ_BACKEND_VULKAN_RUNTIME_PIPELINES_H

#include "backend/vulkan/runtime/gpu.h"

enum { RQ_VK_ARGUMENT_BYTES = 128 }; /* the push constants that every driver has */

/* SPIR-V. cmake/vulkan.cmake defines rq_vk_NAME_shader for each NAME.comp. */
typedef struct {
    const uint32_t *code;
    size_t size;
} rq_vk_shader;

typedef struct {
    const rq_vk_shader *shader;
    int threads;      /* in a workgroup: whole subgroups */
    int constants[7]; /* the shader's own specialisation constants */
} rq_vk_kernel;

typedef struct {
    rq_vk_kernel kernel;
    VkPipeline handle;
} rq_vk_pipeline;

/* Zero it to start. */
typedef struct {
    VkPipelineLayout layout; /* of them all, since none has descriptors */
    rq_vk_pipeline *made;
    size_t count;
} rq_vk_pipelines;

rq_status rq_vk_pipeline_for(VkPipeline *out, rq_vk_pipelines *pipelines, const rq_vk_gpu *gpu,
                             rq_vk_kernel kernel, rq_error *err);
void rq_vk_pipelines_free(rq_vk_pipelines *pipelines, const rq_vk_gpu *gpu);

#endif
