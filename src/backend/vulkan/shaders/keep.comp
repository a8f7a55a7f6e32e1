#version 460
/* Copies each token's row into a ring of its tail, unless a later token of its span replaces it. */
#include "lib/common.glsl"

ARGUMENTS(rq_vk_keep);

void main()
{
    const uint row = gl_WorkGroupID.x;
    const rq_vk_place place = Places(args.places).at[row];
    if (place.span_end - place.position > args.slots)
        return;
    Quads from = Quads(args.from + address(row) * args.slot_bytes);
    Quads to = Quads(place.tail + (args.ring + place.position % args.slots * args.slot_bytes));
    for (uint i = THREAD; i < args.slot_bytes / 16; i += THREADS)
        to.at[i] = from.at[i];
}
