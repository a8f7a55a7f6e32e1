/* Rounding in blocks, by a workgroup of RQ_VK_ROW_THREADS that have eight values each. All its
 * threads must call these. */

shared uint thread_largest[RQ_VK_ROW_THREADS];
shared eight exchanged[RQ_VK_ROW_THREADS];

/* The largest magnitude in the thread's block of that many values. */
float block_largest(eight x, uint block)
{
    thread_largest[THREAD] = largest_bits(x);
    barrier();
    uint largest = 0;
    for (uint i = 0; i < block / 8; i++)
        largest = max(largest, thread_largest[THREAD ^ i]);
    return uintBitsToFloat(largest);
}

vec4 hadamard_of_four(vec4 x)
{
    precise const vec4 pairs = x.xxzz + x.yyww * vec4(1, -1, 1, -1);
    precise const vec4 all_four = pairs.xyxy + pairs.zwzw * vec4(1, 1, -1, -1);
    return all_four;
}

/* Over each RQ_INDEX_DIM values. */
eight hadamard(eight x)
{
    const vec4 low = hadamard_of_four(x[0]), high = hadamard_of_four(x[1]);
    x = eight(low + high, low - high);
    for (uint bit = 1; bit < RQ_INDEX_DIM / 8; bit *= 2) {
        barrier();
        exchanged[THREAD] = x;
        barrier();
        x = exchanged[THREAD ^ bit] + x * ((THREAD & bit) != 0 ? -1.0 : 1.0);
    }
    return x * inversesqrt(float(RQ_INDEX_DIM));
}

/* An index row's or query's E2M1 codes, and their block's E8M0 scale. */
uint round_index(eight x, out uint scale)
{
    const float least_normal = uintBitsToFloat(0x00800000u);
    precise const float wanted =
        max(block_largest(x, RQ_INDEX_BLOCK), E2M1_MAX * least_normal) * (1 / E2M1_MAX);
    scale = to_e8m0(wanted);
    return to_e2m1(x * inverse_e8m0(scale), 1);
}
