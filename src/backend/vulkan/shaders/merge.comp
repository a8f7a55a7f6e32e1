#version 460
/* Joins the parts that attend.comp left. Workgroup (x, y) takes head x of token y. */
#include "lib/common.glsl"
#include "lib/attention.glsl"

void main()
{
    const uint head = gl_WorkGroupID.x, row = gl_WorkGroupID.y;
    const rq_vk_place place = Places(args.layer.places).at[row];
    const uint splits = (attended_rows(place) - 1) / rows_a_split(place) + 1;
    float largest = Floats(args.sinks).at[head];
    /* So that all are fetched at once, spare splits repeat the last, with no weight. */
    UNROLLED (uint split = 0; split < RQ_VK_SPLITS; split++)
        largest = max(largest, Floats(part_of(row, head, min(split, splits - 1))).at[RQ_HEAD_DIM]);

    eight sum = ZEROS;
    float total = 0;
    UNROLLED (uint split = 0; split < RQ_VK_SPLITS; split++) {
        const address part = part_of(row, head, min(split, splits - 1));
        const vec2 softmax = Vectors(part).at[RQ_HEAD_DIM / 4].xy;
        const float shrink = exp(softmax.x - largest) * float(split < splits);
        total += softmax.y * shrink;
        sum += load(part, 8 * THREAD) * shrink;
    }
    store(head_of(args.to, row, head), 8 * THREAD, sum * (1 / total));
}
