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

layout(constant_id = 5) const
    bool SKIPS = false; /* the blocks of slots that are past the tile's end */
layout(constant_id = 6) const uint OWN_EIGHTS =
    1; /* of a run, that a thread takes; two need 42 KB */
const uint SHARERS = 4, EIGHTS = SHARERS * OWN_EIGHTS, STEP = 8 * EIGHTS; /* of a line */
const uint ROW_BLOCKS = HALF / BLOCK, SLOT_GROUPS = RQ_VK_MATRIX_SUBGROUPS / ROW_BLOCKS;
const uint OWN_BLOCKS = RQ_VK_TILE_TOKENS / BLOCK / SLOT_GROUPS;

/* In one turn the threads fetch STEP columns of so many lines, of weights and of inputs. */
const uint LINES = THREADS / SHARERS, TURNS = RQ_VK_TILE_ROWS / LINES;

/* The weights' lines, then the inputs'. The spare column spreads a block's lines over the banks. */
const uint STRIDE = EIGHTS + 1, INPUTS = RQ_VK_TILE_ROWS * STRIDE;
shared uvec4 lines[2 * INPUTS];
shared uint slots[RQ_VK_TILE_TOKENS];
shared float units[RQ_VK_TILE_TOKENS];

#define ROW_BLOCK (gl_SubgroupID % ROW_BLOCKS)
#define FIRST_EIGHT (THREAD % SHARERS * OWN_EIGHTS)

address own_inputs[TURNS];
uvec4 fetched_inputs[TURNS * OWN_EIGHTS];
stored_run fetched_weights[TURNS];
sums_block low_sums[OWN_BLOCKS], high_sums[OWN_BLOCKS];

uint first_slot_of(uint own)
{
    return (own * SLOT_GROUPS + gl_SubgroupID / ROW_BLOCKS) * BLOCK;
}

uint line_of(uint turn)
{
    return turn * LINES + THREAD / SHARERS;
}

/* Past the tile's end, the last is read again. */
void take_slots()
{
    for (uint i = THREAD; i < RQ_VK_TILE_TOKENS; i += THREADS) {
        slots[i] = slot_at(min(i, tile.count - 1));
        units[i] = Floats(args.units).at[slots[i] / args.slots_an_input];
    }
    barrier();
    UNROLLED (uint turn = 0; turn < TURNS; turn++)
        own_inputs[turn] = input_of(slots[line_of(turn)], first_row_of_tile(), 2);
}

bool is_high(uint turn)
{
    return TURNS == 1 ? line_of(turn) >= HALF : turn >= TURNS / 2;
}

void fetch_step(uint step)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint first = step * EIGHTS + FIRST_EIGHT;
        fetched_weights[turn] = fetch_line(is_high(turn), line_of(turn), first / 2);
        UNROLLED (uint i = 0; i < OWN_EIGHTS; i++)
            fetched_inputs[turn * OWN_EIGHTS + i] = FixedQuads(own_inputs[turn]).at[first + i];
    }
}

void fill_lines()
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const float factor = GATED && is_high(turn) ? args.up_factor : args.factor;
        UNROLLED (uint i = 0; i < OWN_EIGHTS; i++) {
            const uint at = line_of(turn) * STRIDE + FIRST_EIGHT + i;
            const uint part = OWN_EIGHTS == 1 ? THREAD % 2 : i;
            lines[at] = to_f16(widen_line(is_high(turn), fetched_weights[turn], part, factor));
            lines[INPUTS + at] = fetched_inputs[turn * OWN_EIGHTS + i];
        }
    }
}

void add_step()
{
    UNROLLED (uint k = 0; k < EIGHTS; k += BLOCK / 8) {
        right_block low, high;
        LOAD_COLUMNS(low, lines, ROW_BLOCK * BLOCK * STRIDE + k, STRIDE, 8);
        LOAD_COLUMNS(high, lines, (HALF + ROW_BLOCK * BLOCK) * STRIDE + k, STRIDE, 8);
        UNROLLED (uint own = 0; own < OWN_BLOCKS; own++) {
            if (!SKIPS || own == 0 || first_slot_of(own) < tile.count) {
                left_block inputs;
                LOAD_ROWS(inputs, lines, INPUTS + first_slot_of(own) * STRIDE + k, STRIDE, 8);
                ADD_PRODUCT(low_sums[own], inputs, low);
                ADD_PRODUCT(high_sums[own], inputs, high);
            }
        }
    }
}

/* The subgroup's first two blocks of sums pass through `lines`, which is free by now. */
void put_blocks(uint first_slot)
{
    const uint ACROSS = BLOCK / 4, QUADS = BLOCK * ACROSS, staged = gl_SubgroupID * 2 * QUADS;
    barrier();
    STORE_ROWS(low_sums[0], lines, staged, ACROSS, 4);
    STORE_ROWS(high_sums[0], lines, staged + QUADS, ACROSS, 4);
    barrier();
    const float low_unit = 1 / args.factor, high_unit = 1 / (GATED ? args.up_factor : args.factor);
    for (uint i = gl_SubgroupInvocationID; i < QUADS; i += LANES) {
        const uint line = first_slot + i / ACROSS;
        const uint row = first_row_of_tile() + ROW_BLOCK * BLOCK + 4 * (i % ACROSS);
        if (line < tile.count)
            put_results(slots[line], row,
                        uintBitsToFloat(lines[staged + i]) * low_unit * units[line],
                        uintBitsToFloat(lines[staged + QUADS + i]) * high_unit * units[line]);
    }
}

void main()
{
    if (!take_tile())
        return;
    take_book(args.books);
    take_slots();
    UNROLLED (uint own = 0; own < OWN_BLOCKS; own++) {
        CLEAR(low_sums[own]);
        CLEAR(high_sums[own]);
    }

    const uint steps = args.cols / STEP;
    fetch_step(0);
    for (uint step = 0; step < steps; step++) {
        barrier(); /* all have multiplied the last step's */
        fill_lines();
        barrier();
        fetch_step(min(step + 1, steps - 1)); /* the next arrives during the products */
        add_step();
    }

    for (uint own = 0; own < OWN_BLOCKS; own++) {
        put_blocks(first_slot_of(own));
        DROP_FIRST(low_sums, OWN_BLOCKS);
        DROP_FIRST(high_sums, OWN_BLOCKS);
    }
}
