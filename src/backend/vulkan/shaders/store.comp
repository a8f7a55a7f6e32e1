#version 460
/* Makes one row of the cache for each token, or for each that completes a group: pools, normalises,
 * rotates and rounds it. An index row is narrower than the workgroup, whose other threads repeat
 * it. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/cache.glsl"
#include "lib/rotation.glsl"
#include "lib/rounding.glsl"

ARGUMENTS(rq_vk_store);
layout(constant_id = 3) const int FORMAT = RQ_ROW_FP8_BF16;
const uint DIM = FORMAT == RQ_VK_INDEX_ROW ? RQ_INDEX_DIM : RQ_HEAD_DIM;

#define ROW gl_WorkGroupID.x
#define FIRST (8 * THREAD % DIM)

rq_vk_place place;
shared uint thread_scales[RQ_VK_ROW_THREADS];

/* Overlapping groups take the first half of each earlier token's channels, and the second half of
 * their own tokens'. */
void read_member(int position, out eight values, out eight gates)
{
    const uint span = args.from_width / 2;
    const uint first = FIRST + (position > place.position - args.layer.ratio ? span - DIM : 0);
    const address token =
        left_by(position, place, ROW, args.from, args.open, args.open_slots, 4 * args.from_width);
    values = load(token, first);
    gates = load(token, span + first);
    if (args.ape != 0)
        gates += load(args.ape, (position & args.layer.ratio - 1) * span + first);
}

/* Each channel is a softmax-weighted mean over the members of the group. */
eight pool()
{
    const int start = max(place.position + 1 - args.pooled_tokens, 0);
    eight values, gates, largest;
    for (int position = start; position <= place.position; position++) {
        read_member(position, values, gates);
        largest =
            position == start ? gates : eight(max(largest[0], gates[0]), max(largest[1], gates[1]));
    }
    eight sum = ZEROS, total = ZEROS;
    for (int position = start; position <= place.position; position++) {
        read_member(position, values, gates);
        const eight weights = eight(exp(gates[0] - largest[0]), exp(gates[1] - largest[1]));
        total += weights;
        sum += matrixCompMult(weights, values);
    }
    return sum / total;
}

/* Writes so many words of scales: a byte for each block, and zeros past the row's end. */
void write_scales(address to, uint words, uint scale, uint block)
{
    thread_scales[THREAD] = scale;
    barrier();
    if (THREAD >= words)
        return;
    uint word = 0;
    for (uint i = 0; i < 4; i++) {
        const uint first = (4 * THREAD + i) * block;
        if (first < DIM)
            word |= thread_scales[first / 8] << 8 * i;
    }
    Words(to).at[THREAD] = word;
}

void write_index_row(uint group, eight x)
{
    const address sheet = index_sheet(args.layer, place, args.rows, group);
    const uint slot = group % RQ_INDEX_PAGE_ROWS;
    uint scale;
    const uint codes = round_index(args.hadamard != 0 ? hadamard(x) : x, scale);
    if (8 * THREAD < DIM)
        Words(sheet + slot * RQ_INDEX_CODE_BYTES).at[THREAD] = codes;
    write_scales(sheet + RQ_INDEX_SCALES_AT + 4 * slot, 1, scale, RQ_INDEX_BLOCK);
}

void write_fp4_row(address to, eight x)
{
    const float largest = max(block_largest(x, RQ_FP4_ROW_BLOCK), E2M1_MAX / 512);
    const uint scale = to_e4m3(largest / E2M1_MAX);
    Words(to).at[THREAD] = to_e2m1(x, from_e4m3(scale));
    write_scales(to + RQ_FP4_ROW_SCALES_AT, DIM / RQ_FP4_ROW_BLOCK / 4, scale, RQ_FP4_ROW_BLOCK);
}

void write_fp8_row(address to, eight x)
{
    const bool whole = FORMAT == RQ_ROW_FP8, coded = whole || FIRST < RQ_ROW_CODES;
    const uint block = whole ? RQ_FP8_ROW_BLOCK : RQ_ROW_BLOCK;
    precise const float wanted = max(block_largest(x, block), 1e-4) * (1 / E4M3_MAX);
    const uint scale = to_e8m0(wanted);
    const eight scaled = x * inverse_e8m0(scale);
    if (coded)
        Pairs(to).at[THREAD] = uvec2(to_e4m3(scaled[0]), to_e4m3(scaled[1]));
    else if (FORMAT == RQ_ROW_FP8_F32)
        store(to + RQ_ROW_ROPE_AT, FIRST - RQ_ROW_CODES, x);
    else
        Quads(to + RQ_ROW_ROPE_AT).at[(FIRST - RQ_ROW_CODES) / 8] =
            uvec4(to_bf16(x[0]), to_bf16(x[1]));
    write_scales(to + (whole ? RQ_FP8_ROW_SCALES_AT : RQ_ROW_SCALES_AT), 4, coded ? scale : 0,
                 block);
}

void main()
{
    place = Places(args.layer.places).at[ROW];
    const int ratio = args.fresh != 0 ? 1 : args.layer.ratio;
    if ((place.position + 1 & ratio - 1) != 0) {
        if (args.pooled != 0)
            store(row_of(args.pooled, ROW, DIM), FIRST, ZEROS);
        return;
    }
    eight x =
        args.pooled_tokens > 1 ? pool() : load(row_of(args.from, ROW, args.from_width), FIRST);
    const float scale = inverse_rms(8 * THREAD < DIM ? add_dot(0, x, x) : 0, DIM, args.eps);
    x = matrixCompMult(load(args.norm, FIRST), x * scale);
    if (args.pooled != 0)
        store(row_of(args.pooled, ROW, DIM), FIRST, x);
    expect_finite(args.layer.alarm, largest_bits(x));

    /* A group's position is that of its first token. */
    x = rotate(x, rotation_at(args.layer.rates, place.position + 1 - ratio, FIRST / 8, DIM / 8), 1);
    const uint group = place.position >> findLSB(ratio);
    if (FORMAT == RQ_VK_INDEX_ROW) {
        write_index_row(group, x);
        return;
    }
    const address to = args.fresh != 0
                           ? args.fresh + ROW * row_bytes(FORMAT)
                           : compressed_row(args.layer, place, args.rows, group, FORMAT);
    if (FORMAT == RQ_ROW_FP4)
        write_fp4_row(to, x);
    else
        write_fp8_row(to, x);
}
