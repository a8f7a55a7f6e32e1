/* The tile of rows and slots that a workgroup of a product for prefill takes. */

const uint HALF = RQ_VK_TILE_ROWS / 2;

rq_vk_tile tile;

/* False if it is empty. A dense product's tiles have so many slots. */
bool take_tile(uint slots)
{
    if (args.picks == 0) {
        tile.first = int(gl_WorkGroupID.y * slots);
        tile.count = min(int(slots), args.slots - tile.first);
        take_dense_matrices();
        return true;
    }
    tile = Tiles(args.tiles).at[gl_WorkGroupID.y];
    take_matrices_of(tile.expert);
    return tile.count > 0;
}

uint first_row_of_tile()
{
    return gl_WorkGroupID.x * (GATED ? HALF : 2 * HALF);
}

uint slot_at(uint i)
{
    return args.picks != 0 ? Ints(args.sorted).at[tile.first + i] : tile.first + i;
}
