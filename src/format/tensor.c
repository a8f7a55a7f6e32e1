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
    rq_tensor view = *tensor, before = rq_tensor_widened(tensor);
    before.rows = first;
    view.data += first * rq_tensor_row_bytes(&before);
    if (view.scales)
        view.scales += rq_tensor_scale_bytes(&before);
    view.rows = count;
    return view;
}

static size_t scale_row_bytes(rq_tensor tensor)
{
    tensor.rows = 1;
    return rq_tensor_scale_bytes(&tensor);
}

rq_tensor rq_tensor_columns(const rq_tensor *tensor, int first, int count)
{
    rq_tensor view = *tensor, before = *tensor;
    before.cols = first;
    view.data += rq_tensor_row_bytes(&before);
    if (view.scales)
        view.scales += scale_row_bytes(before);
    view.cols = count;
    view.whole_cols = tensor->cols;
    return view;
}

rq_tensor rq_tensor_widened(const rq_tensor *view)
{
    rq_tensor wide = *view;
    wide.cols = RQ_MAX(view->cols, view->whole_cols);
    wide.whole_cols = 0;
    return wide;
}

static const uint8_t *gather_rows(uint8_t *to, const uint8_t *from, size_t bytes, size_t each,
                                  size_t pitch)
{
    for (size_t at = 0, row = 0; at < bytes; at += each, row++)
        memcpy(to + at, from + row * pitch, each);
    return bytes ? to : NULL;
}

rq_tensor rq_tensor_gather(uint8_t *codes, uint8_t *scales, const rq_tensor *view)
{
    const rq_tensor wide = rq_tensor_widened(view);
    const size_t row = rq_tensor_row_bytes(view);
    rq_tensor copy = *view;
    copy.whole_cols = 0;
    copy.data = gather_rows(codes, view->data, view->rows * row, row, rq_tensor_row_bytes(&wide));
    copy.scales = gather_rows(scales, view->scales, rq_tensor_scale_bytes(view),
                              scale_row_bytes(*view), scale_row_bytes(wide));
    return copy;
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
