/* The rotation of a head's last values by their position. */

const uint ROTATED_EIGHTS = RQ_ROPE_DIM / 8;
const eight NO_ROTATION = eight(1, 0, 1, 0, 1, 0, 1, 0);

uint high_product(uint a, uint b)
{
    uint high, low;
    umulExtended(a, b, high, low);
    return high;
}

/* Vulkan's own are good to only 2^-11, and angles here reach a million. So the angle becomes a
 * fraction of a turn in fixed point, where whole turns overflow, and a series does the rest. */
vec2 cos_and_sin(float angle)
{
    const uvec2 TURNS_A_RADIAN = uvec2(0x28BE60DBu, 0x9391054Au); /* times 2^64 */
    const uint whole = uint(angle), part = uint(fract(angle) * 4294967296.0);
    const uint turn = whole * TURNS_A_RADIAN.x + high_product(whole, TURNS_A_RADIAN.y) +
                      high_product(part, TURNS_A_RADIAN.x);
    const uint quarter = turn + (1u << 29) >> 30;
    const float x = float(int(turn - (quarter << 30))) * (6.283185307179586 / 4294967296.0);
    const float y = x * x;
    const float s =
        x + x * y * (-1.0 / 6 + y * (1.0 / 120 + y * (-1.0 / 5040 + y * (1.0 / 362880))));
    const float c =
        1 +
        y * (-0.5 + y * (1.0 / 24 + y * (-1.0 / 720 + y * (1.0 / 40320 - y * (1.0 / 3628800)))));
    const vec2 turned = (quarter & 1) != 0 ? vec2(-s, c) : vec2(c, s);
    return (quarter & 2) != 0 ? -turned : turned;
}

/* A cosine and a sine for each pair of the eight values that are number `group` of `groups`. */
eight rotation_at(address rates, int position, uint group, uint groups)
{
    if (group < groups - ROTATED_EIGHTS)
        return NO_ROTATION;
    /* The model rounds the angle to float32, which far into a sequence is part of it. */
    precise const vec4 angles = position * Vectors(rates).at[group % ROTATED_EIGHTS];
    return eight(cos_and_sin(angles.x), cos_and_sin(angles.y), cos_and_sin(angles.z),
                 cos_and_sin(angles.w));
}

vec4 rotate(vec4 x, vec4 by, float direction)
{
    precise const vec4 turned = x * by.xxzz + x.yxwz * by.yyww * (direction * vec4(-1, 1, -1, 1));
    return turned;
}

/* `direction` is 1, or -1 to undo it. */
eight rotate(eight x, eight rotation, float direction)
{
    return eight(rotate(x[0], rotation[0], direction), rotate(x[1], rotation[1], direction));
}
