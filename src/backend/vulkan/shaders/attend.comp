#version 460
/* Attention, with a running softmax. A workgroup is one subgroup, whose lanes share out the 512
 * values. Workgroup (x, y, z) takes a few heads over split y of the rows of token z. It finishes
 * them if there is only one split, and otherwise leaves parts for merge.comp. */
#include "lib/common.glsl"
#include "lib/attention.glsl"

/* So a lane holds 64 values of queries and 64 sums, however wide the subgroup is. */
const uint HEADS = LANES / RQ_VK_LANES_A_HEAD, EIGHTS = HEAD_EIGHTS / LANES;

shared address listed[LANES];
eight queries[HEADS * EIGHTS], sums[HEADS * EIGHTS];
float largest[HEADS], total[HEADS];

/* Spare ones repeat the last. */
uint head_at(uint h)
{
    return min(gl_WorkGroupID.x * HEADS + h, args.heads - 1);
}

/* Only a lane's last eight values can be among those that rotate. */
uint first_of(uint i)
{
    return 8 * (i * LANES + THREAD);
}

/* The sink is a logit with no value. The first split counts its weight. */
void start_head(uint h, eight rotation)
{
    float squares = 0;
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        const eight x = load(head_of(args.queries, ROW, head_at(h)), first_of(i));
        squares = add_dot(squares, x, x);
        queries[h * EIGHTS + i] = i == EIGHTS - 1 ? rotate(x, rotation, 1) : x;
        sums[h * EIGHTS + i] = ZEROS;
    }
    const float norm = args.normalises != 0 ? inverse_rms(squares, RQ_HEAD_DIM, args.eps) : 1;
    UNROLLED (uint i = 0; i < EIGHTS; i++)
        queries[h * EIGHTS + i] *= norm * inversesqrt(float(RQ_HEAD_DIM));
    largest[h] = Floats(args.sinks).at[head_at(h)];
    total[h] = SPLIT == 0 ? 1 : 0;
}

/* A row is both key and value. */
void add_row(address row, bool compressed)
{
    eight values[EIGHTS];
    UNROLLED (uint i = 0; i < EIGHTS; i++)
        values[i] = read_attended(row, first_of(i), compressed);
    UNROLLED (uint h = 0; h < HEADS; h++) {
        float logit = 0;
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            logit = add_dot(logit, queries[h * EIGHTS + i], values[i]);
        logit = subgroupAdd(logit);
        if (logit > largest[h]) {
            const float shrink = exp(largest[h] - logit);
            largest[h] = logit;
            total[h] *= shrink;
            UNROLLED (uint i = 0; i < EIGHTS; i++)
                sums[h * EIGHTS + i] *= shrink;
        }
        const float weight = exp(logit - largest[h]);
        total[h] += weight;
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            sums[h * EIGHTS + i] += values[i] * weight;
    }
}

void end_head(uint h, eight rotation)
{
    const bool whole = args.splits == 1;
    const address to = whole ? head_of(args.to, ROW, head_at(h)) : part_of(ROW, head_at(h), SPLIT);
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        const eight sum = sums[h * EIGHTS + i] * (whole ? 1 / total[h] : 1);
        store(to, first_of(i), i == EIGHTS - 1 ? rotate(sum, rotation, -1) : sum);
    }
    if (!whole && THREAD == 0)
        Vectors(to).at[RQ_HEAD_DIM / 4] = vec4(largest[h], total[h], 0, 0);
}

void main()
{
    const rq_vk_place place = Places(args.layer.places).at[ROW];
    const uint start = SPLIT * rows_a_split(place);
    const uint end = min(start + rows_a_split(place), attended_rows(place));
    if (start >= end)
        return;
    const eight rotation =
        rotation_at(args.layer.rates, place.position, first_of(EIGHTS - 1) / 8, HEAD_EIGHTS);
    UNROLLED (uint h = 0; h < HEADS; h++)
        start_head(h, rotation);

    /* To find a row takes up to two reads, so each lane finds one. */
    for (uint first = start; first < end; first += LANES) {
        barrier();
        if (first + THREAD < end)
            listed[THREAD] = find_row(place, first + THREAD);
        barrier();
        for (uint at = first; at < min(first + LANES, end); at++)
            add_row(listed[at - first], at >= place.window_count);
    }

    UNROLLED (uint h = 0; h < HEADS; h++)
        if (gl_WorkGroupID.x * HEADS + h < args.heads)
            end_head(h, rotation);
}
