#include "backend/cpu/multiply.h"

#include <assert.h>
#include <limits.h>

enum {
    ROW_STEP = 16,           /* outputs in a cache line, which two threads should not share */
    TILES_A_THREAD = 8,      /* at least, so that the threads finish together */
    PACKED_VALUES = 1 << 15, /* in one item of packing */
    /* A smaller product would not repay the rearranging that a kernel for prefill does. */
    PREFILL_LEAST_INPUTS = 12,
    PREFILL_LEAST_ROWS = 64,
};

/* The products that read the input in one packed form. Every node has the same list of tiles, over
 * its own slice of each matrix. */
typedef struct {
    rq_team *team;
    void (*pack)(void *out, const float *in, int cols);
    const float *input;
    const int32_t *listed; /* the rows to pack; NULL for the first ones */
    int rows, cols;
    int tile_rows;
    int count;
    const rq_cpu_product *products[RQ_MAX_CPU_PRODUCTS];
    uint32_t tiles_before[RQ_MAX_CPU_PRODUCTS + 1];
} product_job;

void rq_team_take(rq_team *team, rq_arena *arena, size_t packed_bytes)
{
    team->scratch = rq_arena_take(arena, team->threads, RQ_KERNEL_SCRATCH);
    team->packed = rq_arena_take(arena, packed_bytes, 1);
}

static int node_rows(const rq_tensor *matrix, int nodes)
{
    return RQ_ROUND_UP(RQ_CEIL_DIV(matrix->rows, nodes), ROW_STEP);
}

int rq_node_row(const rq_tensor *matrix, int node, int nodes)
{
    return RQ_MIN(node * node_rows(matrix, nodes), matrix->rows);
}

static const rq_product_kernel *kernel_of(const rq_team *team, const rq_cpu_product *product)
{
    const rq_product_kernel *prefill = &team->kernels.prefill_products[product->matrix.type];
    const bool large =
        product->count >= PREFILL_LEAST_INPUTS && product->matrix.rows >= PREFILL_LEAST_ROWS;
    return team->prefill && large && prefill->multiply
               ? prefill
               : &team->kernels.products[product->matrix.type];
}

static int input_blocks(const product_job *j, const rq_cpu_product *product)
{
    return RQ_CEIL_DIV(product->count, kernel_of(j->team, product)->inputs);
}

static int row_blocks(const product_job *j, const rq_cpu_product *product)
{
    return RQ_CEIL_DIV(node_rows(&product->matrix, j->team->nodes), j->tile_rows);
}

static void *packed_row(const product_job *j, size_t row)
{
    return j->team->packed + row * rq_packed_bytes(j->cols);
}

static size_t rows_packed_together(const product_job *j)
{
    return RQ_CEIL_DIV(PACKED_VALUES, j->cols);
}

static void pack_rows(void *context, size_t item, int worker)
{
    (void)worker;
    const product_job *j = context;
    const size_t step = rows_packed_together(j);
    for (size_t i = item * step; i < RQ_MIN((item + 1) * step, (size_t)j->rows); i++) {
        const size_t row = j->listed ? (size_t)j->listed[i] : i;
        j->pack(packed_row(j, row), j->input + row * j->cols, j->cols);
    }
}

static int product_of_tile(const product_job *j, uint32_t tile)
{
    int low = 0;
    for (int high = j->count; high - low > 1;) {
        const int middle = (low + high) / 2;
        *(j->tiles_before[middle] <= tile ? &low : &high) = middle;
    }
    return low;
}

/* Neighbouring tiles share their inputs and continue each other's weights. */
static void run_tile(void *context, size_t item, int worker)
{
    const product_job *j = context;
    const int node = (int)(item / j->tiles_before[j->count]);
    const uint32_t of_node = item % j->tiles_before[j->count];
    const int index = product_of_tile(j, of_node);
    const rq_cpu_product *product = j->products[index];
    const int of_product = (int)(of_node - j->tiles_before[index]);

    const int first = rq_node_row(&product->matrix, node, j->team->nodes) +
                      of_product % row_blocks(j, product) * j->tile_rows;
    const int end = rq_node_row(&product->matrix, node + 1, j->team->nodes);
    if (first >= end)
        return;

    const int step = kernel_of(j->team, product)->inputs;
    const int first_input = of_product / row_blocks(j, product) * step;
    const int count = RQ_MIN(step, product->count - first_input);
    const void *in[RQ_TILE_INPUTS];
    float *out[RQ_TILE_INPUTS];
    for (int i = 0, at = first_input; i < count; i++, at++) {
        const size_t from = product->in_rows ? product->in_rows[at] : at;
        const size_t to = product->out_rows ? product->out_rows[at] : at;
        in[i] = j->pack ? packed_row(j, from) : j->input + from * j->cols;
        out[i] = product->out + to * product->out_width;
    }
    const rq_tile tile = {&product->matrix,
                          first,
                          RQ_MIN(j->tile_rows, end - first),
                          in,
                          out,
                          count,
                          rq_team_scratch(j->team, worker)};
    kernel_of(j->team, product)->multiply(&tile);
    if (j->team->chore.run)
        j->team->chore.run(j->team->chore.context);
}

static void run_job(product_job *j)
{
    rq_team *team = j->team;
    size_t rows = 0;
    int most_rows = INT_MAX;
    for (int i = 0; i < j->count; i++) {
        const rq_cpu_product *product = j->products[i];
        rows += (size_t)product->matrix.rows * input_blocks(j, product);
        most_rows = RQ_MIN(most_rows, kernel_of(team, product)->rows);
        team->bytes += (double)rq_tensor_bytes(&product->matrix);
        team->flops += 2.0 * product->matrix.rows * j->cols * product->count;
    }
    const size_t wanted = RQ_MIN(rows / team->threads / TILES_A_THREAD, (size_t)most_rows);
    for (j->tile_rows = ROW_STEP; (size_t)2 * j->tile_rows <= wanted;)
        j->tile_rows *= 2;
    j->tiles_before[0] = 0;
    for (int i = 0; i < j->count; i++)
        j->tiles_before[i + 1] =
            j->tiles_before[i] + row_blocks(j, j->products[i]) * input_blocks(j, j->products[i]);

    if (j->pack)
        rq_pool_for(team->pool, RQ_CEIL_DIV(j->rows, rows_packed_together(j)), pack_rows, j);
    rq_pool_for(team->pool, (size_t)team->nodes * j->tiles_before[j->count], run_tile, j);
}

void rq_multiply(rq_team *team, const float *input, int rows, const rq_cpu_product *products,
                 int count)
{
    rq_multiply_rows(team, input, NULL, rows, products, count);
}

void rq_multiply_rows(rq_team *team, const float *input, const int32_t *listed, int rows,
                      const rq_cpu_product *products, int count)
{
    assert(count <= RQ_MAX_CPU_PRODUCTS);
    bool done[RQ_MAX_CPU_PRODUCTS] = {false};
    for (int first = 0; first < count; first++) {
        if (done[first] || products[first].matrix.rows == 0)
            continue;
        product_job j = {.team = team,
                         .pack = kernel_of(team, &products[first])->pack,
                         .input = input,
                         .listed = listed,
                         .rows = rows,
                         .cols = products[first].matrix.cols};
        for (int i = first; i < count; i++) {
            if (products[i].matrix.rows > 0 && kernel_of(team, &products[i])->pack == j.pack) {
                j.products[j.count++] = &products[i];
                done[i] = true;
            }
        }
        run_job(&j);
    }
}
