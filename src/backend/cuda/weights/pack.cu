#include "backend/cuda/weights/pack.cuh"

#include "backend/cuda/weights/weights.cuh"

namespace rq::cuda
{
namespace
{

/* A block packs one panel, and each of its warps one step. */
RQ_DEVICE PackedStep own_step()
{
    return {static_cast<int>(blockIdx.x), static_cast<int>(blockIdx.y), warp_id()};
}

template <class C>
__global__ void __launch_bounds__(PANEL_STEPS *WARP)
    pack_kernel(uint8_t *to, rq_tensor tensor, Matrix m, Faults *faults)
{
    pack_step<C>(to, tensor, own_step(), m, faults);
}

__global__ void __launch_bounds__(PANEL_STEPS *WARP)
    pack_blocks_kernel(uint8_t *to, rq_tensor tensor, int panel_bytes)
{
    pack_blocks_step(to, tensor, own_step(), panel_bytes);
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
                false,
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
        pack_blocks_kernel<<<blocks, PANEL_STEPS * WARP, 0, stream>>>(to, tensor, m.panel_bytes());
    else
        with_codec(m.codec, [&](auto c) {
            pack_kernel<decltype(c)>
                <<<blocks, PANEL_STEPS * WARP, 0, stream>>>(to, tensor, m, faults);
        });
    return cudaGetLastError();
}

} // namespace rq::cuda
