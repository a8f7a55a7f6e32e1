/* What the decoders are made of, and those that read memory as they go. weights.glsl has the
 * others. Offsets here are less by the bytes that weights.c has moved apart, to `scales`. */

ARRAY(FixedWords, restrict readonly uint, 4);
ARRAY(FixedPairs, restrict readonly uvec2, 8);
ARRAY(FixedQuads, restrict readonly uvec4, 16);

/* Each takes an offset in bytes, which is a multiple of the size that it reads. */
uint word_at(address base, uint at)
{
    return FixedWords(base).at[at / 4];
}
uvec2 pair_at(address base, uint at)
{
    return FixedPairs(base).at[at / 8];
}
uvec4 quad_at(address base, uint at)
{
    return FixedQuads(base).at[at / 16];
}
uint byte_at(address base, uint at)
{
    return word_at(base, at) >> 8 * (at & 3) & 255;
}
uint short_at(address base, uint at)
{
    return word_at(base, at) >> 8 * (at & 2) & 0xFFFF;
}
float f16_at(address base, uint at)
{
    return from_f16(short_at(base, at));
}

uint field(uint word, uint first, uint count)
{
    return word >> first & (1u << count) - 1;
}

/* Eight codes travel in two words, a byte each. This gives the same field of each. */
uvec2 fields(uvec2 bytes, uint first, uint count)
{
    return bytes >> first & 0x01010101u * ((1u << count) - 1);
}

uvec2 nibbles(address base, uint at, uint group, uint groups)
{
    const uint low = groups / 2;
    return fields(pair_at(base, at + 8 * (group & low - 1)), (group & low) != 0 ? 4 : 0, 4);
}

uvec2 bit_pairs(address base, uint at, uint group)
{
    return fields(pair_at(base, at + 32 * (group >> 4) + 8 * (group & 3)), 2 * (group >> 2 & 3), 2);
}

uvec2 single_bits(address base, uint at, uint group)
{
    return fields(pair_at(base, at + 8 * (group & 3)), group >> 2, 1);
}

uvec2 spread_bits(uint bits)
{
    return uvec2(bits & 15, bits >> 4) * 0x00204081u & 0x01010101u;
}

/* Each byte plus 1024. As the low bits of that F16, a byte needs no conversion from an integer,
 * which is slow. */
vec4 raised(uint codes)
{
    const vec2 even = unpackHalf2x16(codes & 0x00FF00FFu | 0x64006400u);
    const vec2 odd = unpackHalf2x16(codes >> 8 & 0x00FF00FFu | 0x64006400u);
    return vec4(even.x, odd.x, even.y, odd.y);
}

/* Each byte less `centre`. */
eight centred(uvec2 codes, float centre)
{
    precise const vec4 low = raised(codes.x) - (1024 + centre);
    precise const vec4 high = raised(codes.y) - (1024 + centre);
    return eight(low, high);
}

/* The same times `scale`, which must have so few bits that (1024 + centre) scale is exact. */
eight scaled(uvec2 codes, float centre, float scale)
{
    precise const vec4 offset = vec4(-(1024 + centre) * scale);
    precise const vec4 low = fma(raised(codes.x), vec4(scale), offset);
    precise const vec4 high = fma(raised(codes.y), vec4(scale), offset);
    return eight(low, high);
}

eight with_offset(uvec2 codes, float scale, float offset)
{
    const eight x = centred(codes, 0);
    precise const eight values =
        eight(fma(x[0], vec4(scale), vec4(offset)), fma(x[1], vec4(scale), vec4(offset)));
    return values;
}

vec4 with_signs(vec4 x, uint signs)
{
    return uintBitsToFloat(floatBitsToUint(x) ^ uvec4(signs) << uvec4(31, 30, 29, 28) & SIGN);
}

eight with_signs(uvec2 magnitudes, float scale, uint signs)
{
    const eight x = scaled(magnitudes, 0, scale);
    return eight(with_signs(x[0], signs), with_signs(x[1], signs >> 4));
}

uint even_signs(uint seven)
{
    return seven | bitCount(seven) << 7;
}

float odd_scale(float factor, uint code, float unit)
{
    precise const float scale = factor * (float(2 * code + 1) * unit);
    return scale;
}

