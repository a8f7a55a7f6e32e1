/* Reading the fields of blocks for all runs of a slab at once. */
#ifndef RQ_BACKEND_CPU_VECTOR_FIELDS_H
#define RQ_BACKEND_CPU_VECTOR_FIELDS_H

#include "backend/cpu/vector/slab.h"

/* The same 16 bytes of the block for every run, which byte_of() and short_of() choose among. */
INLINE words window(source s, size_t offset)
{
    return quads(s, offset, 0);
}

INLINE words byte_of(words window, words at)
{
    return shuffle(window, at | 0x80808000);
}

INLINE words short_of(words window, words at)
{
    return shuffle(window, at * 0x0101 + 0x80800100);
}

/* The byte in both halves of the lane, to multiply four codes by as two shorts. */
INLINE shorts byte_twice(words window, words at)
{
    return (shorts)shuffle(window, at * 0x00010001 | 0x80008000);
}

/* An F16 that the whole block shares. */
INLINE floats block_factor(source s, size_t offset)
{
    return splat_f16(s.block + offset, s.between);
}

/* Each run has one word, straight after the last one's. */
INLINE words run_word(source s, size_t offset)
{
    return quads(s, offset, 16);
}

/* Each run has one word, `step` after the last one's, with 12 more bytes behind it. */
INLINE words spaced_word(source s, size_t offset, size_t step)
{
    words all[4];
    columns(all, s, offset, step);
    return all[0];
}

/* Of 32 bytes that several runs share, the four that belong to code vector m. */
INLINE words shared_word(source s, size_t offset, size_t within, int m)
{
    return shuffle(quads(s, offset + 16 * (m / 4), within),
                   splat_word(0x03020100 + EVERY_BYTE(4 * (m % 4))));
}

/* Two bits a value: each 32 bytes hold four runs. */
INLINE words bit_pairs(source s, size_t offset, int m)
{
    return shared_word(s, offset, 32, m) >> 2 * (LANE_NUMBERS & 3) & EVERY_BYTE(3);
}

/* One bit a value: 32 bytes hold all eight runs. */
INLINE words single_bits(source s, size_t offset, int m)
{
    return shared_word(s, offset, 0, m) >> run_numbers(s) & EVERY_BYTE(1);
}

/* Of a word with a bit for each value of the run: all ones in the bytes of code vector m whose bit
 * is set. */
INLINE words bit_masks(words bits, int m)
{
    const words own_byte = shuffle(bits, EVERY_BYTE(4 * (LANE_NUMBERS & 3) + m / 2));
    const words wanted = splat_word(0x08040201U << 4 * (m % 2));
    return (words)((bytes)(own_byte & wanted) == (bytes)wanted);
}

/* Each run has 16 bytes: its first half in the low nibbles, its second in the high ones. The codes'
 * high nibbles are left as they fall. */
INLINE void nibbles(words out[CODE_VECTORS], source s, size_t offset, size_t step)
{
    columns(out, s, offset, step);
    UNROLLED (m, 4)
        out[4 + m] = out[m] >> 4;
}

#endif
