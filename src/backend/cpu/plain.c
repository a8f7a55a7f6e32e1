/* The twin of every kernel: float32 throughout, and written to be read. */
#include <math.h>
#include <string.h>

#include "backend/cpu/kernels.h"
#include "format/blocks.h"

enum { PARTS = 16, TILE_SIDE = 64 };

/* Several partial sums keep the rounding error of a long sum small. */
static float dot(const float *a, const float *b, int count)
{
    float parts[PARTS] = {0};
    for (int i = 0; i < count; i += PARTS)
        for (int j = 0; j < PARTS; j++)
            parts[j] += a[i + j] * b[i + j];
    float sum = 0;
    for (int j = 0; j < PARTS; j++)
        sum += parts[j];
    return sum;
}

static void multiply(const rq_tile *tile)
{
    float *weights = tile->scratch;
    for (int row = tile->first; row < tile->first + tile->rows; row++) {
        rq_tensor_row(weights, tile->matrix, row);
        for (int i = 0; i < tile->count; i++)
            tile->out[i][row] = dot(weights, tile->in[i], tile->matrix->cols);
    }
}

/* A row is both key and value. The sink is a logit with no value. */
static void attend(const rq_attention *args)
{
    float row[RQ_HEAD_DIM];
    float largest[RQ_ATTENTION_HEADS];
    float total[RQ_ATTENTION_HEADS];

    memcpy(largest, args->sinks, args->heads * sizeof(float));
    for (int j = 0; j < args->row_count; j++) {
        rq_row_decode(row, args->rows[j], rq_format_of_row(args, j));
        for (int h = 0; h < args->heads; h++)
            largest[h] = fmaxf(largest[h], dot(&args->queries[h * RQ_HEAD_DIM], row, RQ_HEAD_DIM));
    }

    memset(args->out, 0, args->heads * sizeof row);
    for (int h = 0; h < args->heads; h++)
        total[h] = expf(args->sinks[h] - largest[h]);
    for (int j = 0; j < args->row_count; j++) {
        rq_row_decode(row, args->rows[j], rq_format_of_row(args, j));
        for (int h = 0; h < args->heads; h++) {
            const float logit = dot(&args->queries[h * RQ_HEAD_DIM], row, RQ_HEAD_DIM);
            const float weight = expf(logit - largest[h]);
            total[h] += weight;
            for (int i = 0; i < RQ_HEAD_DIM; i++)
                args->out[h * RQ_HEAD_DIM + i] += weight * row[i];
        }
    }

    for (int h = 0; h < args->heads; h++)
        for (int i = 0; i < RQ_HEAD_DIM; i++)
            args->out[h * RQ_HEAD_DIM + i] /= total[h];
}

/* Within a block the product is exact. */
static float index_product(const rq_index_query *query, const int8_t *row, const uint8_t *scales)
{
    float product = 0;
    for (int b = 0; b < RQ_INDEX_BLOCKS; b++) {
        int sum = 0;
        for (int i = 0; i < RQ_INDEX_BLOCK; i++)
            sum += query->doubled[b * RQ_INDEX_BLOCK + i] * row[b * RQ_INDEX_BLOCK + i];
        product += (float)sum * (query->scales[b] * rq_e8m0_to_float(scales[b]));
    }
    return product;
}

static void score(float *out, const uint8_t *index_rows, const rq_index_query *queries, int heads)
{
    for (int j = 0; j < RQ_INDEX_PAGE_ROWS; j++) {
        const uint8_t *codes = &index_rows[j * RQ_INDEX_CODE_BYTES];
        const uint8_t *scales = &index_rows[RQ_INDEX_SCALES_AT + j * RQ_INDEX_SCALE_BYTES];
        int8_t row[RQ_INDEX_DIM];
        for (int i = 0; i < RQ_INDEX_DIM; i++)
            row[i] = rq_doubled_e2m1(codes[i / 2] >> 4 * (i % 2));
        out[j] = 0;
        for (int h = 0; h < heads; h++)
            out[j] += queries[h].weight * fmaxf(index_product(&queries[h], row, scales), 0);
    }
}

static float sum_squares(const float *in, int count)
{
    return dot(in, in, count);
}

static void combine(float *out, const float *const *in, const float *weights, int terms, int count)
{
    for (int i = 0; i < count; i++) {
        float sum = 0;
        for (int t = 0; t < terms; t++)
            sum += weights[t] * in[t][i];
        out[i] = sum;
    }
}

static void swiglu(float *gate, const float *up, float limit, int count)
{
    for (int i = 0; i < count; i++) {
        const float z = gate[i] > limit ? limit : gate[i];
        const float clamped = fabsf(up[i]) > limit ? copysignf(limit, up[i]) : up[i];
        gate[i] = z / (1 + expf(-z)) * clamped;
    }
}

void rq_install_plain(rq_kernels *kernels, bool exact)
{
    (void)exact;
    for (int type = 0; type < RQ_TYPE_LIMIT; type++)
        if (rq_type_describe(type) && type != RQ_I32 && type != RQ_I64 && !rq_is_table_type(type))
            kernels->products[type] = (rq_product_kernel){NULL, multiply, TILE_SIDE, TILE_SIDE};
    kernels->attend = attend;
    kernels->score = score;
    kernels->sum_squares = sum_squares;
    kernels->combine = combine;
    kernels->swiglu = swiglu;
}