eight from_iq4(uvec2 codes, float scale, address books)
{
    const uvec4 book = quad_at(books, IQ4_BOOK) ^ 0x80808080u;
    uvec2 bytes = uvec2(0);
    UNROLLED (uint i = 0; i < 8; i++) {
        const uint code = field(codes[i / 4], 8 * (i % 4), 4);
        const uvec2 words = code < 8 ? book.xy : book.zw;
        bytes[i / 4] |= field((code & 4) == 0 ? words.x : words.y, 8 * (code & 3), 8)
                        << 8 * (i % 4);
    }
    return centred(bytes, 128) * scale;
}

eight from_iq1(uint index, float scale, uint shift_down, address books)
{
    const uvec2 entry = pair_at(books, IQ1_BOOK + 8 * index) ^ 0x80808080u;
    return (centred(entry, 128) + (shift_down != 0 ? -0.125 : 0.125)) * scale;
}

/* What Q4_K and Q5_K share: the first 16 bytes of a block. */
eight from_k_run(uvec2 codes, uvec4 header, uint run)
{
    const uvec3 bytes = header.yzw >> 8 * (run & 3) & 255;
    const uvec2 both =
        run < 4 ? bytes.xy & 63 : uvec2(bytes.z & 15, bytes.z >> 4) | bytes.xy >> 6 << 4;
    const vec2 factors = unpackHalf2x16(header.x) * vec2(both);
    return with_offset(codes, factors.x, -factors.y);
}

/* The other types of 32 values. `b` numbers the block, and `g` the eight values in it. */
eight decode_short_block(int type, address c, address s, uint b, uint g, address books)
{
    if (type == RQ_Q5_1) {
        const vec2 factors = unpackHalf2x16(word_at(c, 24 * b));
        const uvec2 fifths = spread_bits(byte_at(c, 24 * b + 4 + g));
        return with_offset(nibbles(c, 24 * b + 8, g, 4) | fifths << 4, factors.x, factors.y);
    }
    const uvec2 codes = nibbles(c, 16 * b, g, 4);
    if (type == RQ_Q4_0)
        return centred(codes, 8) * f16_at(s, 2 * b);
    if (type == RQ_Q4_1)
        return with_offset(codes, f16_at(s, 4 * b), f16_at(s, 4 * b + 2));
    if (type == RQ_Q5_0)
        return centred(codes | spread_bits(byte_at(s, 6 * b + 2 + g)) << 4, 16) * f16_at(s, 6 * b);
    return from_iq4(codes, f16_at(s, 2 * b), books); /* RQ_IQ4_NL */
}

eight decode_k_block(int type, address c, address s, uint b, uint g)
{
    if (type == RQ_Q3_K) {
        const uint u = g / 2;
        const uint scale = field(byte_at(s, 14 * b + (u & 7)), 4 * (u >> 3), 4) |
                           field(byte_at(s, 14 * b + 8 + (u & 3)), 2 * (u >> 2), 2) << 4;
        return centred(bit_pairs(c, 96 * b + 32, g) | single_bits(c, 96 * b, g) << 2, 4) *
               (f16_at(s, 14 * b + 12) * (int(scale) - 32));
    }
    if (type == RQ_Q4_K)
        return from_k_run(nibbles(c, 144 * b + 16 + 32 * (g >> 3), g, 8), quad_at(c, 144 * b),
                          g / 4);
    if (type == RQ_Q5_K) {
        const uvec2 low = nibbles(c, 176 * b + 48 + 32 * (g >> 3), g, 8);
        return from_k_run(low | single_bits(c, 176 * b + 16, g) << 4, quad_at(c, 176 * b), g / 4);
    }
    const uvec2 low = nibbles(c, 208 * b + 64 * (g >> 4), g, 16); /* RQ_Q6_K */
    const int scale = int(byte_at(c, 208 * b + 192 + g / 2) ^ 128) - 128;
    return centred(low | bit_pairs(c, 208 * b + 128, g) << 4, 32) * (f16_at(s, 2 * b) * scale);
}

eight decode_iq1_m(address c, uint b, uint g, address books)
{
    const uvec2 words = pair_at(c, 56 * b + 48);
    const uint factor = field(words.x, 12, 4) | field(words.x, 28, 4) << 4 |
                        field(words.y, 12, 4) << 8 | field(words.y, 28, 4) << 12;
    const uint nibble = field(byte_at(c, 56 * b + 32 + g / 2), 4 * (g & 1), 4);
    const uint scale = field(g < 16 ? words.x : words.y, 2 * (g & 8) + 3 * (g >> 1 & 3), 3);
    return from_iq1(byte_at(c, 56 * b + g) | (nibble & 7) << 8,
                    odd_scale(from_f16(factor), scale, 1), nibble >> 3, books);
}

