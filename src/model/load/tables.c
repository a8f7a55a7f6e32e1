#include "model/load/tables.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "format/safetensors.h"
#include "model/load/bind.h"

void rq_list_as_llama_cpp(rq_weights *weights)
{
    int kept = 0;
    for (int i = 0; i < weights->count; i++) {
        rq_weight weight = weights->items[i];
        if (weight.role == RQ_W_ENGRAM_TABLE)
            snprintf(weight.name, sizeof weight.name, RQ_GGUF_JOINED_TABLES);
        if (weight.role == RQ_W_ENGRAM_STREAM_NORM)
            snprintf(weight.name, sizeof weight.name, "blk.%d.engram_gate.weight", weight.layer);
        if (weight.role != RQ_W_ENGRAM_KEY_NORM)
            weights->items[kept++] = weight;
    }
    weights->count = kept;
}

static rq_tensor floats_like(const rq_tensor *tensor, const float *values)
{
    return (rq_tensor){RQ_F32, tensor->rows, tensor->cols, .data = (const uint8_t *)values};
}

/* The product of two BF16 values is exact in F32. */
static void multiply_norms(rq_layer *layer, float *gate, float *ones)
{
    rq_tensor *first = &layer->weights[RQ_W_ENGRAM_STREAM_NORM];
    rq_tensor *second = &layer->weights[RQ_W_ENGRAM_KEY_NORM];
    for (int row = 0, at = 0; row < first->rows; row++) {
        rq_tensor_row(gate + at, first, row);
        if (second->data)
            rq_tensor_row(ones + at, second, row);
        for (int col = 0; col < first->cols; col++, at++) {
            gate[at] *= second->data ? ones[at] : 1;
            ones[at] = 1;
        }
    }
    *first = floats_like(first, gate);
    *second = floats_like(first, ones);
}

rq_status rq_multiply_engram_norms(float **values, rq_network *network, rq_error *err)
{
    const size_t each = (size_t)RQ_STREAMS * network->shape.width;
    size_t count = 1; /* the ones, which all layers share */
    for (int layer = 0; layer < network->layer_count; layer++)
        count += network->layers[layer].plan.engram.rows > 0;
    float *ones = *values = malloc(count * each * sizeof(float)), *gate = ones;
    if (!ones)
        return rq_fail_memory(err);
    for (rq_layer *layer = network->layers; layer < network->layers + network->layer_count; layer++)
        if (layer->plan.engram.rows)
            multiply_norms(layer, gate += each, ones);
    return RQ_OK;
}

static rq_status add_file(rq_catalog *out, const char *path, rq_error *err)
{
    rq_mapping file;
    RQ_TRY(rq_catalog_map(&file, out, path, err));
    if (rq_safetensors_header_size(file))
        return rq_safetensors_parse(out, file, path, NULL, NULL, err);
    rq_gguf gguf;
    const rq_status status = rq_gguf_parse(&gguf, out, file, path, err);
    rq_gguf_free(&gguf);
    return status;
}

/* It needs no index and no other shard than the tables' own. */
static rq_status add_shards(rq_catalog *out, const char *folder, rq_error *err)
{
    rq_buffer names;
    rq_status status = rq_folder_list(&names, folder, "*.safetensors", err);
    for (size_t at = 0; status == RQ_OK && at < names.size; at += strlen(names.data + at) + 1)
        status = add_file(out, rq_path_format("%s/%s", folder, names.data + at).text, err);
    rq_buffer_free(&names);
    return status;
}

rq_status rq_open_tables(rq_catalog *out, const char *path, rq_error *err)
{
    if (!rq_is_folder(path) && !rq_is_file(path))
        return rq_fail(err, RQ_ERR_IO, "there is no Engram table at %s", path);
    RQ_TRY((rq_is_folder(path) ? add_shards : add_file)(out, path, err));
    RQ_TRY(rq_standardise_names(out, RQ_NAMING_OFFICIAL, path, err));
    if (rq_count_tables(out))
        return RQ_OK;
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s holds no Engram table; name the GGUF that does (of a split model, usually "
                   "the last part), or a checkpoint's folder",
                   path);
}
