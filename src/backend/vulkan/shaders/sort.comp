#version 460
/* Lists the slots by expert and cuts the list into tiles, with a workgroup for each expert. The
 * order within an expert's slots varies, and changes no result. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_sort);

shared int listed;

void main()
{
    const int expert = int(gl_WorkGroupID.x);
    if (THREAD == 0)
        listed = 0;
    float earlier = 0;
    for (uint slot = THREAD; slot < args.slots; slot += THREADS)
        earlier += float(Ints(args.picks).at[slot] < expert);
    const int first = int(workgroup_sum(earlier));
    barrier();
    for (uint slot = THREAD; slot < args.slots; slot += THREADS)
        if (Ints(args.picks).at[slot] == expert)
            Ints(args.sorted).at[first + atomicAdd(listed, 1)] = int(slot);
    barrier();

    /* Each expert has one tile more than its share, so it need not know how the others' end. Those
     * that it has no use for are left empty. */
    const int first_tile = first / RQ_VK_TILE_TOKENS + expert;
    const int tiles = (first + listed) / RQ_VK_TILE_TOKENS + expert + 1 - first_tile;
    for (int i = int(THREAD); i < tiles; i += int(THREADS)) {
        const int done = i * RQ_VK_TILE_TOKENS;
        Tiles(args.tiles).at[first_tile + i] =
            rq_vk_tile(expert, first + done, min(RQ_VK_TILE_TOKENS, listed - done));
    }
}
