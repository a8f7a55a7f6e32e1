#version 460
/* The product for prefill. A workgroup takes a tile of rows and slots. It widens STEP columns at a
 * time into shared memory, and fetches the next while it multiplies these.
 *
 * The threads are a square. Each sums four neighbouring rows in either half of the tile, for four
 * neighbouring slots in either half. So with SwiGLU it has the gate and the up value of a result.
 */
#include "lib/common.glsl"
#include "lib/product.glsl"
#include "lib/tile.glsl"

/* Of a tile's slots. Routed experts run both forms, and each takes the tiles that suit it. */
layout(constant_id = 5) const uint HALVES = 2;
const uint STEP = RUN, TOGETHER = 4; /* columns, in a turn of each loop */
const uint OWN_SLOTS = 4 * HALVES;

/* Column by column. */
shared float tile_weights[STEP][RQ_VK_TILE_ROWS], tile_inputs[STEP][RQ_VK_TILE_TOKENS];
vec4 low_sums[OWN_SLOTS], high_sums[OWN_SLOTS];

/* Neighbouring threads are a block of 8 by 4, so that they read few different values. */
#define ACROSS (THREAD / 32 % 2 * 8 + THREAD / 2 % 8)
#define DOWN (THREAD / 64 * 4 + THREAD / 16 % 2 * 2 + THREAD % 2)

/* A thread fetches eight columns of one slot, and of one row. */
#define LINE (THREAD / 2)
#define PART (THREAD % 2)

void add_step()
{
    ROLLED (uint first = 0; first < STEP; first += TOGETHER) {
        UNROLLED (uint i = 0; i < TOGETHER; i++) {
            const uint k = first + i;
            vec4 low, high;
            UNROLLED (uint r = 0; r < 4; r++) {
                low[r] = tile_weights[k][4 * ACROSS + r];
                high[r] = tile_weights[k][HALF + 4 * ACROSS + r];
            }
            UNROLLED (uint t = 0; t < OWN_SLOTS; t++) {
                const vec4 x = vec4(tile_inputs[k][t / 4 * HALF + 4 * DOWN + t % 4]);
                low_sums[t] = fma(low, x, low_sums[t]);
                high_sums[t] = fma(high, x, high_sums[t]);
            }
        }
    }
}

void main()
{
    if (!take_tile() || args.picks != 0 && (tile.count > HALF) != (HALVES == 2))
        return;
    take_book(args.books);
    const address own_input = input_of(slot_at(min(LINE, tile.count - 1)), first_row_of_tile(), 4);
    UNROLLED (uint t = 0; t < OWN_SLOTS; t++)
        low_sums[t] = high_sums[t] = vec4(0);

    eight x = load(own_input, 8 * PART);
    stored_run fetched = fetch_line(LINE >= HALF, LINE, 0);
    for (uint step = 0; step < args.cols; step += STEP) {
        const eight w = widen_line(LINE >= HALF, fetched, PART, 1);
        barrier(); /* all have multiplied the last step's */
        UNROLLED (uint i = 0; i < 8; i++) {
            tile_inputs[8 * PART + i][LINE] = x[i / 4][i % 4];
            tile_weights[8 * PART + i][LINE] = w[i / 4][i % 4];
        }
        barrier();
        const uint next = min(step + STEP, args.cols - STEP);
        x = load(own_input, next + 8 * PART);
        fetched = fetch_line(LINE >= HALF, LINE, next / RUN);
        add_step();
    }

    UNROLLED (uint t = 0; t < OWN_SLOTS; t++) {
        const uint line = t / 4 * HALF + 4 * DOWN + t % 4;
        if (line < tile.count)
            put_results(slot_at(line), first_row_of_tile() + 4 * ACROSS, low_sums[t], high_sums[t]);
    }
}
