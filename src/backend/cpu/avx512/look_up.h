/* Looking up the code books with no load for any entry: one permutation serves 64 indices from 128
 * bytes of a plane. avx2/look_up.h and vector/signs.h describe each operation. */
#ifndef RQ_BACKEND_CPU_AVX512_LOOK_UP_H
#define RQ_BACKEND_CPU_AVX512_LOOK_UP_H

#include "backend/cpu/books.h"
#include "backend/cpu/vector/fields.h"

enum { PART = RQ_BOOK_PART };

/* The bits of `mask` come from `set`, and the others from `clear`. */
INLINE words select_bits(words set, words clear, uint32_t mask)
{
    return (words)_mm512_ternarylogic_epi32((__m512i)set, (__m512i)clear, (__m512i)splat_word(mask),
                                            0xE4);
}

INLINE words join_shorts(words low, words high)
{
    return select_bits(low, high, 0xFFFF);
}

INLINE void split_runs(words out[2], source s, size_t offset, bool by_bytes)
{
    const __m512i first = _mm512_loadu_si512(s.block + offset);
    const __m512i second = _mm512_loadu_si512(s.block + s.between + offset);
    const words even_bytes = EVERY_BYTE(8) * LANE_NUMBERS + 0x06040200;
    UNROLLED (i, 2)
        out[i] = (words)(by_bytes ? _mm512_permutex2var_epi8(
                                        first, (__m512i)(even_bytes + EVERY_BYTE(i)), second)
                                  : _mm512_permutex2var_epi32(
                                        first, (__m512i)(2 * LANE_NUMBERS + i), second));
}

/* By the low seven bits of each index. */
INLINE __m512i look_up_part(const uint8_t *part, words index)
{
    return _mm512_permutex2var_epi8(_mm512_loadu_si512(part), (__m512i)index,
                                    _mm512_loadu_si512(part + PART / 2));
}

/* Every part is looked up, and the indices' higher bits then halve the candidates in turn. */
INLINE words look_up_plane(const uint8_t *plane, int size, words low, words high)
{
    __m512i found[RQ_LARGEST_BOOK / PART];
    UNROLLED (i, size / PART)
        found[i] = look_up_part(plane + i * PART, low);
    UNROLLED (round, __builtin_ctz(size / PART)) {
        const __mmask64 upper =
            round ? _mm512_test_epi8_mask((__m512i)high, _mm512_set1_epi8((char)(1 << round >> 1)))
                  : _mm512_movepi8_mask((__m512i)low);
        UNROLLED (i, size / PART / 2 >> round)
            found[i] = _mm512_mask_blend_epi8(upper, found[2 * i], found[2 * i + 1]);
    }
    return (words)found[0];
}

INLINE void look_up_planes(words out[2], const rq_book *book, int size, words low, words high)
{
    UNROLLED (plane, 2)
        out[plane] = look_up_plane(book->planes[plane], size, low, high);
}

/* The largest book is sorted, and so dense that plane 1 changes at most once in a step. It has done
 * so if plane 0 has wrapped round. */
INLINE words infer_plane(const rq_book *book, words known, words low, words high)
{
    const words step = select_bits(low >> 4, high << 4, EVERY_BYTE(15));
    const __mmask64 wrapped =
        _mm512_cmplt_epu8_mask((__m512i)known, look_up_part(book->first[0], step));
    return (words)_mm512_mask_blend_epi8(wrapped, look_up_part(book->first[1], step),
                                         look_up_part(book->last, step));
}

INLINE void look_up_halves(words out[2], const rq_book *book, int size, words low, words high)
{
    const words first = look_up_plane(book->planes[0], size, low, high);
    const words second = size == RQ_LARGEST_BOOK ? infer_plane(book, first, low, high)
                                                 : look_up_plane(book->planes[1], size, low, high);
    out[0] = join_shorts(first, second << 16);
    out[1] = join_shorts(first >> 16, second);
}

/* The top bit of each byte means nothing. */
INLINE words spread_sevens(words word)
{
    return (words)_mm512_multishift_epi64_epi8(_mm512_set1_epi64(0x352E2720150E0700),
                                               (__m512i)word);
}

/* What puts a value's sign in bit `to`. Byte 7 - i of such a matrix lists the bits whose parity is
 * bit i of the result. */
INLINE uint64_t sign_to(int to, int value, bool seven)
{
    return (uint64_t)(seven && value == 7 ? 0x7F : 1 << value) << 8 * (7 - to);
}

INLINE words move_signs(words signs, uint64_t matrix)
{
    return (words)_mm512_gf2p8affine_epi64_epi8((__m512i)signs, _mm512_set1_epi64((int64_t)matrix),
                                                0);
}

/* The plane's first two go to bits 4 and 5, and its last two to bits 2 and 3. */
INLINE words place_signs(words signs, bool seven, int plane)
{
    uint64_t matrix = 0;
    UNROLLED (i, 4)
        matrix |= sign_to(i < 2 ? 4 + i : i, 4 * plane + i, seven);
    return move_signs(signs, matrix);
}

INLINE words place_two_signs(words signs, bool seven, int first)
{
    return move_signs(signs, sign_to(3, first, seven) | sign_to(7, first + 2, seven));
}

/* Codes from bytes that have a level at bit `level_at` and a sign at bit `sign_at`, below bit 6. */
INLINE words signed_levels(words fields, int level_at, int sign_at)
{
    const words index = EVERY_BYTE(4) * LANE_NUMBERS + 0x03020100;
    const words level = index >> level_at & EVERY_BYTE(3);
    const bytes magnitude = (bytes)(EVERY_BYTE(8) + 17 * level + (level >> 1 & EVERY_BYTE(1)));
    const bytes negative = -(bytes)(index >> sign_at & EVERY_BYTE(1));
    const bytes table = (magnitude ^ negative) - negative + CENTRE;
    return (words)_mm512_permutexvar_epi8((__m512i)fields, (__m512i)table);
}

INLINE void sign_levels(words out[4], words levels, words signs)
{
    const words early = select_bits(levels, signs, EVERY_BYTE(15));
    const words late = select_bits(signs, levels, EVERY_BYTE(15)) >> 2;
    UNROLLED (i, 2) {
        out[i] = signed_levels(early, 2 * i, 4 + i);
        out[2 + i] = signed_levels(late, 2 + 2 * i, i);
    }
}

#endif
