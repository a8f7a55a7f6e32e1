/* Looking up the code books. avx2/look_up.h describes each operation. */
#ifndef RQ_BACKEND_CPU_NEON_LOOK_UP_H
#define RQ_BACKEND_CPU_NEON_LOOK_UP_H

#include "backend/cpu/books.h"
#include "backend/cpu/vector/fields.h"

INLINE words join_shorts(words low, words high)
{
    return vbslq_u32(splat_word(0xFFFF), low, high);
}

INLINE void split_runs(words out[2], source s, size_t offset, bool by_bytes)
{
    const words early = quads(s, offset, 32);
    const words late = quads(s, offset + 16, 32);
    out[0] =
        by_bytes ? (words)vuzp1q_u8((bytes)early, (bytes)late) : (words)vuzp1q_u32(early, late);
    out[1] =
        by_bytes ? (words)vuzp2q_u8((bytes)early, (bytes)late) : (words)vuzp2q_u32(early, late);
}

INLINE words look_up_low(words table, words index)
{
    return look_up(table, index);
}

/* An index outside a table of 64 leaves its byte as it was. */
INLINE void look_up_planes(words out[2], const rq_book *book, int size, words low, words high)
{
    UNROLLED (plane, 2) {
        bytes found[2] = {{0}};
        UNROLLED (part, size / 64)
            found[part / 4] =
                vqtbx4q_u8(found[part / 4], vld1q_u8_x4(book->planes[plane] + 64 * part),
                           (bytes)(low ^ EVERY_BYTE(part % 4 * 64)));
        out[plane] = (words)found[0];
        if (size == RQ_SMALL_BOOK)
            out[plane] = (words)vbslq_u8(vceqzq_u8((bytes)high), found[0], found[1]);
    }
}

INLINE void look_up_halves(words out[2], const rq_book *book, int size, words low, words high)
{
    (void)size;
    const uint32_t *table = book->words;
    words entries[4];
    UNROLLED (group, 4) {
        const words index = (low >> 8 * group & 255) | (high >> 8 * group & 255) << 8;
        entries[group] =
            (words){table[index[0]], table[index[1]], table[index[2]], table[index[3]]};
    }
    UNROLLED (half, 2)
        out[half] = entries[2 * half] | entries[2 * half + 1] << 8;
}

#include "backend/cpu/vector/signs.h"

#endif
