#version 460
/* The product for prefill. A workgroup takes a tile of rows and slots. It widens STEP columns at a
 * time into shared memory, and fetches the next while it multiplies these.
 *
 * The threads are a square. Each sums four neighbouring rows in either half of the tile, so with
 * SwiGLU it has the gate and the up value of a result. It does so for every SIDE-th slot, so a tile
 * that is partly empty spares all threads alike.
 *
 * NVIDIA's compiler gives most forms of this just under 128 registers. With more, half as many
 * workgroups run at once and a fifth of the speed is lost, so time any change. */
#include "lib/common.glsl"
#include "lib/product.glsl"
#include "lib/tile.glsl"

layout(constant_id = 5) const bool SKIPS = false; /* most of the slots past the tile's end */
const uint STEP = RUN, SIDE = 16, OWN_SLOTS = RQ_VK_TILE_TOKENS / SIDE;

/* Neighbouring threads are a block of 8 by 4, so that they read few different values. */
#define ACROSS (THREAD / (8 * SIDE) * 8 + THREAD / 2 % 8)
#define DOWN (THREAD / 16 % (SIDE / 2) * 2 + THREAD % 2)

/* A thread fetches eight columns of one row, and in each turn four columns of one slot. */
#define LINE (THREAD / 2)
const uint INPUT_LINES = RQ_VK_THREADS / 4, TURNS = RQ_VK_TILE_TOKENS / INPUT_LINES;

/* Column by column, in *quads* of lines. Two spare quads after every four columns spread the
 * threads' writes over the banks. */
const uint COLUMN = RQ_VK_TILE_ROWS / 4, QUADS = STEP * COLUMN + STEP / 2;
shared vec4 tile_weights[QUADS], tile_inputs[QUADS];

address own_inputs[TURNS];
vec4 fetched_inputs[TURNS];
stored_run fetched_weights;
vec4 sums[2 * OWN_SLOTS]; /* for each slot, of the low half and of the high */

uint column_at(uint k)
{
    return k * COLUMN + k / 4 * 2;
}

/* Which of the tile's slots that line of the inputs holds. A quad is four of one thread's. */
uint held_by(uint line)
{
    return (line / (4 * SIDE) * 4 + line % 4) * SIDE + line / 4 % SIDE;
}

void fetch_step(uint step)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++)
        fetched_inputs[turn] = Vectors(own_inputs[turn]).at[step * (STEP / 4)];
    fetched_weights = fetch_line(LINE >= HALF, LINE, step);
}

/* Each two rows change places. A weight and its sum then lie in different banks of registers. */
void fill_tile()
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint line = turn * INPUT_LINES + THREAD / 4;
        UNROLLED (uint i = 0; i < 4; i++)
            tile_inputs[column_at(THREAD % 4 * 4) + i * COLUMN + line / 4][line % 4] =
                fetched_inputs[turn][i];
    }
    const eight w = widen_line(LINE >= HALF, fetched_weights, THREAD % 2, 1);
    UNROLLED (uint i = 0; i < 8; i++)
        tile_weights[column_at(THREAD % 2 * 8) + column_at(i) + LINE / 4][LINE % 4 ^ 1] =
            w[i / 4][i % 4];
}

vec4 add_forwards(vec4 sum, vec4 w, float x)
{
    return vec4(fma(w.x, x, sum.x), fma(w.y, x, sum.y), fma(w.z, x, sum.z), fma(w.w, x, sum.w));
}

vec4 add_backwards(vec4 sum, vec4 w, float x)
{
    return add_forwards(sum.wzyx, w.wzyx, x).wzyx;
}

/* For the thread's first `slots`, which must be a constant. It goes to and fro over its rows, so
 * that each product shares an operand with the one before. */
void add_step(uint slots)
{
    UNROLLED (uint k = 0; k < STEP; k++) {
        const vec4 low = tile_weights[column_at(k) + ACROSS].yxwz;
        const vec4 high = tile_weights[column_at(k) + SIDE + ACROSS].yxwz;
        const eight x =
            eight(tile_inputs[column_at(k) + DOWN], tile_inputs[column_at(k) + SIDE + DOWN]);
        UNROLLED (uint t = 0; t < OWN_SLOTS; t += 2) {
            if (t < slots) {
                sums[2 * t] = add_forwards(sums[2 * t], low, x[t / 4][t % 4]);
                sums[2 * t + 1] = add_forwards(sums[2 * t + 1], high, x[t / 4][t % 4]);
            }
            if (t + 1 < slots) {
                sums[2 * t + 3] = add_backwards(sums[2 * t + 3], high, x[t / 4][t % 4 + 1]);
                sums[2 * t + 2] = add_backwards(sums[2 * t + 2], low, x[t / 4][t % 4 + 1]);
            }
        }
    }
}

void main()
{
    if (!take_tile())
        return;
    take_book(args.books);
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint held = min(held_by(turn * INPUT_LINES + THREAD / 4), tile.count - 1);
        own_inputs[turn] = input_of(slot_at(held), first_row_of_tile(), 4) + 16 * (THREAD % 4);
    }
    UNROLLED (uint i = 0; i < 2 * OWN_SLOTS; i++)
        sums[i] = vec4(0);

    const uint steps = args.cols / STEP, slots = (tile.count + SIDE - 1) / SIDE;
    fetch_step(0);
    ROLLED (uint step = 0; step < steps; step++) {
        barrier(); /* all have multiplied the last step's */
        fill_tile();
        barrier();
        fetch_step(min(step + 1, steps - 1)); /* the next arrives during the products */
        if (!SKIPS || slots == 8)
            add_step(8);
        else if (slots == 7)
            add_step(7);
        else if (slots > 4)
            add_step(6);
        else if (slots > 2)
            add_step(4);
        else
            add_step(2);
    }

    UNROLLED (uint t = 0; t < OWN_SLOTS; t++) {
        const uint held = t * SIDE + DOWN;
        if (held < tile.count)
            put_results(slot_at(held), first_row_of_tile() + 4 * ACROSS, sums[2 * t],
                        sums[2 * t + 1]);
    }
}
