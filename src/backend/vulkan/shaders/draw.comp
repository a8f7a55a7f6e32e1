#version 460
/* Draws with no filter, by the rule of backend/draw.h. A workgroup finds the best of its own
 * tokens, and the host then chooses among those. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"

ARGUMENTS(rq_vk_draw_row);

shared uint best_key, best_token;

/* rq_mix64() */
uint64_t mix64(uint64_t x)
{
    x += 0x9E3779B97F4A7C15ul;
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9ul;
    x = (x ^ x >> 27) * 0x94D049BB133111EBul;
    return x ^ x >> 31;
}

/* rq_draw_noise(), whose -log(1 - u) is log(1 + u / (1 - u)). */
float noise(uint token)
{
    const uint bits = uint(mix64(args.key + token) >> 32);
    const float u = min((float(bits) + 0.5) / 4294967296.0, 1 - 1.0 / 16777216);
    return -log(log_one_plus(u / (1 - u)));
}

/* It also adds the token's term to its logit. */
uint key_of_token(uint token)
{
    float logit = Floats(args.logits).at[token];
    if (args.terms != 0) {
        logit += Floats(args.terms).at[token];
        Floats(args.logits).at[token] = logit;
    }
    expect_finite(args.alarm, magnitude_bits(logit));
    return key_of(args.temperature != 0 ? logit / args.temperature + noise(token) : logit);
}

void main()
{
    const uint token = gl_WorkGroupID.x * THREADS + THREAD;
    const uint key = token < args.vocab ? key_of_token(token) : 0;
    if (THREAD == 0) {
        best_key = 0;
        best_token = args.vocab;
    }
    barrier();
    const uint most = subgroupMax(key);
    if (subgroupElect())
        atomicMax(best_key, most);
    barrier();
    if (key == best_key)
        atomicMin(best_token, token);
    barrier();
    if (THREAD == 0)
        Pairs(args.to).at[gl_WorkGroupID.x] =
            uvec2(best_key ^ SIGN, best_token); /* an rq_vk_candidate */
}
