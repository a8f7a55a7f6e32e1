/* The kernels that work value by value, and the entry point of an instruction set. */
#include "backend/cpu/vector/vector.h"

enum { CHAINS = 4 }; /* independent sums, to hide the latency of each */

static float sum_squares(const float *in, int count)
{
    floats sums[CHAINS] = {{0}};
    for (const float *end = in + count; in < end; in += CHAINS * LANES) {
        UNROLLED (line, sizeof sums / RQ_LINE)
            fetch_near((uintptr_t)in + FETCH_AHEAD + line * RQ_LINE);
        UNROLLED (c, CHAINS)
            sums[c] = fused(load(in + c * LANES), load(in + c * LANES), sums[c]);
    }
    return sum_of((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

static void combine(float *out, const float *const *in, const float *weights, int terms, int count)
{
    for (int i = 0; i < count; i += CHAINS * LANES) {
        floats sums[CHAINS] = {{0}};
        for (int t = 0; t < terms; t++)
            UNROLLED (c, CHAINS)
                sums[c] = fused(splat(weights[t]), load(in[t] + i + c * LANES), sums[c]);
        UNROLLED (c, CHAINS)
            store(out + i + c * LANES, sums[c]);
    }
}

static void swiglu(float *gate, const float *up, float limit, int count)
{
    for (int i = 0; i < count; i += LANES) {
        const floats z = smaller(splat(limit), load(gate + i));
        const floats clamped = smaller(splat(limit), larger(splat(-limit), load(up + i)));
        store(gate + i, z / (1 + exponential(-z)) * clamped);
    }
}

void TARGETED(rq_install)(rq_kernels *kernels, bool exact)
{
    TARGETED(rq_install_floats)(kernels);
    TARGETED(rq_install_integers)(kernels, exact);
    kernels->attend = TARGETED(rq_attend);
    kernels->score = TARGETED(rq_score);
    kernels->sum_squares = sum_squares;
    kernels->combine = combine;
    kernels->swiglu = swiglu;
}
