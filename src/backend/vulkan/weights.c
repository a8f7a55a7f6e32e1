/* The weights' copy on the device. They keep the file's codes and order, and only the few bytes of
 * each block that would spoil the alignment of the rest are moved apart. */
#include "backend/cpu/experts.h"
#include "backend/magnitude.h"
#include "backend/vulkan/state.h"
#include "base/watch.h"
#include "format/blocks.h"

enum { BLOCKS_AN_ITEM = 4096 };

/* Bytes of a block. shaders/lib/weights.glsl reads what this leaves. */
typedef struct {
    int first, count;
} byte_range;

static const byte_range APART[RQ_TYPE_LIMIT] = {
    [RQ_Q4_0] = {0, 2},    [RQ_Q4_1] = {0, 4},    [RQ_Q5_0] = {0, 6},   [RQ_Q8_0] = {0, 2},
    [RQ_IQ4_NL] = {0, 2},  [RQ_MXFP4] = {0, 1},   [RQ_Q2_K] = {80, 4},  [RQ_Q3_K] = {96, 14},
    [RQ_Q6_K] = {208, 2},  [RQ_IQ2_XXS] = {0, 2}, [RQ_IQ2_XS] = {0, 2}, [RQ_IQ2_S] = {0, 2},
    [RQ_IQ3_XXS] = {0, 2}, [RQ_IQ3_S] = {0, 2},   [RQ_IQ1_S] = {0, 2},
};

typedef struct {
    rq_vk *vk;
    bool loads; /* else it only measures */
    uint64_t done, total;
} weight_loader;

static int shader_type(const rq_tensor *tensor)
{
    return tensor->type == RQ_FP4 && tensor->float_scales ? RQ_VK_FP4_F32 : (int)tensor->type;
}

static size_t block_count(const rq_tensor *tensor)
{
    return (size_t)tensor->rows * tensor->cols / rq_type_describe(tensor->type)->block_values;
}

static size_t scale_bytes(const rq_tensor *tensor)
{
    if (tensor->type == RQ_FP8)
        return sizeof(float) * RQ_CEIL_DIV(tensor->rows, RQ_VK_FP8_TILE) *
               (tensor->cols / RQ_VK_FP8_TILE);
    return rq_tensor_scale_bytes(tensor) + block_count(tensor) * APART[tensor->type].count;
}

/* The same bytes of each of many blocks. */
typedef struct {
    uint8_t *to;
    const uint8_t *from;
    size_t blocks, block_bytes, bytes;
} block_gather;

static void gather_item(void *context, size_t item, int worker)
{
    (void)worker;
    const block_gather *g = context;
    const size_t first = item * BLOCKS_AN_ITEM, end = RQ_MIN(first + BLOCKS_AN_ITEM, g->blocks);
    if (g->bytes == g->block_bytes) {
        memcpy(g->to + first * g->bytes, g->from + first * g->bytes, (end - first) * g->bytes);
        return;
    }
    for (size_t i = first; i < end; i++)
        memcpy(g->to + i * g->bytes, g->from + i * g->block_bytes, g->bytes);
}

static void send_gathered(rq_vk *vk, rq_vk_address to, const rq_tensor *tensor, byte_range range)
{
    const size_t blocks = block_count(tensor), step = RQ_VK_PIECE_BYTES / range.count;
    const size_t block_bytes = rq_type_describe(tensor->type)->block_bytes;
    for (size_t first = 0; first < blocks; first += step) {
        const size_t count = RQ_MIN(step, blocks - first);
        block_gather g = {rq_vk_send(&vk->queue, to + first * range.count, count * range.count),
                          tensor->data + first * block_bytes + range.first, count, block_bytes,
                          range.count};
        rq_pool_for(vk->pool, RQ_CEIL_DIV(count, BLOCKS_AN_ITEM), gather_item, &g);
    }
}

