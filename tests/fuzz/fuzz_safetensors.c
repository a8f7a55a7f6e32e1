/* The safetensors reader, and the binding of its tensors to a small model's weights. */
#include <stdlib.h>

#include "format/safetensors.h"
#include "model/arch_v4.h"
#include "model/contents.h"

static void check_inside(const rq_tensor *tensor, rq_mapping file)
{
    const size_t scales = rq_tensor_scale_bytes(tensor);
    const uint8_t *end = file.data + file.size;
    if (tensor->data && (size_t)(end - tensor->data) < rq_tensor_bytes(tensor) - scales)
        abort();
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const rq_config config = {.shape = {.vocab = 2,
                                               .width = 32,
                                               .heads = 1,
                                               .q_rank = 32,
                                               .groups = 1,
                                               .group_rank = 32,
                                               .index_heads = 1,
                                               .experts = 2,
                                               .experts_used = 1,
                                               .expert_width = 2},
                                     .layers = 1,
                                     .hash_layers = 1,
                                     .ratios = {RQ_V4_SPARSE_RATIO}};
    const rq_mapping file = {data, size};
    rq_model *model = calloc(1, sizeof *model);
    rq_error err;
    if (rq_safetensors_parse(&model->catalog, file, "f", NULL, NULL, &err) == RQ_OK &&
        rq_standardise_names(&model->catalog, RQ_NAMING_OFFICIAL, "f", &err) == RQ_OK &&
        rq_network_lay_out(&model->network, &model->weights, &config, &err) == RQ_OK) {
        rq_bind_weights(&model->weights, &config.shape, &model->catalog, RQ_NAMING_OFFICIAL, "f",
                        &err);
        for (int w = 0; w < model->weights.count; w++)
            for (int m = 0; m < model->weights.items[w].count; m++)
                check_inside(rq_weight_matrix(&model->weights.items[w], m), file);
    }
    rq_model_close(model);
    return 0;
}