eight decode_iq4_xs(address c, uint b, uint g, address books)
{
    const uvec2 header = pair_at(c, 136 * b);
    const uint run = g / 4;
    const uint scale = field(header.y, 4 * run, 4) | field(header.x, 16 + 2 * run, 2) << 4;
    return from_iq4(nibbles(c, 136 * b + 8 + 16 * run, g, 4),
                    from_f16(header.x) * (int(scale) - 32), books);
}

/* The other IQ types, whose F16 factor is all that lies apart. */
eight decode_iq_block(int type, address c, float factor, uint b, uint g, address books)
{
    const uint run = g / 4, place = g % 4;
    if (type == RQ_IQ2_XS) {
        const uint word = short_at(c, 72 * b + 2 * g);
        const uint scale = field(byte_at(c, 72 * b + 64 + run), 2 * (g & 2), 4);
        return with_signs(pair_at(books, IQ2_XS_BOOK + 8 * (word & 511)),
                          odd_scale(factor, scale, 0.125), even_signs(word >> 9));
    }
    if (type == RQ_IQ2_S) {
        const uint high = field(byte_at(c, 80 * b + 64 + run), 2 * place, 2);
        const uint scale = field(byte_at(c, 80 * b + 72 + run), 2 * (g & 2), 4);
        return with_signs(pair_at(books, IQ2_S_BOOK + 8 * (byte_at(c, 80 * b + g) | high << 8)),
                          odd_scale(factor, scale, 0.125), byte_at(c, 80 * b + 32 + g));
    }
    if (type == RQ_IQ3_XXS) {
        const uint indices = short_at(c, 96 * b + 2 * g), word = word_at(c, 96 * b + 64 + 4 * run);
        return with_signs(uvec2(word_at(books, IQ3_XXS_BOOK + 4 * (indices & 255)),
                                word_at(books, IQ3_XXS_BOOK + 4 * (indices >> 8))),
                          odd_scale(factor, word >> 28, 0.25),
                          even_signs(field(word, 7 * place, 7)));
    }
    if (type == RQ_IQ3_S) {
        const uint low = short_at(c, 108 * b + 2 * g);
        const uint ninth = field(byte_at(c, 108 * b + 64 + run), 2 * place, 2);
        const uint scale = field(word_at(c, 108 * b + 104), 4 * run, 4);
        return with_signs(uvec2(word_at(books, IQ3_S_BOOK + 4 * (low & 255 | (ninth & 1) << 8)),
                                word_at(books, IQ3_S_BOOK + 4 * (low >> 8 | (ninth & 2) << 7))),
                          odd_scale(factor, scale, 1), byte_at(c, 108 * b + 72 + g));
    }
    const uint word = short_at(c, 48 * b + 32 + 2 * run); /* RQ_IQ1_S */
    return from_iq1(byte_at(c, 48 * b + g) | field(word, 3 * place, 3) << 8,
                    odd_scale(factor, field(word, 12, 3), 1), word >> 15, books);
}

/* Eight number `g` of the matrix's 256 values number `b`. */
eight read_eight(int type, rq_vk_matrix matrix, uint b, uint g, address books)
{
    const address c = matrix.codes, s = matrix.scales;
    if (type == RQ_F32)
        return eight(uintBitsToFloat(quad_at(c, 1024 * b + 32 * g)),
                     uintBitsToFloat(quad_at(c, 1024 * b + 32 * g + 16)));
    if (type < RQ_Q8_0 || type == RQ_IQ4_NL)
        return decode_short_block(type, c, s, 8 * b + g / 4, g % 4, books);
    if (type <= RQ_Q6_K)
        return decode_k_block(type, c, s, b, g);
    if (type == RQ_IQ1_M)
        return decode_iq1_m(c, b, g, books);
    if (type == RQ_IQ4_XS)
        return decode_iq4_xs(c, b, g, books);
    return decode_iq_block(type, c, f16_at(s, 2 * b), b, g, books);
}