/* Files have squares of several sizes, and two types of scale. All become the smallest, in F32. */
static void send_fp8_scales(rq_vk *vk, rq_vk_address to, const rq_tensor *tensor)
{
    float *scale = rq_vk_send(&vk->queue, to, scale_bytes(tensor));
    for (int row = 0; row < tensor->rows; row += RQ_VK_FP8_TILE)
        for (int col = 0; col < tensor->cols; col += RQ_VK_FP8_TILE)
            *scale++ = rq_tensor_scale(tensor, row, col);
}

static rq_vk_matrix take_matrix(const weight_loader *l, const rq_tensor *tensor)
{
    rq_vk *vk = l->vk;
    const byte_range apart = APART[tensor->type];
    const byte_range rest = {apart.first ? 0 : apart.count,
                             rq_type_describe(tensor->type)->block_bytes - apart.count};
    rq_vk_matrix at;
    at.codes = rq_vk_take(&vk->arena, block_count(tensor), rest.count);
    at.scales = rq_vk_take(&vk->arena, 1, scale_bytes(tensor));
    if (!l->loads)
        return at;
    send_gathered(vk, at.codes, tensor, rest);
    if (apart.count)
        send_gathered(vk, at.scales, tensor, apart);
    else if (tensor->type == RQ_FP8)
        send_fp8_scales(vk, at.scales, tensor);
    else
        rq_vk_upload(&vk->queue, at.scales, tensor->scales, scale_bytes(tensor));
    return at;
}

/* As F32, or if they are experts' numbers, as I32. */
static rq_vk_matrix take_values(const weight_loader *l, const rq_tensor *tensor, rq_use use)
{
    rq_vk *vk = l->vk;
    const size_t row_bytes = sizeof(float) * tensor->cols;
    const int step = (int)(RQ_VK_PIECE_BYTES / row_bytes);
    const rq_vk_address at = rq_vk_take(&vk->arena, tensor->rows, row_bytes);
    for (int first = 0; l->loads && first < tensor->rows; first += step) {
        const int rows = RQ_MIN(step, tensor->rows - first);
        void *out = rq_vk_send(&vk->queue, at + first * row_bytes, rows * row_bytes);
        for (int row = 0; use == RQ_USE_FLOATS && row < rows; row++)
            rq_tensor_row((float *)out + row * tensor->cols, tensor, first + row);
        for (int i = 0; use == RQ_USE_ROUTES && i < rows * tensor->cols; i++)
            ((int32_t *)out)[i] = rq_hashed_pick(tensor, first + i / tensor->cols, i % tensor->cols,
                                                 vk->shape.experts);
    }
    return (rq_vk_matrix){at, 0};
}

/* The host looks up a token's row of these. */
static bool stays_on_host(rq_use use)
{
    return use == RQ_USE_EMBEDDING || use == RQ_USE_TABLE || use == RQ_USE_ON_DISK;
}

/* In unified memory, the file's pages would be a second copy. */
static rq_vk_matrix take_tensor(weight_loader *l, const rq_tensor *tensor, rq_use use)
{
    if (use == RQ_USE_FLOATS || use == RQ_USE_ROUTES)
        return take_values(l, tensor, use);
    const rq_vk_matrix at = take_matrix(l, tensor);
    if (l->loads && l->vk->gpu.info.unified) {
        rq_file_evict(tensor->data, tensor->rows * rq_tensor_row_bytes(tensor));
        rq_file_evict(tensor->scales, rq_tensor_scale_bytes(tensor));
    }
    return at;
}

static rq_vk_address take_copy(const weight_loader *l, const void *bytes, size_t size)
{
    const rq_vk_address at = rq_vk_take(&l->vk->arena, 1, size);
    if (l->loads)
        rq_vk_upload(&l->vk->queue, at, bytes, size);
    return at;
}

