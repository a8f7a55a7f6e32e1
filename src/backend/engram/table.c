#include "backend/engram/table.h"

#include <assert.h>

#include "base/disk.h"
#include "format/numbers.h"

rq_ngram rq_ngram_at(const rq_network *network, const rq_span *span, const int32_t *tokens,
                     int index)
{
    assert((span->earlier || span->position == 0) && "Engram needs the tokens before a span");
    rq_ngram ngram;
    for (int back = 0; back < RQ_NGRAM; back++) {
        const int at = index - back;
        ngram.classes[back] = span->position + at < 0
                                  ? network->padding_class
                                  : network->token_classes[(at < 0 ? span->earlier : tokens)[at]];
    }
    return ngram;
}

rq_engram_table rq_table_of_layer(const rq_network *network, int layer)
{
    const rq_tensor *tensor = rq_network_weight(network, layer, RQ_W_ENGRAM_TABLE, 0);
    const rq_tensor first = rq_tensor_rows(tensor, 0, 1);
    rq_engram_table table = {.plan = rq_plan_of_layer(network, layer),
                             .tensor = tensor,
                             .heads = network->shape.engram_heads,
                             .code_bytes = rq_tensor_row_bytes(&first),
                             .scale_bytes = rq_tensor_scale_bytes(&first),
                             .codes = rq_watch_locate(tensor->data),
                             .scales = rq_watch_locate(tensor->scales)};
    assert(table.scale_bytes * tensor->rows == rq_tensor_scale_bytes(tensor));
    assert(table.code_bytes + table.scale_bytes <= RQ_MAX_STORED_ROW_BYTES);
    for (int i = 1; i < rq_engram_lookups(&network->shape); i++)
        table.part_starts[i] = table.part_starts[i - 1] + table.plan->engram.part_rows[i - 1];
    return table;
}

int rq_table_row_named(const rq_engram_table *table, const rq_ngram *ngram, int lookup)
{
    const rq_engram_plan *plan = &table->plan->engram;
    uint64_t hash = 0;
    for (int back = 0; back < 2 + lookup / table->heads; back++)
        hash ^= ngram->classes[back] * plan->multipliers[back];
    return table->part_starts[lookup] + (int)(hash % plan->part_rows[lookup]);
}

void rq_table_load(const rq_engram_table *table)
{
    rq_file_touch(table->tensor->data, table->tensor->rows * table->code_bytes);
    rq_file_touch(table->tensor->scales, table->tensor->rows * table->scale_bytes);
}

static int read_part(uint8_t *out, const rq_file_place *place, size_t row, size_t size)
{
    return rq_fd_read_at(out, place->fd, place->offset + row * size, size, size);
}

int rq_table_read(uint8_t *stored, const rq_engram_table *table, int row)
{
    const int failure = read_part(stored, &table->codes, row, table->code_bytes);
    return failure ? failure
                   : read_part(stored + table->code_bytes, &table->scales, row, table->scale_bytes);
}

rq_status rq_table_check(const rq_engram_table *table, int failure, rq_error *err)
{
    RQ_TRY(rq_watch_check(table->tensor->data, err));
    if (table->scales.path != table->codes.path)
        RQ_TRY(rq_watch_check(table->tensor->scales, err));
    if (!failure)
        return RQ_OK;
    return rq_fail(
        err, RQ_ERR_IO,
        "cannot read layer %d's Engram table from %s: %s; check its disk and start again",
        table->plan->layer, table->codes.path, strerror(failure));
}

static void decode(void *out, rq_type type, const rq_tensor *tensor, int row)
{
    float values[RQ_ENGRAM_DIM];
    rq_tensor_row(type == RQ_F32 ? out : values, tensor, row);
    if (type == RQ_F32)
        return;
    for (int i = 0; i < RQ_ENGRAM_DIM; i++)
        ((uint16_t *)out)[i] = rq_float_to_bf16(values[i]);
}

void rq_table_decode(void *out, rq_type type, const rq_engram_table *table, const uint8_t *stored)
{
    rq_tensor one = *table->tensor;
    one.rows = 1;
    one.data = stored;
    one.scales = table->scale_bytes ? stored + table->code_bytes : NULL;
    decode(out, type, &one, 0);
}

void rq_table_decode_in_place(void *out, rq_type type, const rq_engram_table *table, int row)
{
    decode(out, type, table->tensor, row);
}
