/* The files of this folder are compiled once for each instruction set. The build names the set's
 * header in RQ_TARGET_HEADER, and RQ_TARGET ends every name that leaves a file. */
#ifndef RQ_BACKEND_CPU_VECTOR_VECTOR_H
#define RQ_BACKEND_CPU_VECTOR_VECTOR_H

#include RQ_TARGET_HEADER
#include "backend/cpu/kernels.h"

#define JOIN(name, target) name##_##target
#define EXPAND_AND_JOIN(name, target) JOIN(name, target)
#define TARGETED(name) EXPAND_AND_JOIN(name, RQ_TARGET)

/* Products take a matrix's rows four at a time, so that each input is loaded once for four. */
enum { ROWS = 4 };

#define EVERY_BYTE(value) (0x01010101U * (value))

INLINE floats load(const void *at)
{
    floats v;
    memcpy(&v, at, sizeof v);
    return v;
}

INLINE void store(void *at, floats v)
{
    memcpy(at, &v, sizeof v);
}

INLINE floats splat(float value)
{
    return value - (floats){0};
}

INLINE words splat_word(uint32_t value)
{
    return value + (words){0};
}

INLINE floats to_floats(ints v)
{
    return __builtin_convertvector(v, floats);
}

/* E8M0 codes in the low bytes. The least, 2^-127, gives zero. */
INLINE floats low_e8m0(words codes)
{
    return (floats)((codes & 255) << 23);
}

/* 2 LANES E4M3 codes times `scale`. Moved into an F16, a code has a 256th of its value. */
INLINE void load_e4m3(floats out[2], const uint8_t *at, float scale)
{
    widen_f16(out, load_signed_bytes(at) << 7 & 0xBF80);
    out[0] *= 256 * scale;
    out[1] *= 256 * scale;
}

INLINE size_t value_bytes(rq_type type)
{
    return type == RQ_F32 ? 4 : type == RQ_FP8 ? 1 : 2;
}

/* 2 LANES values of a floating-point type. Only FP8 has a scale. */
INLINE void load_values(floats out[2], rq_type type, const uint8_t *at, float scale)
{
    if (type == RQ_FP8) {
        load_e4m3(out, at, scale);
        return;
    }
    UNROLLED (i, 2) {
        const uint8_t *from = at + i * LANES * value_bytes(type);
        out[i] = type == RQ_F32 ? load(from) : type == RQ_F16 ? load_f16(from) : load_bf16(from);
    }
}

INLINE void load_fp8_row(floats *out, int stride, const uint8_t *row)
{
    for (int i = 0; i < RQ_HEAD_DIM; i += 2 * LANES, out += 2 * stride) {
        floats pair[2];
        load_e4m3(pair, row + i,
                  rq_e8m0_to_float(row[RQ_FP8_ROW_SCALES_AT + i / RQ_FP8_ROW_BLOCK]));
        out[0] = pair[0];
        out[stride] = pair[1];
    }
}

/* As rq_e2m1_to_float() in each lane. A block's codes are two words. */
INLINE void load_fp4_row(floats *out, int stride, const uint8_t *row)
{
    const words zero = {0};
    words lane = zero;
    UNROLLED (i, LANES)
        lane[i] = i;
    for (int block = 0; block < RQ_HEAD_DIM / RQ_FP4_ROW_BLOCK; block++) {
        const float half = rq_e4m3_to_float(row[RQ_FP4_ROW_SCALES_AT + block]) / 2;
        uint32_t both[2];
        memcpy(both, row + block * sizeof both, sizeof both);
        UNROLLED (v, RQ_FP4_ROW_BLOCK / LANES) {
            const words at = lane + (uint32_t)(v * LANES), second = (words)(at >= 8);
            const words codes = ((both[0] & ~second) | (both[1] & second)) >> 4 * (at & 7);
            const words doubled = (zero + 0xC8643210U) >> 4 * (codes & 7) & 15;
            const floats magnitudes = __builtin_convertvector((ints)doubled, floats) * half;
            *out = (floats)((words)magnitudes ^ (codes & 8) << 28);
            out += stride;
        }
    }
}

INLINE void load_rotary_apart(floats *out, int stride, const uint8_t *row, rq_row_format format)
{
    for (int block = 0; block < RQ_ROW_CODES / RQ_ROW_BLOCK; block++) {
        const float scale = rq_e8m0_to_float(row[RQ_ROW_SCALES_AT + block]);
        UNROLLED (i, RQ_ROW_BLOCK / LANES / 2) {
            floats pair[2];
            load_e4m3(pair, row + block * RQ_ROW_BLOCK + 2 * i * LANES, scale);
            out[0] = pair[0];
            out[stride] = pair[1];
            out += 2 * stride;
        }
    }
    const uint8_t *rotary = row + RQ_ROW_ROPE_AT;
    for (int i = 0; i < RQ_ROPE_DIM; i += LANES, out += stride)
        *out = format == RQ_ROW_FP8_F32 ? load(rotary + 4 * i) : load_bf16(rotary + 2 * i);
}

/* Row `row` of the list, into every `stride`-th vector. */
INLINE void load_cache_row(floats *out, int stride, const rq_attention *args, int row)
{
    const rq_row_format format = rq_format_of_row(args, row);
    if (format == RQ_ROW_FP8)
        load_fp8_row(out, stride, args->rows[row]);
    else if (format == RQ_ROW_FP4)
        load_fp4_row(out, stride, args->rows[row]);
    else
        load_rotary_apart(out, stride, args->rows[row], format);
}

