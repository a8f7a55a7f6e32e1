/* The codecs of dense weights, 8 bits and wider. */
#pragma once

#include "backend/cuda/weights/codec/codec.cuh"

namespace rq::cuda
{

/* F16, BF16 and F32, kept as the F16 operands that the products would round them to.
 * A step is [8 fragments][32 lanes] of 16 bytes. */
struct HalvesCodec : WithoutTable {
    static constexpr int FRAGMENTS = 2 * LANE_GROUPS;
    static constexpr int STEP_BYTES = FRAGMENTS * WARP_CHUNK;
    static constexpr int PANEL_BYTES = PANEL_STEPS * STEP_BYTES;
    static constexpr bool WHOLE_STEPS = true;
    static constexpr bool INTEGERS = false;
    static constexpr int AHEAD = 1;

    struct Raw {
        Fragment fragments[FRAGMENTS];
    };

    static RQ_DEVICE float value(const Source &source, int row, int i)
    {
        if (source.tensor.type == RQ_F32)
            return reinterpret_cast<const float *>(source.block<1, 4>(row))[i];
        const uint32_t bits = reinterpret_cast<const uint16_t *>(source.block<1, 2>(row))[i];
        return source.tensor.type == RQ_F16 ? from_halves(bits).x : from_bfloats(bits).x;
    }

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        float largest = 0;
        for (int f = 0; f < FRAGMENTS; f++) {
            uint32_t words[4];
            for (int i = 0; i < 4; i++) {
                const int row = i % 2, col = 4 * f + i / 2 * 2;
                const float2 v =
                    scaled({value(source, row, col), value(source, row, col + 1)}, source.factor);
                largest = max_or_nan(largest, max_or_nan(fabsf(v.x), fabsf(v.y)));
                words[i] = to_halves(v.x, v.y);
            }
            store_at(panel + half * STEP_BYTES, f * WARP + lane_id(), to_chunk(words));
        }
        if (largest != 0)
            source.expect_range(largest, largest);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        Raw raw;
#pragma unroll
        for (int f = 0; f < FRAGMENTS; f++)
            raw.fragments[f] =
                load_weights16(panel + half * STEP_BYTES + f * WARP_CHUNK + lane * 16);
        return raw;
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        return {{raw.fragments[2 * group], raw.fragments[2 * group + 1]}};
    }
};

/* A byte a weight. A step is [4 groups][32 lanes] of 16 bytes, eight codes of each row, followed by
 * SCALE_BYTES of scales. */
template <int SCALE_BYTES>
struct ByteLayout : WithoutTable {
    static constexpr int SCALES_AT = LANE_GROUPS * WARP_CHUNK;
    static constexpr int STEP_BYTES = SCALES_AT + SCALE_BYTES;
    static constexpr int PANEL_BYTES = PANEL_STEPS * STEP_BYTES;
    static constexpr bool WHOLE_STEPS = true;
    static constexpr bool INTEGERS = false;
    static constexpr int AHEAD = 2;

    struct Raw {
        uint4 codes[LANE_GROUPS];
        uint32_t scales; /* F16, one a row */
    };

    static RQ_DEVICE void pack_codes(uint8_t *step, const uint8_t *row0, const uint8_t *row1,
                                     uint32_t flip)
    {
        for (int group = 0; group < LANE_GROUPS; group++) {
            uint32_t words[4];
            for (int i = 0; i < 4; i++) {
                const uint8_t *at = (i / 2 ? row1 : row0) + group * GROUP_COLS + i % 2 * 4;
                words[i] = rq_load32(at) ^ flip;
            }
            store_at(step, group * WARP + lane_id(), to_chunk(words));
        }
    }

    template <class Address>
    static RQ_DEVICE Raw load_step(Address step, int scale_index, int lane)
    {
        Raw raw;
#pragma unroll
        for (int group = 0; group < LANE_GROUPS; group++)
            raw.codes[group] = load_weights16(step + group * WARP_CHUNK + lane * 16);
        raw.scales = load_weights4(step + SCALES_AT + scale_index * 4);
        return raw;
    }

    /* `convert(word, pair)` gives two of a word's four codes. */
    template <class Convert>
    static RQ_DEVICE Group expand_with(const Raw &raw, int group, Convert convert)
    {
        Group out;
#pragma unroll
        for (int row = 0; row < 2; row++)
#pragma unroll
            for (int pair = 0; pair < GROUP_PAIRS; pair++) {
                const uint32_t word = word_of(raw.codes[group], 2 * row + pair / 2);
                out.set(row, pair,
                        __hmul2(convert(word, pair % 2), both(as_halves(raw.scales), row)));
            }
        return out;
    }
};

/* Q8_0, with 128 added to each code. Each lane has scales of its own. */
struct Q8Codec : ByteLayout<WARP * sizeof(uint32_t)> {
    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        const uint8_t *a = source.block<32, 34>(0), *b = source.block<32, 34>(1);
        uint8_t *step = panel + half * STEP_BYTES;
        pack_codes(step, a + 2, b + 2, 0x80808080);
        store_at(step + SCALES_AT, lane_id(), rq_load16(a) | rq_load16(b) << 16);
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        return load_step(panel + half * STEP_BYTES, lane, lane);
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        return expand_with(raw, group, [](uint32_t w, int pair) { return biased_bytes(w, pair); });
    }
};

/* The checkpoint's FP8. A tile's rows share their scales, so a step has one for each lane of a
 * quad, in a sector of their own. */
struct Fp8Codec : ByteLayout<32> {
    static constexpr int NAN_CODE = 0x7F;
    /* Of the weights as they are kept, the largest that Fp8AsFp8Codec holds. */
    static constexpr float MOST_FOR_FP8 = 8 * RQ_E4M3_MAX;

    static RQ_DEVICE void pack(uint8_t *panel, int half, const Source &source)
    {
        uint8_t *step = panel + half * STEP_BYTES;
        pack_codes(step, source.block<1, 1>(0), source.block<1, 1>(1), 0);
        int largest_code = 0;
        for (int i = 0; i < 2 * LANE_COLS; i++)
            largest_code = max(largest_code, source.block<1, 1>(i % 2)[i / 2] & NAN_CODE);
        float scale = source.factor * rq_tensor_scale(&source.tensor, source.rows[0], source.col);
        if (largest_code)
            source.expect_range(scale, largest_code == NAN_CODE ? NAN : scale * RQ_E4M3_MAX);
        if (source.suits_fp8 && scale * rq_e4m3_to_float(largest_code) > MOST_FOR_FP8)
            source.faults->beyond_fp8 = true;
        scale = fminf(scale, F16_LARGEST); /* a block of zeros may have any */
        if (lane_id() < QUAD)
            store_at(step + SCALES_AT, lane_id(), to_halves(scale, scale));
    }

    template <class Address>
    static RQ_DEVICE Raw load(Address panel, int half, int lane = lane_id())
    {
        return load_step(panel + half * STEP_BYTES, lane % QUAD, lane);
    }

    static RQ_DEVICE Group expand(const Raw &raw, int group, uint32_t)
    {
        return expand_with(raw, group, [](uint32_t w, int pair) { return e4m3_pair(w, pair); });
    }
};

} // namespace rq::cuda
