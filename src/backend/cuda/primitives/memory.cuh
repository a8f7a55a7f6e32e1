/* Loads and copies that say how the caches should treat them. */
#pragma once

#include "backend/cuda/primitives/common.cuh"

namespace rq::cuda
{

constexpr int CACHE_LINE = 128, SECTOR = 32; /* in bytes. A line is fetched a sector at a time */

RQ_DEVICE uint32_t shared_address(const void *pointer)
{
    return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

/* Weights never change, and an SM reads each once, so they stay out of L1. */
RQ_DEVICE uint4 load_weights16(const uint8_t *at)
{
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "l"(at));
    return v;
}

RQ_DEVICE uint2 load_weights8(const uint8_t *at)
{
    uint2 v;
    asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(v.x), "=r"(v.y)
                 : "l"(at));
    return v;
}

RQ_DEVICE uint32_t load_weights4(const uint8_t *at)
{
    uint32_t v;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(v) : "l"(at));
    return v;
}

RQ_DEVICE uint32_t load_weights2(const uint8_t *at)
{
    uint32_t v;
    asm volatile("ld.global.nc.L1::no_allocate.u16 %0, [%1];" : "=r"(v) : "l"(at));
    return v;
}

/* The same from an address in shared memory. */
RQ_DEVICE uint4 load_weights16(uint32_t address)
{
    uint4 v;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
                 : "r"(address));
    return v;
}

RQ_DEVICE uint2 load_weights8(uint32_t address)
{
    uint2 v;
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(v.x), "=r"(v.y) : "r"(address));
    return v;
}

RQ_DEVICE uint32_t load_weights4(uint32_t address)
{
    uint32_t v;
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(v) : "r"(address));
    return v;
}

RQ_DEVICE uint32_t load_weights2(uint32_t address)
{
    uint32_t v;
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(v) : "r"(address));
    return v;
}

/* Loads from shared memory in some lanes, and leaves the others' as it is. */
RQ_DEVICE void load_if(bool wanted, uint4 &v, uint32_t address)
{
    asm volatile("{\n"
                 ".reg .pred wanted;\n"
                 "setp.ne.u32 wanted, %5, 0;\n"
                 "@wanted ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];\n"
                 "}"
                 : "+r"(v.x), "+r"(v.y), "+r"(v.z), "+r"(v.w)
                 : "r"(address), "r"(static_cast<uint32_t>(wanted)));
}

/* A load that the compiler may not put off until after a later wait. */
RQ_DEVICE float load_early(const float *at)
{
    float v;
    asm volatile("ld.global.f32 %0, [%1];" : "=f"(v) : "l"(at));
    return v;
}

/* Brings a sector into L1. */
RQ_DEVICE void touch(const void *at)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(at));
}

RQ_DEVICE void prefetch_line(const void *at)
{
    asm volatile("prefetch.global.L2 [%0];" ::"l"(at));
}

/* The whole warp starts a run of bytes on its way into L2. Both ends are multiples of 16. */
RQ_DEVICE void prefetch_run(const uint8_t *at, int bytes)
{
#if __CUDA_ARCH__ >= 900
    if (lane_id() == 0 && bytes > 0)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(at), "r"(bytes));
#else
    for (int done = lane_id() * CACHE_LINE; done < bytes; done += WARP * CACHE_LINE)
        prefetch_line(at + done);
#endif
}

/* Starts copying 16 bytes to shared memory; zeros instead, unless `real`. */
RQ_DEVICE void copy_async(uint32_t to, const void *from, bool real = true)
{
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from),
                 "r"(real ? 16 : 0)
                 : "memory");
}

/* Closes a group of copies. An empty group counts too. */
RQ_DEVICE void commit_copies()
{
    asm volatile("cp.async.commit_group;" ::: "memory");
}

/* Waits until at most PENDING of this thread's groups are unfinished. */
template <int PENDING>
RQ_DEVICE void await_copies()
{
    asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

/* Ends the thread's accesses to shared memory before any bulk copy that it then starts or allows.
 * No barrier does that: a load may still be on its way when the copy replaces its bytes. */
RQ_DEVICE void fence_bulk_copies()
{
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

/* The same for loads alone, at far less cost. It is true for any result of arithmetic, whose NaN
 * has other bits, but the compiler cannot know that. So what it guards waits for `result`, and
 * with it for all the warp's loads that went into it. */
RQ_DEVICE bool has_arrived(float result)
{
    return __float_as_uint(result) != 0xFFFFFFFF;
}

/* Whether a barrier in shared memory has opened for the n-th time, given n % 2 and counting from 0.
 */
RQ_DEVICE bool has_opened(uint32_t barrier, uint32_t parity)
{
#if __CUDA_ARCH__ >= 900
#define RQ_MBARRIER_WAIT "mbarrier.try_wait"
#else
#define RQ_MBARRIER_WAIT "mbarrier.test_wait"
#endif
    uint32_t open;
    asm volatile("{\n"
                 ".reg .pred open;\n" RQ_MBARRIER_WAIT ".parity.shared.b64 open, [%1], %2;\n"
                 "selp.u32 %0, 1, 0, open;\n"
                 "}"
                 : "=r"(open)
                 : "r"(barrier), "r"(parity)
                 : "memory");
#undef RQ_MBARRIER_WAIT
    return open;
}

} // namespace rq::cuda
