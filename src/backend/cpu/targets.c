/* The instruction sets that have kernels, and which of them this processor runs. */
#include "backend/cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "base/os.h"

static bool always(void)
{
    return true;
}

#if defined(__x86_64__)
/* Every processor with these two also has F16C. */
static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

static bool has_avx_vnni(void)
{
    unsigned features[4] = {0};
    __get_cpuid_count(7, 1, &features[0], &features[1], &features[2], &features[3]);
    return has_avx2() && features[0] & bit_AVXVNNI;
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") &&
           __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512vnni") &&
           __builtin_cpu_supports("avx512vbmi") && __builtin_cpu_supports("gfni");
}

static bool has_bf16(void)
{
    return has_avx512() && __builtin_cpu_supports("avx512bf16");
}

static bool has_amx(void)
{
    return has_bf16() && rq_request_amx();
}
#endif

const rq_cpu_target rq_targets[] = {
    {"plain", always, rq_install_plain},
#if defined(__x86_64__)
    {"AVX2", has_avx2, rq_install_avx2},
    {"AVX-VNNI", has_avx_vnni, rq_install_avx_vnni},
    {"AVX-512", has_avx512, rq_install_avx512},
    {"AVX-512-BF16", has_bf16, rq_install_bf16},
    {"AMX", has_amx, rq_install_amx},
#elif defined(__aarch64__)
    {"NEON", rq_has_arm_dot_products, rq_install_neon},
#endif
    {NULL, NULL, NULL},
};

const rq_cpu_target *rq_best_target(void)
{
    const rq_cpu_target *best = rq_targets;
    for (const rq_cpu_target *target = rq_targets; target->name; target++)
        if (target->usable())
            best = target;
    return best;
}

void rq_kernels_init(rq_kernels *out, const rq_cpu_target *target, bool exact)
{
    *out = (rq_kernels){0};
    rq_install_plain(out, exact);
    target->install(out, exact);
}
