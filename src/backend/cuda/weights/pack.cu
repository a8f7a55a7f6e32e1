/* Rearranging a matrix from the file's layout into its codec's. */
#include "backend/cuda/weights/codec/codecs.cuh"
#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{
namespace
{

/* A block packs one panel, and each of its warps one step. The last tile repeats the last row. */
template <class C>
__global__ void __launch_bounds__(PANEL_STEPS *WARP)
    pack_kernel(uint8_t *to, rq_tensor tensor, float factor, Faults *faults)
{
    const int panel = blockIdx.y, tile = blockIdx.x, half = warp_id();
    const int row = tile * TILE_ROWS + lane_id() / QUAD * 2;
    const Source source = {tensor,
                           {min(row, tensor.rows - 1), min(row + 1, tensor.rows - 1)},
                           panel * PANEL_COLS + half * STEP_COLS + lane_id() % QUAD * LANE_COLS,
                           factor,
                           faults};
    C::pack(to + (static_cast<size_t>(tile) * gridDim.y + panel) * C::PANEL_BYTES, half, source);
}

/* The same for Codec::BLOCKS, whose panels have `panel_words` of each row. */
__global__ void __launch_bounds__(PANEL_STEPS *WARP)
    pack_blocks_kernel(uint16_t *to, rq_tensor tensor, int panel_words)
{
    const int panel = blockIdx.y, tile = blockIdx.x;
    to += (static_cast<size_t>(tile) * gridDim.y + panel) * TILE_ROWS * panel_words;
    for (int i = threadIdx.x; i < TILE_ROWS * panel_words; i += blockDim.x) {
        const int slot = i / panel_words, half_rows = TILE_ROWS / 2;
        const size_t row =
            min(tile * TILE_ROWS + slot % half_rows * 2 + slot / half_rows, tensor.rows - 1);
        to[i] = reinterpret_cast<const uint16_t *>(
            tensor.data)[(row * gridDim.y + panel) * panel_words + i % panel_words];
    }
}

} // namespace

Matrix describe_matrix(const rq_tensor &tensor, Codec codec, float magnitude)
{
    Matrix m = {0,
                0,
                tensor.rows,
                tensor.cols,
                static_cast<int>(rq_tensor_row_bytes(&tensor)),
                codec,
                static_cast<uint8_t>(tensor.type),
                tensor.float_scales,
                tensor.scale_tile,
                0,
                magnitude};
    if (codec == Codec::BLOCKS)
        m.pitch *= TILE_ROWS;
    else if (codec != Codec::AS_FILED)
        with_codec(codec,
                   [&](auto c) { m.pitch = tensor.cols / PANEL_COLS * decltype(c)::PANEL_BYTES; });
    /* These leave room for blocks 2^10 times as large as the usual ones, or as small. FP4's scales
     * can only be from 2^-23 to 2. The other types' scales are F16 in the file. */
    if (codec == Codec::FP4 || codec == Codec::FP8 || codec == Codec::HALVES)
        m.exponent =
            static_cast<int8_t>(rq_scale_exponent(magnitude, codec == Codec::FP4 ? 0x1p-8F : 1));
    return m;
}

cudaError_t pack(cudaStream_t stream, uint8_t *to, const rq_tensor &tensor, const Matrix &m,
                 Faults *faults)
{
    const dim3 blocks(RQ_CEIL_DIV(tensor.rows, TILE_ROWS), tensor.cols / PANEL_COLS);
    if (m.codec == Codec::BLOCKS)
        pack_blocks_kernel<<<blocks, PANEL_STEPS * WARP, 0, stream>>>(
            reinterpret_cast<uint16_t *>(to), tensor,
            static_cast<int>(rq_tensor_row_bytes(&tensor) / blocks.y / sizeof(uint16_t)));
    else
        with_codec(m.codec, [&](auto c) {
            pack_kernel<decltype(c)><<<blocks, PANEL_STEPS * WARP, 0, stream>>>(
                to, tensor, power_of_two(-m.exponent), faults);
        });
    return cudaGetLastError();
}

} // namespace rq::cuda
