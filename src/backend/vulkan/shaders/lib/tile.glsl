/* The tile of rows and slots that a workgroup of a product for prefill takes. */

const uint HALF = RQ_VK_TILE_ROWS / 2;

rq_vk_tile tile;

/* False if it is empty. */
bool take_tile()
{
    if (args.picks == 0) {
        tile.first = int(gl_WorkGroupID.y * RQ_VK_TILE_TOKENS);
        tile.count = min(RQ_VK_TILE_TOKENS, args.slots - tile.first);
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

/* A run of a line, which is `high` if it is in the tile's second half. */
stored_run fetch_line(bool high, uint line, uint run)
{
    return fetch_weights(GATED && high, first_row_of_tile() + (GATED ? line % HALF : line), run);
}

/* Eight of its weights, times `factor`. */
eight widen_line(bool high, stored_run x, uint part, float factor)
{
    if (GATED && UP_TYPE != TYPE && high)
        return widen_run(UP_TYPE, x, part, args.books) * (scale_of(UP_TYPE, x) * factor);
    return widen_run(TYPE, x, part, args.books) * (scale_of(TYPE, x) * factor);
}

uint slot_at(uint i)
{
    return args.picks != 0 ? Ints(args.picks).at[tile.first + i] : tile.first + i;
}

/* The sums of four neighbouring rows in the tile's first half, and of those in its second. */
void put_results(uint slot, uint row, vec4 low, vec4 high)
{
    if (GATED)
        UNROLLED (uint i = 0; i < 4; i++)
            low[i] = swiglu(low[i], high[i]);
    Vectors to = Vectors(row_of(args.to, slot, args.to_width));
    if (row < args.rows)
        to.at[row / 4] = low;
    if (!GATED && row + HALF < args.rows)
        to.at[(row + HALF) / 4] = high;
}
