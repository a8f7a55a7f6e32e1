#include "format/tensor.h"

#include <strings.h>

#include "format/blocks.h"

/* A type's name is its constant's, past "RQ_". */
#define DESCRIBE(TYPE, decode, values, bytes) [TYPE] = {&#TYPE[3], values, bytes},

enum { MX_BLOCK = 32, FP8_ROW_VALUES = 256, FP8_ROW_BYTES = 264 };

static const rq_type_info types[RQ_TYPE_LIMIT] = {
    [RQ_F32] = {"F32", 1, 4},
    [RQ_F16] = {"F16", 1, 2},
    [RQ_BF16] = {"BF16", 1, 2},
    [RQ_I32] = {"I32", 1, 4},
    [RQ_I64] = {"I64", 1, 8},
    [RQ_MXFP8] = {"MXFP8", MX_BLOCK, 1 + MX_BLOCK},
    [RQ_FP8_ROW] = {"FP8_ROW", FP8_ROW_VALUES, FP8_ROW_BYTES},
    [RQ_FP8] = {"FP8", 1, 1},
    [RQ_FP4] = {"FP4", RQ_FP4_BLOCK, RQ_FP4_BLOCK / 2},
    RQ_BLOCK_TYPES(DESCRIBE)};

const rq_type_info *rq_type_describe(int type)
{
    return type >= 0 && type < RQ_TYPE_LIMIT && types[type].name ? &types[type] : NULL;
}

int rq_type_find(const char *name)
{
    for (int type = 0; type < RQ_TYPE_LIMIT; type++)
        if (types[type].name && strcasecmp(types[type].name, name) == 0)
            return type;
    return -1;
}

size_t rq_tensor_row_bytes(const rq_tensor *tensor)
{
    const rq_type_info *info = &types[tensor->type];
    return (size_t)(tensor->cols / info->block_values) * info->block_bytes;
}

size_t rq_tensor_scale_bytes(const rq_tensor *tensor)
{
    const size_t rows = tensor->rows;
    const size_t cols = tensor->cols;
    const size_t each = tensor->float_scales ? sizeof(float) : 1;
    if (tensor->type == RQ_FP8)
        return each * (tensor->row_scales ? rows : RQ_CEIL_DIV(rows, rq_fp8_tile(tensor))) *
               RQ_CEIL_DIV(cols, rq_fp8_tile(tensor));
    return tensor->type == RQ_FP4 ? each * rows * (cols / RQ_FP4_BLOCK) : 0;
}

size_t rq_tensor_bytes(const rq_tensor *tensor)
{
    return tensor->rows * rq_tensor_row_bytes(tensor) + rq_tensor_scale_bytes(tensor);
}

rq_tensor rq_tensor_rows(const rq_tensor *tensor, int first, int count)
{
    rq_tensor view = *tensor;
    view.rows = first;
    view.data += first * rq_tensor_row_bytes(tensor);
    if (view.scales)
        view.scales += rq_tensor_scale_bytes(&view);
    view.rows = count;
    return view;
}

/* One function a type, so that its decoder is inlined into the loop. */
#define ROW_DECODER(TYPE, decode, values, bytes)                                                   \
    static void decode##_row(float *out, const uint8_t *block, int cols)                           \
    {                                                                                              \
        for (const float *end = out + cols; out < end; block += (bytes))                           \
            for (int group = 0; group < (values) / 8; group++, out += 8)                           \
                decode(out, block, group, &rq_codebook_tables);                                    \
    }
RQ_BLOCK_TYPES(ROW_DECODER)

static void decode_scaled_codes(float *out, const uint8_t *codes, uint8_t scale)
{
    for (int i = 0; i < MX_BLOCK; i += 8)
        rq_decode_fp8(out + i, codes + i, rq_e8m0_to_float(scale));
}

static void decode_mxfp8_row(float *out, const uint8_t *block, int cols)
{
    for (int col = 0; col < cols; col += MX_BLOCK, block += 1 + MX_BLOCK)
        decode_scaled_codes(out + col, block + 1, block[0]);
}

static void decode_fp8_row(float *out, const uint8_t *block, int cols)
{
    for (const float *end = out + cols; out < end; out += FP8_ROW_VALUES, block += FP8_ROW_BYTES)
        for (int i = 0; i < FP8_ROW_VALUES; i += MX_BLOCK)
            decode_scaled_codes(out + i, block + i, block[FP8_ROW_VALUES + i / MX_BLOCK]);
}

#define LIST_ROW_DECODER(TYPE, decode, values, bytes) [TYPE] = decode##_row,
static void (*const row_decoders[RQ_TYPE_LIMIT])(float *, const uint8_t *, int) = {
    [RQ_MXFP8] = decode_mxfp8_row, [RQ_FP8_ROW] = decode_fp8_row, RQ_BLOCK_TYPES(LIST_ROW_DECODER)};

void rq_tensor_row(float *out, const rq_tensor *tensor, int row)
{
    const uint8_t *data = tensor->data + row * rq_tensor_row_bytes(tensor);
    const int cols = tensor->cols;
    if (row_decoders[tensor->type]) {
        row_decoders[tensor->type](out, data, cols);
    } else if (tensor->type == RQ_FP4) {
        for (int col = 0; col < cols; col += 8)
            rq_decode_fp4(out + col, data + col / 2, rq_tensor_scale(tensor, row, col));
    } else if (tensor->type == RQ_FP8) {
        const rq_tensor scaled = tensor->row_scales ? rq_tensor_rows(tensor, row, 1) : *tensor;
        for (int first = 0; first < cols; first += rq_fp8_tile(tensor)) {
            const float scale = rq_tensor_scale(&scaled, tensor->row_scales ? 0 : row, first);
            for (int col = first; col < RQ_MIN(first + rq_fp8_tile(tensor), cols); col++)
                out[col] = scale * rq_e4m3_to_float(data[col]);
        }
    } else {
        for (int col = 0; col < cols; col++)
            out[col] = rq_plain_value(tensor->type, data, col);
    }
}

int64_t rq_tensor_integer(const rq_tensor *tensor, int row, int col)
{
    const size_t at = (size_t)row * tensor->cols + col;
    if (tensor->type == RQ_I32)
        return (int32_t)rq_load32(tensor->data + 4 * at);
    return (int64_t)rq_load64(tensor->data + 8 * at);
}