/* A table for look_up() of twice the E2M1 values, plus `centre`. */
INLINE words e2m1_table(int centre)
{
    static const int8_t doubled[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
    return (words)((bytes)load_quads((const uint8_t *)doubled, 0, 0) + (uint8_t)centre);
}

/* In each quad, lane k of out[j] is lane j of the k-th argument. */
INLINE void transpose(words out[4], words a, words b, words c, words d)
{
    words even[2];
    words odd[2];
    zip_words(even, a, c);
    zip_words(odd, b, d);
    zip_words(out, even[0], odd[0]);
    zip_words(out + 2, even[1], odd[1]);
}

/* The sum of each vector's lanes, in an order that is the same for all four. */
INLINE four_floats add_lanes(const floats v[ROWS])
{
    words even[2];
    words odd[2];
    words all[2];
    zip_words(even, (words)v[0], (words)v[2]);
    zip_words(odd, (words)v[1], (words)v[3]);
    zip_words(all, (words)((floats)even[0] + (floats)even[1]),
              (words)((floats)odd[0] + (floats)odd[1]));
    return add_quads((floats)all[0] + (floats)all[1]);
}

INLINE float sum_of(floats v)
{
    const four_floats sums = add_quads(v);
    return (sums[0] + sums[2]) + (sums[1] + sums[3]);
}

/* Adding this to a small number leaves the nearest integer in the low bits of the sum. */
#define ROUNDING_ANCHOR 0x1.8p23F

/* e^x to two units in the last place. Below e^-80 it gives zero, which keeps subnormal numbers out
 * of the sums that follow; it stops rising at e^80. */
INLINE floats exponential(floats x)
{
    static const float taylor[] = {1.0F / 720, 1.0F / 120, 1.0F / 24, 1.0F / 6, 0.5F, 1, 1};
    const floats bounded = smaller(splat(80), larger(splat(-80), x));
    const floats anchored = fused(bounded, splat((float)M_LOG2E), splat(ROUNDING_ANCHOR));
    const floats power = anchored - ROUNDING_ANCHOR;
    floats rest = fused(power, splat(-(float)M_LN2), bounded);
    rest = fused(power, splat((float)((float)M_LN2 - M_LN2)), rest);
    floats series = splat(1.0F / 5040);
    UNROLLED (i, RQ_COUNT(taylor))
        series = fused(series, rest, splat(taylor[i]));
    return (floats)((ints)(series * (floats)(((words)anchored + 127) << 23)) & ~(x < -80));
}

/* Part of a product: ROWS rows of the matrix from `row`, of which `rows` exist, and the columns
 * from `col`. A long row is summed a segment at a time, so that it fits the first-level cache. */
typedef struct {
    int row, rows;
    int col, cols;
} segment;

/* A missing row repeats the last one. */
INLINE int segment_row(segment s, int r)
{
    return s.row + RQ_MIN(r, s.rows - 1);
}

INLINE segment segment_at(const rq_tile *tile, int row, int col, int most_cols)
{
    return (segment){row, RQ_MIN(ROWS, tile->first + tile->rows - row), col,
                     RQ_MIN(most_cols, tile->matrix->cols - col)};
}

INLINE void add_segment(float *out, segment s, const floats sums[ROWS])
{
    four_floats total = add_lanes(sums);
    if (s.rows < ROWS) {
        UNROLLED (r, ROWS - 1)
            if (r < s.rows)
                out[s.row + r] = s.col ? total[r] + out[s.row + r] : total[r];
        return;
    }
    if (s.col) {
        four_floats before;
        memcpy(&before, out + s.row, sizeof before);
        total += before;
    }
    memcpy(out + s.row, &total, sizeof total);
}

/* A prefetch may name any address, so these are integers: a pointer may not leave its array. */
INLINE void fetch_near(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 3);
}

INLINE void fetch_far(uintptr_t address)
{
    __builtin_prefetch((const void *)address, 0, 2);
}

/* How far ahead of a stream of weights to fetch, in bytes. */
enum { FETCH_AHEAD = 4096 };

/* The same where only `part_bytes` of each row are read: a whole number of rows. */
INLINE size_t fetch_distance(size_t row_bytes, size_t part_bytes)
{
    return part_bytes == row_bytes ? FETCH_AHEAD : RQ_CEIL_DIV(FETCH_AHEAD, part_bytes) * row_bytes;
}

/* Row `row` of the list, or its last. They lie scattered, where no hardware would foresee them. */
INLINE void fetch_cache_row(const rq_attention *args, int row)
{
    const uintptr_t start = (uintptr_t)args->rows[RQ_MIN(row, args->row_count - 1)];
    const int size = rq_stored_row_bytes(rq_format_of_row(args, row));
    for (int at = 0; at < size + RQ_LINE; at += RQ_LINE)
        fetch_far(start + at);
}

/* out[i][s.row + r] gets, or past the first segment gains, in[i] from s.col times row r of the
 * panel, which is [s.cols / LANES][ROWS]. */
void TARGETED(rq_multiply_panel)(float *const *out, const floats *panel, const void *const *in,
                                 int count, segment s);

void TARGETED(rq_install_floats)(rq_kernels *kernels);
void TARGETED(rq_install_integers)(rq_kernels *kernels, bool exact);
void TARGETED(rq_attend)(const rq_attention *args);
void TARGETED(rq_score)(float *out, const uint8_t *index_rows, const rq_index_query *queries,
                        int heads);

#endif
