/* What decode's attention does with a *tile* of 32 keys, for 16 heads.
 *
 * Within a block, warp w has values 64w to 64w + 63 of everything, so the last warp has those that
 * rotate. It unpacks them for the tile's keys, and uses them twice: for its share of the dot
 * products, and for its columns of the output.
 */
#pragma once

#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda::decode_tiles
{

constexpr int WARPS = RQ_HEAD_DIM / SLAB_VALUES;
constexpr int THREADS = WARPS * WARP;
constexpr int HEADS = MMA_ROWS;
constexpr int TILE_KEYS = WARP;
constexpr int DEPTHS = SLAB_VALUES / MMA_DEPTH;
constexpr int HEAD_LANES = THREADS / HEADS; /* share one head's softmax, two keys each */
static_assert(SLAB_VALUES == RQ_ROW_BLOCK && SLAB_VALUES == RQ_ROPE_DIM &&
              2 * HEAD_LANES == TILE_KEYS);

/* A lane unpacks a *piece*, two chunks, of each of this many keys. A quad reads one key. */
constexpr int LANE_KEYS = TILE_KEYS * QUAD / WARP;
constexpr int PIECE_VALUES = SLAB_VALUES / QUAD;

/* One warp's share of one head's sums. Its 40 words spread the heads over the banks. */
struct Share {
    float dots[TILE_KEYS];
    float squares; /* of the query */
    uint4 landing; /* no part of the share: see CodesOrRotary */
};

/* What a set of 16 heads makes of a tile. */
struct Scores {
    Share shares[WARPS][HEADS];
    uint32_t weights[HEADS][TILE_KEYS / 2 + 4]; /* F16 pairs, likewise padded */
    float rescale[HEADS], total[HEADS];
};

struct Shared {
    /* Each warp's own: a slab with a line a key. */
    uint4 keys[WARPS][TILE_KEYS * SLAB_CHUNKS];
    Scores scores;

    RQ_DEVICE uint32_t slab() const { return shared_address(keys[warp_id()]); }
};

RQ_DEVICE bool is_rotary_warp()
{
    return warp_id() == WARPS - 1;
}

/* As `rotated`, with the same roundings in every kernel. */
RQ_DEVICE float2 turned(float2 pair, float cosine, float sine)
{
    return {fmaf(pair.x, cosine, -__fmul_rn(pair.y, sine)),
            fmaf(pair.x, sine, __fmul_rn(pair.y, cosine))};
}

/* Codes 8i to 8i + 7 of sixteen. */
RQ_DEVICE uint2 eight_codes(const uint4 &codes, int i)
{
    return i ? uint2{codes.z, codes.w} : uint2{codes.x, codes.y};
}

/* A piece, still packed. In V4 it is codes, or else BF16, whose second chunk waits in shared memory
 * to spare registers. */
struct CodesOrRotary {
    uint4 words;
    uint8_t scale;

    static RQ_DEVICE uint4 &landing(Shared &shared, int key)
    {
        static_assert(LANE_KEYS * WARP == WARPS * HEADS);
        return (&shared.scores.shares[0][0])[key * WARP + lane_id()].landing;
    }

    RQ_DEVICE void load(Shared &shared, int key, PackedRow row)
    {
        const int t = lane_id() % QUAD;
        const uint4 *from = reinterpret_cast<const uint4 *>(row.bytes) +
                            (is_rotary_warp() ? RQ_ROW_ROPE_AT / 16 + 2 * t : warp_id() * QUAD + t);
        words = *from;
        scale = row.bytes[RQ_ROW_SCALES_AT + warp_id()];
        if (is_rotary_warp())
            copy_async(shared_address(&landing(shared, key)), from + 1);
    }

    template <class Put>
    static RQ_DEVICE void unpack(const CodesOrRotary *pieces, Shared &shared, float key_factor,
                                 Put put)
    {
        if (is_rotary_warp()) {
            commit_copies();
            await_copies<0>();
#pragma unroll
            for (int key = 0; key < LANE_KEYS; key++) {
                put(key, 0, unpack_rotary(pieces[key].words, key_factor));
                put(key, 1, unpack_rotary(landing(shared, key), key_factor));
            }
        } else {
#pragma unroll
            for (int n = 0; n < 2 * LANE_KEYS; n++) {
                const CodesOrRotary &piece = pieces[n / 2];
                put(n / 2, n % 2,
                    unpack_e4m3(eight_codes(piece.words, n % 2), piece.scale, key_factor));
            }
        }
    }
};

/* In V4.1 it is half a block of FP8 in a window's row, and a block of FP4 in a compressed one. */
struct Fp8OrFp4 {
    static_assert(PIECE_VALUES == RQ_FP4_ROW_BLOCK);

    uint4 words;
    uint8_t scale;
    bool fp4;

    RQ_DEVICE void load(Shared &, int, PackedRow row)
    {
        const int piece = warp_id() * QUAD + lane_id() % QUAD;
        fp4 = row.format == RQ_ROW_FP4;
        if (fp4) {
            const uint2 codes = row.at<uint2>(0, piece);
            words.x = codes.x, words.y = codes.y;
        } else {
            words = row.at<uint4>(0, piece);
        }
        scale = row.scale(piece * PIECE_VALUES);
    }

    template <class Put>
    static RQ_DEVICE void unpack(const Fp8OrFp4 *pieces, Shared &, float key_factor, Put put)
    {
#pragma unroll
        for (int key = 0; key < LANE_KEYS; key++) {
            const Fp8OrFp4 &piece = pieces[key];
            if (piece.fp4) {
                put(key, 0, unpack_fp4(piece.words.x, piece.scale, key_factor));
                put(key, 1, unpack_fp4(piece.words.y, piece.scale, key_factor));
            } else {
                put(key, 0, unpack_e4m3(eight_codes(piece.words, 0), piece.scale, key_factor));
                put(key, 1, unpack_e4m3(eight_codes(piece.words, 1), piece.scale, key_factor));
            }
        }
    }
};

/* The warp's values of a tile, on their way to its slab. */
template <class Piece>
struct PackedTile {
    Piece pieces[LANE_KEYS] = {};

    static RQ_DEVICE int line(int key) { return key * (WARP / QUAD) + lane_id() / QUAD; }

    /* `row_of(i)` gives the tile's key i. */
    template <class RowOf>
    RQ_DEVICE void load(Shared &shared, RowOf row_of)
    {
#pragma unroll
        for (int key = 0; key < LANE_KEYS; key++) {
            const PackedRow row = row_of(line(key));
            __builtin_assume(__isGlobal(row.bytes));
            pieces[key].load(shared, key, row);
        }
    }

    RQ_DEVICE void unpack(Shared &shared, float key_factor) const
    {
        Piece::unpack(pieces, shared, key_factor, [&](int key, int i, uint4 chunk) {
            shared.keys[warp_id()][slab_offset(line(key), lane_id() % QUAD * 2 + i) / 16] = chunk;
        });
    }
};

/* The warp's values of 16 heads: the lane has pair t of each of eight chunks, for two heads. */
struct Queries {
    const uint32_t *from;
    const float2 *turns;
    uint32_t words[2][SLAB_CHUNKS];

    RQ_DEVICE void open(const AttendArgs &a, int row)
    {
        __shared__ float2 copy[RQ_ROPE_PAIRS];
        if (is_rotary_warp())
            copy[lane_id()] = a.state.turns[row * RQ_ROPE_PAIRS + lane_id()];
        __syncwarp(); /* only that warp reads the copy */
        turns = copy + lane_id() % QUAD;
        from = a.queries.row<uint32_t>(row) +
               chunked_place(warp_id() * SLAB_VALUES / 2 + lane_id() % QUAD);
    }

    RQ_DEVICE void load(const AttendArgs &a, int first_head)
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            const uint32_t *head =
                from + min(first_head + lane_id() / QUAD + 8 * i, a.heads - 1) * HEAD_PAIRS;
#pragma unroll
            for (int j = 0; j < SLAB_CHUNKS; j++)
                words[i][j] = head[chunked_place(j * QUAD)];
        }
    }

    /* Rotates them, and leaves their squares in shared memory for the norm. */
    RQ_DEVICE void prepare(Scores &scores)
    {
        if (is_rotary_warp())
#pragma unroll
            for (int n = 0; n < 2 * SLAB_CHUNKS; n++) {
                const float2 turn = turns[n / 2 * QUAD];
                const float2 v = turned(from_halves(words[n % 2][n / 2]), turn.x, turn.y);
                words[n % 2][n / 2] = to_halves(v.x, v.y);
            }
        /* A head's squares are its product with itself: the diagonal, which lane 4g + g / 2 gets.
         */
        const int g = lane_id() / QUAD;
        float squares[2][4] = {};
#pragma unroll
        for (int n = 0; n < 2 * DEPTHS; n++)
            mma(squares[n % 2], fragment(n / 2), words[n % 2][n / 2 * 2],
                words[n % 2][n / 2 * 2 + 1]);
        if (lane_id() % QUAD == g / 2) {
            scores.shares[warp_id()][g].squares = g % 2 ? squares[0][1] : squares[0][0];
            scores.shares[warp_id()][g + 8].squares = g % 2 ? squares[1][3] : squares[1][2];
        }
    }

    RQ_DEVICE Fragment fragment(int d) const
    {
        return {words[0][2 * d], words[1][2 * d], words[0][2 * d + 1], words[1][2 * d + 1]};
    }
};

