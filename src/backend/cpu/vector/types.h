/* Vectors of LANES 32-bit lanes. A target's header defines LANES, includes this, and then gives
 * the few operations that C's operators lack; avx2/target.h describes each. A *quad* is four
 * lanes: 16 bytes, the reach of a shuffle on every target. */
#ifndef RQ_BACKEND_CPU_VECTOR_TYPES_H
#define RQ_BACKEND_CPU_VECTOR_TYPES_H

#include <string.h>

#include "base/common.h"

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));
typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));
typedef uint8_t bytes __attribute__((vector_size(4 * LANES)));
typedef float four_floats __attribute__((vector_size(16)));

/* Together these keep arrays of vectors in registers, and make constants of arguments. */
#define INLINE static inline __attribute__((always_inline))
#ifdef __clang__
#define UNROLL_NEXT _Pragma("clang loop unroll(full)")
#else
#define UNROLL_NEXT _Pragma("GCC unroll 32")
#endif
// NOLINTNEXTLINE(bugprone-macro-parentheses): `i` is declared here
#define UNROLLED(i, count) UNROLL_NEXT for (int i = 0, i##_end = (count); i < i##_end; i++)

#endif
