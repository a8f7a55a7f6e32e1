#version 460
/* Joins the parts that attend.comp left. Workgroup (x, y, z) takes stretch x of the values of head
 * y of token z. Its threads are lines across it, which share out the splits. */
#include "lib/common.glsl"
#include "lib/attention.glsl"

const uint ACROSS = RQ_VK_MERGED_VALUES / 4, LINES = THREADS / ACROSS;
const uint TURNS = RQ_VK_SPLITS / LINES, LANE_TURNS = (RQ_VK_SPLITS + LANES - 1) / LANES;

shared vec4 sums[THREADS];

void main()
{
    const uint head = gl_WorkGroupID.y, column = gl_WorkGroupID.x * ACROSS + THREAD % ACROSS;
    const rq_vk_place place = Places(args.layer.places).at[ROW];
    const uint rows = attended_rows(place), each = rows_a_split(place);

    /* So that all are fetched at once, splits with no rows are read too, and then passed over. */
    vec4 parts[TURNS];
    float peaks[TURNS];
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const address part = part_of(ROW, head, turn * LINES + THREAD / ACROSS);
        parts[turn] = Vectors(part).at[column];
        peaks[turn] = Floats(part).at[RQ_HEAD_DIM];
    }
    vec2 softmaxes[LANE_TURNS]; /* every subgroup has them all */
    float largest = Floats(part_of(ROW, head, 0)).at[RQ_HEAD_DIM], total = 0;
    UNROLLED (uint turn = 0; turn < LANE_TURNS; turn++) {
        const uint split = turn * LANES + gl_SubgroupInvocationID;
        const vec2 read = Vectors(part_of(ROW, head, split % RQ_VK_SPLITS)).at[RQ_HEAD_DIM / 4].xy;
        softmaxes[turn] = mix(vec2(largest, 0), read, bvec2(split * each < rows));
        largest = max(largest, softmaxes[turn].x);
    }
    largest = subgroupMax(largest);
    UNROLLED (uint turn = 0; turn < LANE_TURNS; turn++)
        total += softmaxes[turn].y * exp(softmaxes[turn].x - largest);
    total = subgroupAdd(total);

    vec4 sum = vec4(0);
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const bool used = (turn * LINES + THREAD / ACROSS) * each < rows;
        sum += mix(vec4(0), parts[turn] * exp(peaks[turn] - largest), bvec4(used));
    }
    sums[THREAD] = sum;
    barrier();
    if (THREAD >= ACROSS)
        return;
    UNROLLED (uint line = 1; line < LINES; line++)
        sum += sums[line * ACROSS + THREAD];
    Vectors(head_of(args.to, ROW, head)).at[column] = sum * (1 / total);
}
