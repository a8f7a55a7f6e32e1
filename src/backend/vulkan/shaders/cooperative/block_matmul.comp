#version 460
/* matmul.comp on the matrix units. The inputs are those that narrow.comp has left.
 *
 * The subgroups are four across by two down. Each sums a block of rows in either half of the tile,
 * for every other block of slots. So with SwiGLU it has the gate and the up value of a result. */
#include "lib/common.glsl"
#include "lib/cooperative.glsl"
#include "lib/product.glsl"
#include "lib/halves.glsl"
#include "lib/tile.glsl"

layout(constant_id = 5) const uint TOKENS = RQ_VK_TILE_TOKENS;
const uint STEP = 32, EIGHTS = STEP / 8;
const uint ROW_BLOCKS = HALF / BLOCK, SLOT_GROUPS = RQ_VK_MATRIX_SUBGROUPS / ROW_BLOCKS;
const uint OWN_BLOCKS = TOKENS / BLOCK / SLOT_GROUPS;

/* In one turn the threads fetch STEP columns of so many lines. */
const uint LINES = THREADS / EIGHTS;
const uint WEIGHT_TURNS = RQ_VK_TILE_ROWS / LINES, INPUT_TURNS = (TOKENS + LINES - 1) / LINES;
const uint MOST_TURNS = 8;

/* The spare column spreads a block's lines over the banks. */
const uint STRIDE = EIGHTS + 1;
shared uvec4 tile_weights[RQ_VK_TILE_ROWS * STRIDE], tile_inputs[TOKENS * STRIDE];

#define ROW_BLOCK (gl_SubgroupID % ROW_BLOCKS)

uint first_row;
address own_inputs[MOST_TURNS];
uvec4 fetched_inputs[MOST_TURNS], fetched_weights[MOST_TURNS];

uint first_slot_of(uint own)
{
    return (own * SLOT_GROUPS + gl_SubgroupID / ROW_BLOCKS) * BLOCK;
}

uint line_of(uint turn)
{
    return turn * LINES + THREAD / EIGHTS;
}

uvec4 fetch_weights(uint turn, uint col)
{
    const bool high = LINES > HALF ? line_of(turn) >= HALF : turn >= WEIGHT_TURNS / 2;
    if (GATED && high)
        return to_f16(weights_at(true, first_row + line_of(turn) - HALF, col) * args.up_factor);
    return to_f16(weights_at(false, first_row + line_of(turn), col) * args.factor);
}

void fetch_step(uint step)
{
    const uint col = step + 8 * (THREAD % EIGHTS);
    UNROLLED (uint turn = 0; turn < INPUT_TURNS; turn++)
        fetched_inputs[turn] = quad_at(own_inputs[turn], 2 * col);
    UNROLLED (uint turn = 0; turn < WEIGHT_TURNS; turn++)
        fetched_weights[turn] = fetch_weights(turn, col);
}

void fill_tiles()
{
    const uint part = THREAD % EIGHTS;
    barrier(); /* all have multiplied the last step's */
    UNROLLED (uint turn = 0; turn < INPUT_TURNS; turn++)
        if (LINES <= TOKENS || line_of(turn) < TOKENS)
            tile_inputs[line_of(turn) * STRIDE + part] = fetched_inputs[turn];
    UNROLLED (uint turn = 0; turn < WEIGHT_TURNS; turn++)
        tile_weights[line_of(turn) * STRIDE + part] = fetched_weights[turn];
    barrier();
}

/* Through the weights' tile, which is free by now, so that both of a result's sums are at hand. */
void put_results(uint first_slot)
{
    const float low_unit = 1 / args.factor, high_unit = 1 / (GATED ? args.up_factor : args.factor);
    for (uint i = gl_SubgroupInvocationID; i < BLOCK * BLOCK; i += LANES) {
        const uint line = first_slot + i / BLOCK, row = first_row + ROW_BLOCK * BLOCK + i % BLOCK;
        if (line >= tile.count)
            break;
        const uint slot = slot_at(line), at = staged_at(gl_SubgroupID, 0, i);
        const float unit = Floats(args.units).at[slot / args.slots_an_input];
        const float low = uintBitsToFloat(tile_weights[at / 4][at % 4]) * low_unit * unit;
        const float high = staged[at] * high_unit * unit;
        put_result(slot, row, low, high);
        if (!GATED)
            put_result(slot, row + HALF, high, 0);
    }
}

void main()
{
    if (!take_tile(TOKENS))
        return;
    first_row = first_row_of_tile();
    UNROLLED (uint turn = 0; turn < INPUT_TURNS; turn++)
        own_inputs[turn] = input_of(slot_at(min(line_of(turn), tile.count - 1)), first_row, 2);
    sums_block low_sums[OWN_BLOCKS], high_sums[OWN_BLOCKS];
    UNROLLED (uint own = 0; own < OWN_BLOCKS; own++) {
        CLEAR(low_sums[own]);
        CLEAR(high_sums[own]);
    }

    fetch_step(0);
    for (uint step = 0; step < args.cols; step += STEP) {
        fill_tiles();
        fetch_step(min(step + STEP, args.cols - STEP)); /* the next arrives during the products */
        UNROLLED (uint k = 0; k < EIGHTS; k += BLOCK / 8) {
            right_block low, high;
            LOAD_COLUMNS(low, tile_weights, ROW_BLOCK * BLOCK * STRIDE + k, STRIDE, 8);
            LOAD_COLUMNS(high, tile_weights, (HALF + ROW_BLOCK * BLOCK) * STRIDE + k, STRIDE, 8);
            UNROLLED (uint own = 0; own < OWN_BLOCKS; own++) {
                left_block inputs;
                LOAD_ROWS(inputs, tile_inputs, first_slot_of(own) * STRIDE + k, STRIDE, 8);
                ADD_PRODUCT(low_sums[own], inputs, low);
                ADD_PRODUCT(high_sums[own], inputs, high);
            }
        }
    }

    for (uint own = 0; own < OWN_BLOCKS; own++) {
        barrier();
        STORE_ROWS(low_sums[0], tile_weights, staged_at(gl_SubgroupID, 0, 0) / 4, BLOCK / 4, 4);
        STAGE(high_sums[0]);
        barrier();
        put_results(first_slot_of(own));
        DROP_FIRST(low_sums, OWN_BLOCKS);
        DROP_FIRST(high_sums, OWN_BLOCKS);
    }
}
