/* The dense linear algebra that calibration needs, in float32. */
#ifndef RQ_CONVERT_QUANTISE_LINEAR_H
#define RQ_CONVERT_QUANTISE_LINEAR_H

#include "base/common.h"

/* Compiles a function once for each width of vector, and picks one at run time. Such functions keep
 * their sums in fixed lanes, so that every width gives the same bits. The picking takes GCC 12,
 * and runs before ThreadSanitizer is ready for it. */
#if defined(__x86_64__) && defined(__GLIBC__) && __GNUC__ >= 12 && !defined(__SANITIZE_THREAD__)
#define RQ_VECTORISED __attribute__((flatten, target_clones("arch=x86-64-v4", "avx2", "default")))
#else
#define RQ_VECTORISED
#endif

/* Element (i, j) is data[i row_step + j col_step]. */
typedef struct {
    const float *data;
    size_t row_step, col_step;
} rq_strided;

enum { RQ_PRODUCT_COLS = 32 };

/* c[rows][cols] += a[rows][depth] b[depth][cols], where `cols` is a multiple of RQ_PRODUCT_COLS. */
void rq_add_product(float *c, size_t c_step, rq_strided a, rq_strided b, int rows, int cols,
                    int depth);

/* y += scale x, for `count` values, a multiple of RQ_LANES. */
enum { RQ_LANES = 16 };
static inline void rq_add_scaled(float *restrict y, float scale, const float *restrict x, int count)
{
    for (int i = 0; i < count; i += RQ_LANES)
        for (int j = 0; j < RQ_LANES; j++)
            y[i + j] += scale * x[i + j];
}

/* Given a positive definite H[size][size], with rows `step` apart, finds the diagonal D and the
 * unit upper triangular V such that the inverse of H is V' inverse(D) V. V replaces H. `size` is a
 * multiple of RQ_LANES, and `scratch` holds as many values. */
void rq_factor_inverse(float *matrix, size_t step, int size, float *diagonal, float *scratch);

#endif
