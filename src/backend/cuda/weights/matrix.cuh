/* A weight matrix in device memory.
 *
 * A matrix is rearranged at load, by its type's *codec*, into tiles of 16 rows. A tile is a run of
 * *panels* of 256 columns, and a panel holds two steps of 128 columns, laid out so that each lane's
 * share is a few aligned loads that the warp makes together. Lane 4g + t holds columns 32t to
 * 32t + 31 of rows 2g and 2g + 1, which act as the tensor cores' rows g and g + 8. In exact mode
 * every matrix keeps the file's layout.
 *
 * Products take weights as F16. The types whose scales have a wider range than that are divided by
 * a power of two on the way, which the products put back.
 */
#pragma once

#include "backend/cuda/primitives/operand.cuh"

namespace rq::cuda
{

constexpr int TILE_ROWS = 16;
constexpr int PANEL_STEPS = 2;
constexpr int PANEL_COLS = PANEL_STEPS * STEP_COLS;
static_assert(PANEL_COLS == RQ_WIDTH_STEP);

constexpr int MAX_SPLIT = 8; /* see Product::split */

/* Those from IQ2 on take integers in decode. */
// clang-format off
enum class Codec : uint8_t {
    AS_FILED, BLOCKS, HALVES, Q8, FP8, FP4, Q3K, Q4K, Q5K, Q6K,
    IQ2, Q2K, IQ1S, IQ1M, IQ2XS, IQ3XXS
};
// clang-format on

__host__ __device__ constexpr Codec codec_for(rq_type type)
{
    switch (type) {
    case RQ_F32:
    case RQ_F16:
    case RQ_BF16:
        return Codec::HALVES;
    case RQ_Q8_0:
        return Codec::Q8;
    case RQ_FP8:
        return Codec::FP8;
    case RQ_FP4:
    case RQ_MXFP4:
        return Codec::FP4;
    case RQ_IQ2_XXS:
        return Codec::IQ2;
    case RQ_Q2_K:
        return Codec::Q2K;
    case RQ_Q3_K:
        return Codec::Q3K;
    case RQ_Q4_K:
        return Codec::Q4K;
    case RQ_Q5_K:
        return Codec::Q5K;
    case RQ_Q6_K:
        return Codec::Q6K;
    case RQ_IQ1_S:
        return Codec::IQ1S;
    case RQ_IQ1_M:
        return Codec::IQ1M;
    case RQ_IQ2_XS:
        return Codec::IQ2XS;
    case RQ_IQ3_XXS:
        return Codec::IQ3XXS;
    default:
        return Codec::BLOCKS;
    }
}

__host__ __device__ constexpr bool takes_integers(Codec codec)
{
    return codec >= Codec::IQ2;
}

/* Only the streaming kernel takes integers, and past some width it has no room for their inputs on
 * a small card. */
constexpr Codec codec_for(rq_type type, int cols)
{
    const Codec own = codec_for(type);
    const int most_cols = own == Codec::IQ3XXS ? 12288 : 16384;
    return takes_integers(own) && cols > most_cols ? Codec::BLOCKS : own;
}

/* One kernel reads a gate and its `up` together, so if their codecs differ both keep their blocks.
 */
constexpr Codec codec_for(rq_type gate, rq_type up, int cols)
{
    return codec_for(gate, cols) == codec_for(up, cols) ? codec_for(gate, cols) : Codec::BLOCKS;
}

struct Matrix {
    size_t at;        /* an address; for a routed expert, the distance from the expert's start */
    size_t scales_at; /* likewise, for the scales of FP8 and FP4 as filed */
    int rows, cols;   /* no rows: absent */
    int pitch;        /* bytes from one tile to the next or, as filed, from one row */
    Codec codec;
    uint8_t type;
    bool float_scales;
    uint8_t scale_tile;
    int8_t exponent; /* a weight is what its codec gives, times 2^exponent */
    bool suits_fp8;  /* see MatmulOptions. At most one product of a stage does */
    float magnitude; /* the weights' root mean square */

    /* By how much a product is larger than its input, if the two are unrelated. */
    float gain() const { return magnitude * sqrtf(static_cast<float>(cols)); }

    __host__ __device__ int tiles() const { return RQ_CEIL_DIV(rows, TILE_ROWS); }
    __host__ __device__ int steps() const { return cols / STEP_COLS; }

    __host__ __device__ int panel_bytes() const { return pitch / (cols / PANEL_COLS); }

    size_t bytes() const
    {
        return static_cast<size_t>(codec == Codec::AS_FILED ? rows : tiles()) * pitch;
    }

    /* `origin` is the expert's address, or 0 for a dense matrix. A tile past the end is the last.
     */
    RQ_DEVICE const uint8_t *tile(size_t origin, int index) const
    {
        return reinterpret_cast<const uint8_t *>(origin + at) +
               static_cast<size_t>(min(index, tiles() - 1)) * pitch;
    }