static rq_vk_weight take_role(weight_loader *l, int layer, rq_weight_role role)
{
    const rq_network *network = l->vk->network;
    const rq_tensor *first = rq_network_weight(network, layer, role, 0);
    const rq_use use = rq_roles[role].use;
    if (!first->data || stays_on_host(use) || l->vk->queue.failure.status != RQ_OK)
        return (rq_vk_weight){0};
    const bool in_f16 = l->loads && l->vk->gpu.matrix_side;
    const int exponent = in_f16 ? rq_scale_exponent(rq_magnitude(network, layer, role), 1) : 0;
    rq_vk_matrix table[RQ_MAX_EXPERTS];
    const int count = rq_matrices_in_role(network, layer, role);
    for (int i = 0; i < count; i++) {
        const rq_tensor *tensor = rq_network_weight(network, layer, role, i);
        table[i] = take_tensor(l, tensor, use);
        l->done += rq_tensor_bytes(tensor);
    }
    const rq_progress progress = l->vk->options.progress;
    if (l->loads && progress.report)
        progress.report(progress.user, l->done, l->total);
    const rq_vk_matrix at = rq_is_routed(role)
                                ? (rq_vk_matrix){take_copy(l, table, count * sizeof *table), 0}
                                : table[0];
    return (rq_vk_weight){at,          shader_type(first),     first->rows,
                          first->cols, rq_tensor_bytes(first), ldexpf(1, -exponent)};
}

static void weigh_tensor(void *user, const rq_tensor *tensor, rq_weight_role role)
{
    weight_loader *l = user;
    l->total += stays_on_host(rq_roles[role].use) ? 0 : rq_tensor_bytes(tensor);
}

void rq_vk_take_weights(rq_vk *vk)
{
    weight_loader l = {vk, .loads = vk->arena.count > 0};
    rq_network_visit(vk->network, weigh_tensor, &l);
    vk->books = take_copy(&l, &rq_codebook_tables, sizeof rq_codebook_tables);
    rq_vk_layer_data data = {0};
    for (rq_weight_role role = RQ_FIRST_MODEL_ROLE; role < RQ_W_COUNT; role++)
        data.weights[role] = take_role(&l, RQ_NO_LAYER, role);
    for (int layer = 0; layer < rq_layers_and_stages(vk->network); layer++) {
        const rq_layer_plan *plan = rq_plan_of_layer(vk->network, layer);
        for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
            data.weights[role] = take_role(&l, layer, role);
        data.rates = take_copy(&l, plan->rope_rates, sizeof plan->rope_rates);
        if (l.loads)
            vk->layers[layer] = data;
    }
}

static void add_survey(rq_vk *vk, int layer, rq_weight_role role)
{
    enum { ROWS_A_GROUP = 16 };
    const rq_vk_weight *w = &vk->layers[layer].weights[role];
    if (!w->rows || (rq_roles[role].use != RQ_USE_MATRIX && !rq_is_routed(role)))
        return;
    const rq_vk_survey survey = {
        w->at, vk->books, rq_vk_alarm(&vk->queue), w->rows, w->cols, rq_is_routed(role), w->factor};
    const rq_vk_kernel kernel = {&rq_vk_survey_shader, RQ_VK_THREADS, {w->type, RQ_VK_NO_TYPE}};
    const rq_vk_grid grid = {RQ_CEIL_DIV(w->rows, ROWS_A_GROUP),
                             rq_matrices_in_role(vk->network, layer, role), 1};
    rq_vk_dispatch(&vk->queue, kernel, grid, &survey, sizeof survey);
    rq_vk_submit(&vk->queue);
}

/* A drafter's guesses are checked, and the head is never in F16, so only the layers count. */
bool rq_vk_loses_weights(rq_vk *vk)
{
    for (int layer = 0; vk->gpu.matrix_side && layer < vk->network->layer_count; layer++)
        for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
            add_survey(vk, layer, role);
    rq_vk_wait(&vk->queue);
    return rq_vk_take_alarm(&vk->queue);
}

rq_status rq_vk_check_weights(const rq_network *network, rq_error *err)
{
    for (int layer = 0; layer < rq_layers_and_stages(network); layer++)
        for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
            for (int i = 1; i < rq_matrices_in_role(network, layer, role); i++)
                if (shader_type(rq_network_weight(network, layer, role, i)) !=
                    shader_type(rq_network_weight(network, layer, role, 0)))
                    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                                   "the experts of layer %d have scales of two types, which the "
                                   "Vulkan back end cannot read; convert the checkpoint to a GGUF",
                                   layer);
    return RQ_OK;
}
