#include "convert/quantise/linear.h"

#include <string.h>

enum { TILE_ROWS = 4, TILE_COLS = RQ_PRODUCT_COLS, PANEL_DEPTH = 256 };

/* The sums stay in registers. Rows past the last repeat it, and are dropped. */
static void add_tile(float *c, size_t c_step, rq_strided a, const float (*panel)[TILE_COLS],
                     int rows, int depth)
{
    float sums[TILE_ROWS][TILE_COLS] = {0};
    const float *from[TILE_ROWS];
    for (int i = 0; i < TILE_ROWS; i++)
        from[i] = a.data + RQ_MIN(i, rows - 1) * a.row_step;
    for (int k = 0; k < depth; k++) {
#pragma GCC unroll 4
        for (int i = 0; i < TILE_ROWS; i++) {
            const float factor = from[i][k * a.col_step];
#pragma GCC unroll 32
            for (int j = 0; j < TILE_COLS; j++)
                sums[i][j] += factor * panel[k][j];
        }
    }
    for (int i = 0; i < rows; i++)
        for (int j = 0; j < TILE_COLS; j++)
            c[i * c_step + j] += sums[i][j];
}

RQ_VECTORISED void rq_add_product(float *c, size_t c_step, rq_strided a, rq_strided b, int rows,
                                  int cols, int depth)
{
    _Alignas(64) float panel[PANEL_DEPTH][TILE_COLS]; /* of b, gathered to fit the first cache */
    for (int first = 0; first < depth; first += PANEL_DEPTH) {
        const int count = RQ_MIN(PANEL_DEPTH, depth - first);
        for (int col = 0; col < cols; col += TILE_COLS) {
            for (int k = 0; k < count; k++)
                for (int j = 0; j < TILE_COLS; j++)
                    panel[k][j] = b.data[(first + k) * b.row_step + (col + j) * b.col_step];
            for (int row = 0; row < rows; row += TILE_ROWS) {
                const rq_strided part = {a.data + row * a.row_step + first * a.col_step, a.row_step,
                                         a.col_step};
                add_tile(c + row * c_step + col, c_step, part, panel, RQ_MIN(TILE_ROWS, rows - row),
                         count);
            }
        }
    }
}

RQ_VECTORISED void rq_factor_inverse(float *matrix, size_t step, int size, float *diagonal,
                                     float *scratch)
{
    /* Eliminating from the last variable to the first gives H = M D M'. Column k of M, times D's
     * entry, is left in row k of the lower triangle. */
    for (int k = size - 1; k >= 0; k--) {
        const float *pivot = matrix + k * step;
        diagonal[k] = pivot[k];
        for (int i = 0; i < k; i++)
            rq_add_scaled(matrix + i * step, -pivot[i] / pivot[k], pivot,
                          RQ_ROUND_UP(i + 1, RQ_LANES));
    }
    /* V is the inverse of M: its row j is e_j less M[j][k] times each later row k. */
    for (int j = size - 1; j >= 0; j--) {
        memset(scratch, 0, size * sizeof *scratch);
        scratch[j] = 1;
        for (int k = j + 1; k < size; k++) {
            float *later = matrix + k * step;
            const float entry = later[j] / diagonal[k];
            const int aligned = k / RQ_LANES * RQ_LANES;
            later[j] = 0;
            float head[RQ_LANES] = {0}; /* the row's first lanes, less what is still M's */
            memcpy(head + (k - aligned), later + k, (aligned + RQ_LANES - k) * sizeof *head);
            rq_add_scaled(scratch + aligned, -entry, head, RQ_LANES);
            rq_add_scaled(scratch + aligned + RQ_LANES, -entry, later + aligned + RQ_LANES,
                          size - aligned - RQ_LANES);
        }
        memcpy(matrix + j * step + j, scratch + j, (size - j) * sizeof *scratch);
    }
}