    RQ_DEVICE rq_tensor as_filed(size_t origin) const
    {
        return {static_cast<rq_type>(type),
                rows,
                cols,
                reinterpret_cast<const uint8_t *>(origin + at),
                reinterpret_cast<const uint8_t *>(origin + scales_at),
                float_scales,
                scale_tile};
    }
};

/* Picks of one expert that are multiplied together. Pick row * experts_used + i is a row's i-th. */
struct alignas(16) Bundle {
    size_t origin;    /* the expert's address */
    int first, count; /* within Routing::order */
};

/* A batch's picks, grouped by expert. */
struct Routing {
    int32_t *picks; /* [rows][experts_used] expert ids */
    float *weights; /* likewise */
    int *order;     /* picks, by expert */
    Bundle *bundles;
    int *bundle_count;
    unsigned *claims; /* counts the jobs that a running product has handed out */
};

/* Takes the sums of a gate and its `up`, which still lack their scales. */
struct Swiglu {
    float gate_scale, up_scale, limit;

    RQ_DEVICE float operator()(float gate, float up) const
    {
        gate = min_or_nan(gate * gate_scale, limit);
        up = min_or_nan(max_or_nan(up * up_scale, -limit), limit);
        return __fdividef(gate, 1 + __expf(-gate)) * up;
    }

    RQ_DEVICE float2 operator()(float2 gate, float2 up) const
    {
        return {(*this)(gate.x, up.x), (*this)(gate.y, up.y)};
    }
};

/* output = weights * input, for the rows of a batch or for its picks. */
struct Product {
    Matrix weights;
    Matrix up;   /* if present, output = SwiGLU(weights * input, up * input) */
    float limit; /* of the SwiGLU */
    Operand input, output;
    /* If not 0, each run of this many weight rows reads the next `cols` columns of the input. */
    int group_rows;

    /* Routed products only. A pick reads input row pick / picks_per_input, and writes row pick. */
    Routing routing;
    int picks_per_row, picks_per_input, experts;
    bool grouped;  /* otherwise each pick is a bundle, in order */
    bool weighted; /* the output is multiplied by the pick's weight */
    bool settled;  /* the routing was made before the last product, so it can be read early */

    __host__ __device__ bool gated() const { return up.rows != 0; }
    __host__ __device__ bool routed() const { return picks_per_row != 0; }

    /* The first input column of the weights' row `row`. */
    RQ_DEVICE int input_col(int row) const
    {
        return group_rows ? row / group_rows * weights.cols : 0;
    }

    /* Bundle `index`. A dense product's rows are cut into bundles of `size`. */
    RQ_DEVICE Bundle bundle(int index, int rows, int size) const
    {
        return routed() ? routing.bundles[index]
                        : Bundle{0, index * size, min(size, rows - index * size)};
    }

    /* The output row of member i of a bundle, and the input row that goes with it. */
    RQ_DEVICE int output_row(const Bundle &bundle, int i) const
    {
        return routed() ? routing.order[bundle.first + i] : bundle.first + i;
    }
    RQ_DEVICE int input_row(int output_row) const
    {
        return routed() ? output_row / picks_per_input : output_row;
    }

    /* What turns a sum over stored weights and stored inputs into the true one. */
    RQ_DEVICE float scale(const Matrix &m) const
    {
        return power_of_two(m.exponent + input.exponent);
    }
    /* Sums become results through one of these two: the second if the product is gated. */
    RQ_DEVICE float factor(int output_row) const
    {
        return (weighted ? routing.weights[output_row] : 1.0F) * scale(weights);
    }
    RQ_DEVICE Swiglu swiglu() const { return {scale(weights), scale(up), limit}; }

    /* In decode, a tile's panels are cut into this many runs, for as many warps, and the runs' sums
     * are added in order. It fixes a result's bits, so it depends on the shape alone. */
    int split() const
    {
        const int wanted_runs =
            routed() ? 4096 : 2048; /* one or two for every warp of a large card */
        const int matrices = gated() ? 2 : 1;
        const int tiles = weights.tiles() * matrices * RQ_MAX(picks_per_row, 1);
        const int panels = weights.cols / PANEL_COLS;
        /* A short run waits for its tile's longest. */
        const auto is_even = [&](int runs) { return 4 * RQ_ROUND_UP(panels, runs) <= 5 * panels; };
        int split = 1;
        while (2 * split <= RQ_MIN(MAX_SPLIT / matrices, panels) && tiles * split < wanted_runs &&
               (!routed() || is_even(2 * split)))
            split *= 2;
        return split;
    }

    /* The most bundles of `size` that a batch can have. */
    int max_bundles(int rows, int size) const
    {
        const int picks = rows * picks_per_row;
        if (!routed())
            return RQ_CEIL_DIV(rows, size);
        return grouped ? RQ_MIN(picks, experts + picks / size) : picks;
    }
};

} // namespace rq::cuda
