#include "backend/vulkan/runtime/pipelines.h"

#include <stdlib.h>
#include <string.h>

#include "base/os.h"

static const char ACTION[] = "compile a shader";

static rq_status make_layout(rq_vk_pipelines *pipelines, const rq_vk_gpu *gpu, rq_error *err)
{
    const VkPushConstantRange range = {VK_SHADER_STAGE_COMPUTE_BIT, 0, RQ_VK_ARGUMENT_BYTES};
    const VkPipelineLayoutCreateInfo info = {VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                             .pushConstantRangeCount = 1,
                                             .pPushConstantRanges = &range};
    return rq_vk_check(gpu->CreatePipelineLayout(gpu->device, &info, NULL, &pipelines->layout),
                       ACTION, err);
}

/* The constants are in the order that the shaders number them. */
static rq_status compile(VkPipeline *out, VkPipelineLayout layout, const rq_vk_gpu *gpu,
                         rq_vk_kernel kernel, rq_error *err)
{
    enum { COMMON = 3 };
    int values[COMMON + RQ_COUNT(kernel.constants) + 1] = {kernel.threads, kernel.threads,
                                                           gpu->lanes};
    memcpy(values + COMMON, kernel.constants, sizeof kernel.constants);
    values[RQ_COUNT(values) - 1] = gpu->matrix_side;
    VkSpecializationMapEntry entries[RQ_COUNT(values)];
    for (uint32_t i = 0; i < RQ_COUNT(values); i++)
        entries[i] = (VkSpecializationMapEntry){i, i * sizeof *values, sizeof *values};
    const VkSpecializationInfo constants = {RQ_COUNT(values), entries, sizeof values, values};

    const VkShaderModuleCreateInfo source = {VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                             .codeSize = kernel.shader->size,
                                             .pCode = kernel.shader->code};
    VkShaderModule module;
    RQ_TRY(rq_vk_check(gpu->CreateShaderModule(gpu->device, &source, NULL, &module), ACTION, err));
    const VkComputePipelineCreateInfo info = {
        VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
        .stage = {VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO, NULL,
                  VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                  VK_SHADER_STAGE_COMPUTE_BIT, module, "main", &constants},
        .layout = layout};
    const VkResult result =
        gpu->CreateComputePipelines(gpu->device, VK_NULL_HANDLE, 1, &info, NULL, out);
    gpu->DestroyShaderModule(gpu->device, module, NULL);
    return rq_vk_check(result, ACTION, err);
}

static bool is_same(const rq_vk_kernel *a, const rq_vk_kernel *b)
{
    return a->shader == b->shader && a->threads == b->threads &&
           memcmp(a->constants, b->constants, sizeof a->constants) == 0;
}

rq_status rq_vk_pipeline_for(VkPipeline *out, rq_vk_pipelines *pipelines, const rq_vk_gpu *gpu,
                             rq_vk_kernel kernel, rq_error *err)
{
    for (size_t i = 0; i < pipelines->count; i++)
        if (is_same(&pipelines->made[i].kernel, &kernel)) {
            *out = pipelines->made[i].handle;
            return RQ_OK;
        }
    if (!pipelines->layout)
        RQ_TRY(make_layout(pipelines, gpu, err));
    rq_vk_pipeline *made = rq_resize_array(pipelines->made, pipelines->count + 1, sizeof *made);
    if (!made)
        return rq_fail_memory(err);
    pipelines->made = made;
    RQ_TRY(compile(out, pipelines->layout, gpu, kernel, err));
    made[pipelines->count++] = (rq_vk_pipeline){kernel, *out};
    return RQ_OK;
}

void rq_vk_pipelines_free(rq_vk_pipelines *pipelines, const rq_vk_gpu *gpu)
{
    for (size_t i = 0; i < pipelines->count; i++)
        gpu->DestroyPipeline(gpu->device, pipelines->made[i].handle, NULL);
    if (pipelines->layout)
        gpu->DestroyPipelineLayout(gpu->device, pipelines->layout, NULL);
    free(pipelines->made);
}
