#version 460
/* Rounds a product's inputs to F16, each in a unit of its own. Workgroup (x, y) takes part x of
 * token y. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/halves.glsl"

ARGUMENTS(rq_vk_narrow);

shared uint subgroup_largest[SUBGROUPS];

void main()
{
    const uint row = gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    const address from = row_of(args.from, row, args.width);
    uint largest = 0;
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS)
        largest = max(largest, largest_bits(load(from, first)));
    largest = subgroupMax(largest);
    if (subgroupElect())
        subgroup_largest[gl_SubgroupID] = largest;
    barrier();
    for (uint i = 0; i < SUBGROUPS; i++)
        largest = max(largest, subgroup_largest[i]);

    const uint unit = unit_for(largest);
    Quads to = Quads(row_of(args.to, row, args.width / 2));
    for (uint first = 8 * THREAD; first < args.width; first += 8 * THREADS)
        to.at[first / 8] = to_f16(load(from, first) * inverse_e8m0(unit));
    if (THREAD == 0)
        Words(args.units).at[row] =
            largest < INFINITE ? floatBitsToUint(from_e8m0(unit)) : NOT_A_NUMBER;
}
