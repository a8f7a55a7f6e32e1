/* A stored matrix of any type, from any kind of file. */
#ifndef RQ_FORMAT_TENSOR_H
#define RQ_FORMAT_TENSOR_H

#include "base/common.h"

/* GGUF's type ids, then two that only Engram's tables have, and two that only checkpoints do. */
typedef enum {
    RQ_F32 = 0,
    RQ_F16 = 1,
    RQ_Q4_0 = 2,
    RQ_Q4_1 = 3,
    RQ_Q5_0 = 6,
    RQ_Q5_1 = 7,
    RQ_Q8_0 = 8,
    RQ_Q2_K = 10,
    RQ_Q3_K = 11,
    RQ_Q4_K = 12,
    RQ_Q5_K = 13,
    RQ_Q6_K = 14,
    RQ_IQ2_XXS = 16,
    RQ_IQ2_XS = 17,
    RQ_IQ3_XXS = 18,
    RQ_IQ1_S = 19,
    RQ_IQ4_NL = 20,
    RQ_IQ3_S = 21,
    RQ_IQ2_S = 22,
    RQ_IQ4_XS = 23,
    RQ_I32 = 26,
    RQ_I64 = 27,
    RQ_IQ1_M = 29,
    RQ_BF16 = 30,
    RQ_MXFP4 = 39,
    RQ_MXFP8 = 60,   /* an E8M0 scale and then 32 E4M3 codes, as in unsloth's files */
    RQ_FP8_ROW = 61, /* 256 such codes and then their 8 scales, as in ds4's */
    RQ_FP8 = 62,     /* E4M3 codes, with a scale for each square of them apart, row by row */
    RQ_FP4 = 63, /* E2M1 codes, the even column in the low nibble; scales [rows][cols/32] apart */
    RQ_TYPE_LIMIT
} rq_type;

typedef struct {
    const char *name;
    int block_values, block_bytes; /* without the scales that lie apart */
} rq_type_info;

/* NULL for an id that is not in rq_type. */
const rq_type_info *rq_type_describe(int type);
/* The type of that name, in any letter case; -1 if there is none. */
int rq_type_find(const char *name);

/* Only rq_tensor_row() decodes these, and nothing multiplies by them. */
static inline bool rq_is_table_type(int type)
{
    return type == RQ_MXFP8 || type == RQ_FP8_ROW;
}

/* Row-major and borrowed, usually from a mapped file: nothing is aligned. A vector is one row. An
 * absent tensor is all zeros. */
typedef struct {
    rq_type type;
    int rows, cols;
    const uint8_t *data;
    const uint8_t *scales; /* RQ_FP8 and RQ_FP4 only */
    bool float_scales;     /* each scale is an F32, not an E8M0 byte */
    uint8_t scale_tile;    /* the side of RQ_FP8's squares: 32, 64, or 0 for the usual 128 */
    bool row_scales;       /* those "squares" are one row high. Only rq_tensor_row() decodes it */
    int whole_cols;        /* not 0 in a view of some columns: see rq_tensor_columns() */
} rq_tensor;

/* The values under one scale of a checkpoint: a square of RQ_FP8, or part of a row of RQ_FP4. */
enum { RQ_FP8_TILE = 128, RQ_FP4_BLOCK = 32 };

RQ_SHARED int rq_fp8_tile(const rq_tensor *tensor)
{
    return tensor->scale_tile ? tensor->scale_tile : (int)RQ_FP8_TILE;
}

size_t rq_tensor_row_bytes(const rq_tensor *tensor);
size_t rq_tensor_scale_bytes(const rq_tensor *tensor);
/* Codes and scales together; 0 for an absent tensor. */
size_t rq_tensor_bytes(const rq_tensor *tensor);

/* A view of `count` rows. For RQ_FP8, `first` must start a square. */
rq_tensor rq_tensor_rows(const rq_tensor *tensor, int first, int count);
/* A view of `count` columns, which start and end with a block and a square. Its rows lie apart, so
 * only the next two and rq_tensor_rows() can find its values. */
rq_tensor rq_tensor_columns(const rq_tensor *tensor, int first, int count);
/* The same start, with rows that are as long as they lie apart. The last may overrun the data. */
rq_tensor rq_tensor_widened(const rq_tensor *view);
/* Copies a view's codes and scales, each into one piece, and returns that tensor. */
rq_tensor rq_tensor_gather(uint8_t *codes, uint8_t *scales, const rq_tensor *view);

/* The exact values of one row. Not for the integer types. */
void rq_tensor_row(float *out, const rq_tensor *tensor, int row);
/* One entry of an RQ_I32 or RQ_I64 tensor. */
int64_t rq_tensor_integer(const rq_tensor *tensor, int row, int col);

#endif
