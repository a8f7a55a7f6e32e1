/* The inner loops of the CPU back end. The plain C twins fill the table, and an instruction set
 * then overwrites the slots that it does better. Every kernel runs on the calling thread. */
#ifndef RQ_BACKEND_CPU_KERNELS_H
#define RQ_BACKEND_CPU_KERNELS_H

#include "backend/cpu/rows.h"

enum {
    RQ_LINE = 64,                /* bytes of a cache line, to which scratch and packed rows align */
    RQ_KERNEL_SCRATCH = 5 << 18, /* bytes that a product or an attention kernel may use */
    RQ_MAX_COLS = 1 << 18,       /* of a matrix: a row of floats fits the scratch */
    RQ_TILE_INPUTS = 256,        /* the most input rows in one call of a product kernel */
    RQ_ATTENTION_HEADS = 64,     /* the most heads in one call of the attention kernel */
    RQ_COMBINE_TERMS = RQ_MAX_EXPERTS_USED + 1,
};

/* out[i][r] = (row r of the matrix) . in[i], for first <= r < first + rows and i < count. */
typedef struct {
    const rq_tensor *matrix;
    int first, rows;       /* `first` is a multiple of 16 */
    const void *const *in; /* each as the kernel's `pack` left it */
    float *const *out;
    int count;
    void *scratch;
} rq_tile;

/* An output's bits depend on its row of the matrix and its input alone, never on the tile. */
typedef struct {
    /* Turns an input into what `multiply` reads, in rq_packed_bytes(); NULL if it reads floats. */
    void (*pack)(void *out, const float *in, int cols);
    void (*multiply)(const rq_tile *tile);
    int inputs, rows; /* the most in a tile: what keeps a core's cache full */
} rq_product_kernel;

/* Room for an input in any packed form. The odd number of lines spreads inputs over a cache's
 * sets. */
static inline size_t rq_packed_bytes(int cols)
{
    return sizeof(float) * RQ_ROUND_UP(cols, 2 * RQ_WIDTH_STEP) + 21 * RQ_LINE;
}

/* Some heads of one token attend to a list of cache rows. Each head's bits are its own. */
typedef struct {
    float *out;           /* [heads][512] */
    const float *queries; /* [heads][512], rotated, and already divided by sqrt(512) */
    const float *sinks;   /* [heads] */
    int heads;
    const uint8_t *const *rows;
    int row_count;
    rq_row_format format;
    void *scratch;
    int compressed; /* so many of the last rows have a format of their own */
    rq_row_format compressed_format;
} rq_attention;

static inline rq_row_format rq_format_of_row(const rq_attention *args, int row)
{
    return row < args->row_count - args->compressed ? args->format : args->compressed_format;
}

/* `count` is a multiple of 64 throughout. */
typedef struct {
    rq_product_kernel products[RQ_TYPE_LIMIT];
    void (*attend)(const rq_attention *args);
    /* Scores the RQ_INDEX_PAGE_ROWS index rows of one layer's part of a page. */
    void (*score)(float *out, const uint8_t *index_rows, const rq_index_query *queries, int heads);
    float (*sum_squares)(const float *in, int count);
    /* out = the sum of weights[i] in[i], in that order. `out` may be one of the inputs. */
    void (*combine)(float *out, const float *const *in, const float *weights, int terms, int count);
    /* gate = silu(min(gate, limit)) * clamp(up, -limit, limit) */
    void (*swiglu)(float *gate, const float *up, float limit, int count);

    /* Faster on many rows, but with other last bits, so never for a decode step. Any may be NULL.
     */
    rq_product_kernel prefill_products[RQ_TYPE_LIMIT];
    void (*prefill_attend)(const rq_attention *args);
} rq_kernels;

typedef struct {
    const char *name;
    bool (*usable)(void);
    /* With `exact`, only kernels that do not round their input. */
    void (*install)(rq_kernels *kernels, bool exact);
} rq_cpu_target;

/* This build's targets, from the plain twins up to the best; a NULL name ends them. */
extern const rq_cpu_target rq_targets[];

const rq_cpu_target *rq_best_target(void);
void rq_kernels_init(rq_kernels *out, const rq_cpu_target *target, bool exact);

/* A build defines only those of its own architecture. */
void rq_install_plain(rq_kernels *kernels, bool exact);
void rq_install_avx2(rq_kernels *kernels, bool exact);
void rq_install_avx_vnni(rq_kernels *kernels, bool exact);
void rq_install_avx512(rq_kernels *kernels, bool exact);
void rq_install_bf16(rq_kernels *kernels, bool exact);
void rq_install_amx(rq_kernels *kernels, bool exact);
void rq_install_neon(rq_kernels *kernels, bool exact);

#endif
