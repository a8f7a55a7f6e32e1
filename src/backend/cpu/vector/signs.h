/* Giving signs to the levels of a code book, by shuffles of 16 bytes. A target's look_up.h includes
 * this unless it has a better way. Byte j of a lane belongs to group j of its run. */
#ifndef RQ_BACKEND_CPU_VECTOR_SIGNS_H
#define RQ_BACKEND_CPU_VECTOR_SIGNS_H

/* Spreads a word's four fields of seven signs over its bytes. */
INLINE words spread_sevens(words word)
{
    const words pairs = join_shorts(word, word << 2);
    return (pairs & 0x3FFF3FFF) + (pairs & 0x3F803F80);
}

/* The signs of values 0 to 3 get bits 2, 0, 6 and 4, and those of 4 to 7 the bits above. Where only
 * `seven` are stored, the eighth makes their number even. */
INLINE words place_all_signs(words signs, bool seven)
{
    static const uint8_t low[16] = {0x00, 0x24, 0x21, 0x05, 0x60, 0x44, 0x41, 0x65,
                                    0x30, 0x14, 0x11, 0x35, 0x50, 0x74, 0x71, 0x55};
    static const uint8_t high[16] = {0x00, 0x28, 0x22, 0x0A, 0xA0, 0x88, 0x82, 0xAA,
                                     0x00, 0x28, 0x22, 0x0A, 0xA0, 0x88, 0x82, 0xAA};
    const words first = load_quads(low, 0, 0);
    if (seven)
        return look_up_low(first, signs) ^ look_up(load_quads(high, 0, 0), signs >> 4);
    const words plain = first & EVERY_BYTE(0x55);
    return look_up(plain, signs) | look_up(plain << 1, signs >> 4);
}

/* The signs of the four values in a plane of two-bit levels, as sign_levels() takes them. */
INLINE words place_signs(words signs, bool seven, int plane)
{
    return place_all_signs(signs, seven) >> plane;
}

/* The signs of values `first` and `first` + 2 in bits 3 and 7. `first` is 0, 1, 4 or 5. The other
 * bits mean nothing. */
INLINE words place_two_signs(words signs, bool seven, int first)
{
    return place_all_signs(signs, seven) << (1 + 2 * (first % 2) - first / 4);
}

/* out[i] gets the IQ2 code of level i of each byte. A level and its sign are joined in the low
 * three bits of a nibble, whose fourth stays clear. */
INLINE void sign_levels(words out[4], words levels, words signs)
{
    static const uint8_t sign_above[16] = {CENTRE + 8, CENTRE + 25, CENTRE + 43, 0,
                                           CENTRE - 8, CENTRE - 25, CENTRE - 43};
    static const uint8_t sign_below[16] = {CENTRE + 8,  CENTRE - 8,  CENTRE + 25,
                                           CENTRE - 25, CENTRE + 43, CENTRE - 43};
    const words even = (levels & EVERY_BYTE(0x33)) | (signs & EVERY_BYTE(0x44));
    const words odd = (levels >> 1 & EVERY_BYTE(0x66)) | (signs & EVERY_BYTE(0x11));
    UNROLLED (nibble, 2) {
        out[2 * nibble] = look_up_low(load_quads(sign_above, 0, 0), even >> 4 * nibble);
        out[2 * nibble + 1] = look_up_low(load_quads(sign_below, 0, 0), odd >> 4 * nibble);
    }
}

#endif
