/* The narrow formats of format/numbers.h. Rounding works on bits or by exact comparisons, so it
 * gives the CPU's codes whatever liberties a driver takes with arithmetic. */

const uint SIGN = 0x80000000u, INFINITE = 0x7F800000u, NOT_A_NUMBER = 0x7FC00000u;
const float E4M3_MAX = 448, E2M1_MAX = 6;

/* Magnitudes are ordered as these are, with NaN above all. */
uint magnitude_bits(float value)
{
    return floatBitsToUint(value) & ~SIGN;
}

uint largest_bits(eight x)
{
    const uvec4 most = max(floatBitsToUint(x[0]) & ~SIGN, floatBitsToUint(x[1]) & ~SIGN);
    return max(max(most.x, most.y), max(most.z, most.w));
}

/* For values that go into a choice or a rounding, which would pass over a NaN in silence. */
void expect_finite(address alarm, uint bits)
{
    if (bits >= INFINITE)
        Words(alarm).at[0] = 1;
}

/* Keys are ordered as their values are. Both zeros have one, and NaN has the least but for 0. */
uint key_of(float value)
{
    const uint magnitude = magnitude_bits(value);
    if (magnitude > INFINITE)
        return 1;
    return floatBitsToUint(value) >= SIGN ? SIGN - magnitude : SIGN + magnitude;
}

/* log(1 + x). Near 1, Vulkan's logarithm has too large an error. */
float log_one_plus(float x)
{
    const float s = x / (2 + x), y = s * s;
    const float series =
        1 + y * (1.0 / 3 + y * (1.0 / 5 + y * (1.0 / 7 + y * (1.0 / 9 + y * (1.0 / 11 + y / 13)))));
    return x < 1 ? 2 * s * series : log(1 + x);
}

/* ---- Widening ---- */

float from_e8m0(uint code)
{
    return uintBitsToFloat(code != 0 ? code << 23 : 0x00400000u);
}

float from_f16(uint code)
{
    return unpackHalf2x16(code).x;
}

eight from_f16(uvec4 words)
{
    return eight(unpackHalf2x16(words.x), unpackHalf2x16(words.y), unpackHalf2x16(words.z),
                 unpackHalf2x16(words.w));
}

eight from_bf16(uvec4 words)
{
    const vec4 even = uintBitsToFloat(words << 16), odd = uintBitsToFloat(words & 0xFFFF0000u);
    return eight(even.x, odd.x, even.y, odd.y, even.z, odd.z, even.w, odd.w);
}

/* Moved into an F16's fields, a code is 2^-8 of its value, subnormals included. */
vec4 e4m3_as_f16(uint codes)
{
    const vec2 even = unpackHalf2x16((codes & 0x007F007Fu) << 7 | (codes & 0x00800080u) << 8);
    const vec2 odd = unpackHalf2x16((codes & 0x7F007F00u) >> 1 | codes & 0x80008000u);
    return vec4(even.x, odd.x, even.y, odd.y);
}

/* If one code is NaN, all eight values are. */
eight from_e4m3(uvec2 codes, float scale)
{
    const uvec2 carries = (codes & 0x7F7F7F7Fu) + 0x01010101u;
    const bool nan = ((carries.x | carries.y) & 0x80808080u) != 0;
    return eight(e4m3_as_f16(codes.x), e4m3_as_f16(codes.y)) *
           uintBitsToFloat(nan ? NOT_A_NUMBER : floatBitsToUint(256 * scale));
}

float from_e4m3(uint code)
{
    return from_e4m3(uvec2(code, 0), 1)[0].x;
}

/* The nibbles at bits 0 and 16, as 2^-14 of their values. */
vec2 e2m1_as_f16(uint codes)
{
    return unpackHalf2x16((codes & 0x00070007u) << 9 | (codes & 0x00080008u) << 12);
}

/* A nibble a value. */
eight from_e2m1(uint codes, float scale)
{
    const vec2 a = e2m1_as_f16(codes), b = e2m1_as_f16(codes >> 4);
    const vec2 c = e2m1_as_f16(codes >> 8), d = e2m1_as_f16(codes >> 12);
    return eight(a.x, b.x, c.x, d.x, a.y, b.y, c.y, d.y) * (16384 * scale);
}

/* A byte a value. */
eight from_e2m1(uvec2 codes, float scale)
{
    const vec2 a = e2m1_as_f16(codes.x), b = e2m1_as_f16(codes.x >> 8);
    const vec2 c = e2m1_as_f16(codes.y), d = e2m1_as_f16(codes.y >> 8);
    return eight(a.x, b.x, a.y, b.y, c.x, d.x, c.y, d.y) * (16384 * scale);
}

/* ---- Narrowing, to the nearest and on a tie to the even code ---- */

uint shift_rounding(uint bits, uint count)
{
    return (bits + (1u << count - 1) - 1 + (bits >> count & 1)) >> count;
}

uvec4 to_f16(eight x)
{
    return uvec4(packHalf2x16(x[0].xy), packHalf2x16(x[0].zw), packHalf2x16(x[1].xy),
                 packHalf2x16(x[1].zw));
}

/* Of finite values. */
uvec2 to_bf16(vec4 x)
{
    uvec4 codes;
    UNROLLED (int i = 0; i < 4; i++)
        codes[i] = shift_rounding(floatBitsToUint(x[i]), 16);
    return codes.xz | codes.yw << 16;
}

uint to_e4m3(float value)
{
    const uint bits = min(magnitude_bits(value), floatBitsToUint(E4M3_MAX));
    const float magnitude = uintBitsToFloat(bits);
    const uint code = magnitude < 1.0 / 64 ? uint(roundEven(512 * magnitude))
                                           : shift_rounding(bits, 20) - (120 << 3);
    return code | floatBitsToUint(value) >> 24 & 0x80;
}

uint to_e4m3(vec4 x)
{
    return to_e4m3(x.x) | to_e4m3(x.y) << 8 | to_e4m3(x.z) << 16 | to_e4m3(x.w) << 24;
}

/* The codes of x / scale. Each is the number of midpoints that the value has passed. */
uint to_e2m1(eight x, float scale)
{
    const vec4 ties_down = scale * vec4(0.25, 1.25, 2.5, 5);
    const vec3 ties_up = scale * vec3(0.75, 1.75, 3.5);
    uint codes = 0;
    UNROLLED (int i = 0; i < 8; i++) {
        const float value = x[i / 4][i % 4];
        const uvec4 passed = uvec4(greaterThan(vec4(abs(value)), ties_down)) +
                             uvec4(greaterThanEqual(vec3(abs(value)), ties_up), 0);
        codes |= (passed.x + passed.y + passed.z + passed.w | floatBitsToUint(value) >> 28 & 8)
                 << 4 * i;
    }
    return codes;
}

/* The least power of two that is not below a positive normal number. */
uint to_e8m0(float value)
{
    return (floatBitsToUint(value) + 0x7FFFFF) >> 23 & 255;
}

float inverse_e8m0(uint code)
{
    return from_e8m0(254 - code);
}
