/* Small things that every module uses. */
#ifndef RQ_BASE_COMMON_H
#define RQ_BASE_COMMON_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* A function defined in a header and compiled both as C and, by nvcc, for the GPU. */
#ifdef __CUDACC__
#define RQ_SHARED static __host__ __device__ __forceinline__
#else
#define RQ_SHARED static inline
#endif

#define RQ_COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define RQ_MIN(a, b) ((a) < (b) ? (a) : (b))
#define RQ_MAX(a, b) ((a) > (b) ? (a) : (b))
#define RQ_CEIL_DIV(n, step) (((n) + (step)-1) / (step))
#define RQ_ROUND_UP(n, step) (RQ_CEIL_DIV(n, step) * (step))

/* Reports how far a long job has come. `report` may be NULL. */
typedef struct {
    void (*report)(void *user, uint64_t done, uint64_t total);
    void *user;
} rq_progress;

/* Takes a line for the user about something that is no failure of the call. `tell` may be NULL. */
typedef struct {
    void (*tell)(void *user, const char *message);
    void *user;
} rq_notices;

/* SplitMix64's finaliser: a well-mixed function of a counter. */
RQ_SHARED uint64_t rq_mix64(uint64_t x)
{
    x += 0x9E3779B97F4A7C15U;
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9U;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBU;
    return x ^ (x >> 31);
}

#endif
