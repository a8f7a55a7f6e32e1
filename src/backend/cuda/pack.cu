/* Rearranging a matrix from the file's layout into its codec's. */
#include "backend/cuda/codec/codecs.cuh"
#include "backend/cuda/weights.cuh"

namespace rq::cuda
{
namespace
{

/* A block packs one panel, and each of its warps one step. The last tile repeats the last row. */
template <class C>
__global__ void __launch_bounds__(PANEL_STEPS *WARP)
    pack_kernel(uint8_t *to, rq_tensor tensor, int *misfit)
{
    const int panel = blockIdx.y, tile = blockIdx.x, half = warp_id();
    const int row = tile * TILE_ROWS + lane_id() / QUAD * 2;
    const Source source = {tensor,
                           {min(row, tensor.rows - 1), min(row + 1, tensor.rows - 1)},
                           panel * PANEL_COLS + half * STEP_COLS + lane_id() % QUAD * LANE_COLS};
    if (!C::pack(to + (static_cast<size_t>(tile) * gridDim.y + panel) * C::PANEL_BYTES, half,
                 source))
        *misfit = 1;
}

} // namespace

int tile_pitch(Codec codec, int cols)
{
    int panel_bytes = 0;
    with_codec(codec, [&](auto c) { panel_bytes = decltype(c)::PANEL_BYTES; });
    return cols / PANEL_COLS * panel_bytes;
}

cudaError_t pack(cudaStream_t stream, uint8_t *to, const rq_tensor &tensor, Codec codec,
                 int *misfit)
{
    const dim3 blocks(RQ_CEIL_DIV(tensor.rows, TILE_ROWS), tensor.cols / PANEL_COLS);
    with_codec(codec, [&](auto c) {
        pack_kernel<decltype(c)><<<blocks, PANEL_STEPS * WARP, 0, stream>>>(to, tensor, misfit);
    });
    return cudaGetLastError();
}

} // namespace rq::cuda
