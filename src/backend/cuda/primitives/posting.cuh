/* Handing words to blocks that are already running, with no barrier.
 *
 * The words start *blank*, and each reader asks for those that it needs until none is. No result
 * looks blank: it is not a place in a list, and the GPU's own NaN has other bits. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

constexpr uint32_t BLANK = 0xFFFFFFFF;

RQ_DEVICE void post(void *to, uint32_t word)
{
    asm volatile("st.relaxed.gpu.global.u32 [%0], %1;" ::"l"(to), "r"(word) : "memory");
}

RQ_DEVICE void post(void *to, float value)
{
    post(to, __float_as_uint(value));
}

RQ_DEVICE void post(void *to, size_t address)
{
    asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(to), "l"(address) : "memory");
}

RQ_DEVICE void post(void *to, float2 pair)
{
    asm volatile("st.relaxed.gpu.global.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(pair.x), "f"(pair.y)
                 : "memory");
}

/* These read what is there now. */
RQ_DEVICE void look(uint32_t &v, const void *at)
{
    asm volatile("ld.relaxed.gpu.global.u32 %0, [%1];" : "=r"(v) : "l"(at) : "memory");
}

RQ_DEVICE void look(uint4 &v, const void *at)
{
    asm volatile("ld.relaxed.gpu.global.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at)
                 : "memory");
}

RQ_DEVICE bool has_blank(const uint4 &v)
{
    return max(max(v.x, v.y), max(v.z, v.w)) == BLANK;
}

/* The whole warp calls `read` until it returns false, which means that it met nothing blank. */
template <class Read>
RQ_DEVICE void until_delivered(Read read)
{
    constexpr int MOST_TRIES = 1 << 22; /* a second or more */
#pragma unroll 1
    for (int tries = 0; __any_sync(ALL_LANES, read()); tries++)
        if (tries == MOST_TRIES)
            __trap();
}

} // namespace rq::cuda
