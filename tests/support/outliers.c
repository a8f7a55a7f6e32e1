#include "support/outliers.h"

#include <stdlib.h>

#include "format/numbers.h"

#define FACTOR 16.0F

static void *own(outlier_network *o, size_t bytes)
{
    o->owned = reallocarray(o->owned, o->owned_count + 1, sizeof *o->owned);
    return o->owned[o->owned_count++] = malloc(bytes);
}

static void store_q8_0(uint8_t *out, const float *values, int count)
{
    for (const float *end = values + count; values < end; values += 32, out += 34) {
        float largest = 1e-6F;
        for (int i = 0; i < 32; i++)
            largest = fmaxf(largest, fabsf(values[i]));
        const uint16_t scale = rq_float_to_f16(largest / 127);
        memcpy(out, &scale, sizeof scale);
        for (int i = 0; i < 32; i++)
            out[2 + i] = (uint8_t)lrintf(values[i] * 127 / largest);
    }
}

static void store_row(uint8_t *out, rq_type type, const float *values, int count)
{
    if (type == RQ_Q8_0)
        store_q8_0(out, values, count);
    else if (type == RQ_F32)
        memcpy(out, values, count * sizeof *values);
    else
        for (int i = 0; i < count; i++)
            ((uint16_t *)out)[i] = rq_float_to_bf16(values[i]);
}

static void scale_column(outlier_network *o, rq_tensor *tensor, rq_type type, int column, float by)
{
    if (tensor->rows == 0)
        return;
    rq_tensor scaled = {
        .type = tensor->scales ? type : tensor->type, .rows = tensor->rows, .cols = tensor->cols};
    uint8_t *data = own(o, rq_tensor_bytes(&scaled));
    float *values = own(o, tensor->cols * sizeof *values);
    for (int row = 0; row < tensor->rows; row++) {
        rq_tensor_row(values, tensor, row);
        values[column] *= by;
        store_row(data + row * rq_tensor_row_bytes(&scaled), scaled.type, values, tensor->cols);
    }
    scaled.data = data;
    *tensor = scaled;
}

/* Every matrix that reads the norm's output gets the channel as much smaller. */
static void change_site(outlier_network *o, int layer, rq_weight_role norm, rq_site site,
                        rq_type type, int channel)
{
    for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++) {
        const int count = rq_is_routed(role) ? o->network.shape.experts : 1;
        for (int e = 0; e < count && (role == norm || rq_roles[role].input == site); e++)
            scale_column(o, (rq_tensor *)rq_network_weight(&o->network, layer, role, e), type,
                         channel, role == norm ? FACTOR : 1 / FACTOR);
    }
}

outlier_network outliers_add(const rq_network *source, rq_type type)
{
    outlier_network o = {.network = *source};
    const size_t bytes = source->layer_count * sizeof(rq_layer);
    o.network.layers = memcpy(own(&o, bytes), source->layers, bytes);
    for (int i = 0; i < source->layer_count; i++) {
        const int width = source->shape.width;
        const size_t expert_bytes = source->shape.experts * sizeof(rq_expert);
        o.network.layers[i].experts =
            memcpy(own(&o, expert_bytes), source->layers[i].experts, expert_bytes);
        change_site(&o, i, RQ_W_ATTN_NORM, RQ_SITE_ATTENTION_INPUT, type, (17 + 50 * i) % width);
        change_site(&o, i, RQ_W_FFN_NORM, RQ_SITE_EXPERT_INPUT, type, (42 + 50 * i) % width);
    }
    return o;
}
