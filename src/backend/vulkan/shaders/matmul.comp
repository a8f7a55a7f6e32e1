#version 460
/* The product for prefill. A workgroup takes a tile of rows and slots. It decodes STEP columns at a
 * time into shared memory, and fetches the next while it multiplies these. */
#include "lib/common.glsl"
#include "lib/product.glsl"
#include "lib/tile.glsl"

const uint STEP = 32;
/* The threads are a square. Each sums OWN_ROWS rows, SIDE apart, for OWN_SLOTS neighbouring slots.
 */
const uint SIDE = 16, OWN_ROWS = RQ_VK_TILE_ROWS / SIDE, OWN_SLOTS = RQ_VK_TILE_TOKENS / SIDE;

/* The spare column spreads a column's rows over the banks. */
shared vec4 tile_weights[RQ_VK_TILE_ROWS][STEP / 4 + 1];
shared vec4 tile_inputs[RQ_VK_TILE_TOKENS][STEP / 4 + 1];

void main()
{
    if (!take_tile(RQ_VK_TILE_TOKENS))
        return;
    const uint first_row = first_row_of_tile();

    /* A thread fetches eight columns of one slot, and of one row in each half of the tile. */
    const uint line = THREAD / (STEP / 8), part = THREAD % (STEP / 8);
    const address own_input = input_of(slot_at(min(line, tile.count - 1)), first_row, 4);
    const uint across = THREAD % SIDE, first_slot = THREAD / SIDE * OWN_SLOTS;

    float sums[OWN_ROWS][OWN_SLOTS];
    UNROLLED (uint r = 0; r < OWN_ROWS; r++)
        UNROLLED (uint t = 0; t < OWN_SLOTS; t++)
            sums[r][t] = 0;

    for (uint step = 0; step <= args.cols; step += STEP) {
        const uint col = min(step, args.cols - STEP) + 8 * part;
        const eight x = load(own_input, col), low = weights_at(false, first_row + line, col);
        const eight high = weights_at(GATED, first_row + line + (GATED ? 0 : HALF), col);

        if (step != 0 && first_slot < tile.count) {
            for (uint k = 0; k < STEP / 4; k++) {
                vec4 inputs[OWN_SLOTS];
                UNROLLED (uint t = 0; t < OWN_SLOTS; t++)
                    inputs[t] = tile_inputs[first_slot + t][k];
                UNROLLED (uint r = 0; r < OWN_ROWS; r++) {
                    const vec4 w = tile_weights[across + SIDE * r][k];
                    UNROLLED (uint t = 0; t < OWN_SLOTS; t++)
                        sums[r][t] = add_dot(sums[r][t], w, inputs[t]);
                }
            }
        }
        barrier();
        UNROLLED (uint i = 0; i < 2; i++) {
            tile_inputs[line][2 * part + i] = x[i];
            tile_weights[line][2 * part + i] = low[i];
            tile_weights[HALF + line][2 * part + i] = high[i];
        }
        barrier();
    }

    UNROLLED (uint t = 0; t < OWN_SLOTS; t++) {
        if (first_slot + t < tile.count) {
            const uint slot = slot_at(first_slot + t);
            UNROLLED (uint r = 0; r < (GATED ? OWN_ROWS / 2 : OWN_ROWS); r++)
                put_result(slot, first_row + across + SIDE * r, sums[r][t],
                           sums[r | OWN_ROWS / 2][t]);
        }
    }
}
