/* Matrix products, cut into tiles and shared out among threads. */
#ifndef RQ_BACKEND_CPU_MULTIPLY_H
#define RQ_BACKEND_CPU_MULTIPLY_H

#include "backend/cpu/arena.h"
#include "backend/cpu/kernels.h"
#include "base/host.h"
#include "base/pool.h"

enum { RQ_MAX_CPU_PRODUCTS = 2 * RQ_MAX_EXPERTS };

/* Other work, of which a thread may do a little after each tile. */
typedef struct {
    void (*run)(void *context); /* NULL for none */
    void *context;
} rq_chore;

/* The threads, the kernels and their working memory. */
typedef struct {
    rq_pool *pool;
    int threads;
    int node_ids[RQ_MAX_NODES];
    int nodes; /* NUMA nodes; each reads its own slice of a matrix's rows */
    rq_kernels kernels;
    bool prefill;        /* the kernels for prefill may be used */
    uint8_t *scratch;    /* [threads][RQ_KERNEL_SCRATCH] */
    uint8_t *packed;     /* the input of the products in progress */
    double bytes, flops; /* of all the work so far */
    rq_chore chore;
} rq_team;

/* Gives a team whose `threads` is set its memory. An input may take up to `packed_bytes`. */
void rq_team_take(rq_team *team, rq_arena *arena, size_t packed_bytes);

static inline void *rq_team_scratch(const rq_team *team, int worker)
{
    return team->scratch + (size_t)worker * RQ_KERNEL_SCRATCH;
}

/* For i < count: row out_rows[i] of `out` = matrix times row in_rows[i] of the input. A NULL list
 * stands for 0, 1, 2 and so on. */
typedef struct {
    rq_tensor matrix;
    float *out;
    size_t out_width;
    const int32_t *in_rows, *out_rows;
    int count;
} rq_cpu_product;

/* Runs products that all read `input`, [rows][their matrices' columns]. Absent ones are skipped. */
void rq_multiply(rq_team *team, const float *input, int rows, const rq_cpu_product *products,
                 int count);
/* The same where they read only the `rows` that are listed, and the others cost nothing. */
void rq_multiply_rows(rq_team *team, const float *input, const int32_t *listed, int rows,
                      const rq_cpu_product *products, int count);

/* The first row of a matrix that `node` reads; for `nodes` itself, the end. */
int rq_node_row(const rq_tensor *matrix, int node, int nodes);

#endif