/* `scores_of(i)` gives set i's. */
template <int SETS, class ScoresOf>
RQ_DEVICE void share_dots(const Queries *queries, uint32_t slab, ScoresOf scores_of)
{
    float dots[SETS][TILE_KEYS / 2] = {};
#pragma unroll
    for (int d = 0; d < DEPTHS; d++) {
        Fragment left[SETS];
#pragma unroll
        for (int set = 0; set < SETS; set++)
            left[set] = queries[set].fragment(d);
        warp_slab_product<TILE_KEYS>(dots, left, slab, d);
    }
#pragma unroll
    for (int n = 0; n < SETS * TILE_KEYS / 2; n += 2) {
        const int set = n / (TILE_KEYS / 2), i = n % (TILE_KEYS / 2);
        Share &share = scores_of(set).shares[warp_id()][lane_id() / QUAD + i % 4 * 4];
        *reinterpret_cast<float2 *>(&share.dots[i / 4 * MMA_COLS + lane_id() % QUAD * 2]) = {
            dots[set][i], dots[set][i + 1]};
    }
}

/* The running softmax of one head, which 16 neighbouring threads keep alike. */
struct Softmax {
    float largest = -INFINITY, total = 0;

    RQ_DEVICE void add_tile(Scores &scores, int keys, const AttendArgs &a)
    {
        const int head = threadIdx.x / HEAD_LANES, key = threadIdx.x % HEAD_LANES * 2;
        float2 dot = {0, 0};
        float squares = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const float2 share =
                *reinterpret_cast<const float2 *>(&scores.shares[warp][head].dots[key]);
            dot = {dot.x + share.x, dot.y + share.y};
            squares += scores.shares[warp][head].squares;
        }
        const float factor = a.logit_factor(squares), before = largest;
        const float2 logit = {key < keys ? dot.x * factor : -INFINITY,
                              key + 1 < keys ? dot.y * factor : -INFINITY};
        largest = fmaxf(largest, lanes_max<HEAD_LANES>(fmaxf(logit.x, logit.y)));
        const float2 weight = {fast_exp2(logit.x - largest), fast_exp2(logit.y - largest)};
        const float rescale = fast_exp2(before - largest);
        total = fmaf(total, rescale, lanes_sum<HEAD_LANES>(weight.x + weight.y));
        scores.weights[head][key / 2] = to_halves(weight.x, weight.y);
        if (key == 0) {
            scores.rescale[head] = rescale;
            scores.total[head] = total;
        }
    }

    /* The base-2 logarithm of the sum of the weights. */
    RQ_DEVICE float log() const
    {
        return largest + __log2f(total);
    }
};

/* The tile's weights for 16 of its keys. */
RQ_DEVICE Fragment load_weights(const Scores &scores, int depth)
{
    return load_matrices(shared_address(
        &scores.weights[lane_id() % 16][depth * MMA_DEPTH / 2 + lane_id() / 16 * 4]));
}

/* With `rescales`, the output has earlier tiles' values. */
RQ_DEVICE void add_values(float (&output)[SLAB_VALUES / 2], const Shared &shared, bool rescales)
{
    if (rescales) {
        const float rescale[2] = {shared.scores.rescale[lane_id() / QUAD],
                                  shared.scores.rescale[lane_id() / QUAD + 8]};
#pragma unroll
        for (int i = 0; i < SLAB_VALUES / 2; i++)
            output[i] *= rescale[i / 2 % 2];
    }
#pragma unroll
    for (int d = 0; d < TILE_KEYS / MMA_DEPTH; d++)
        warp_slab_product_across(output, load_weights(shared.scores, d), shared.slab(), d);
}

} // namespace rq::cuda::decode_tiles
