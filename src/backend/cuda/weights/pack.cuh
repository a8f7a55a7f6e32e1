/* Rearranging a matrix from the file's layout into its codec's, a step at a time. */
#pragma once

#include "backend/cuda/weights/codec/codecs.cuh"

namespace rq::cuda
{

/* A warp's share. */
struct PackedStep {
    int tile, panel, half;
};

/* `to` is where the tensor's first tile goes. The last tile repeats the last row. */
template <class C>
RQ_DEVICE void pack_step(uint8_t *to, const rq_tensor &tensor, PackedStep at, const Matrix &m,
                         Faults *faults)
{
    const int row = at.tile * TILE_ROWS + lane_id() / QUAD * 2;
    const Source source = {tensor,
                           {min(row, tensor.rows - 1), min(row + 1, tensor.rows - 1)},
                           at.panel * PANEL_COLS + at.half * STEP_COLS +
                               lane_id() % QUAD * LANE_COLS,
                           power_of_two(-m.exponent),
                           m.suits_fp8,
                           faults};
    const size_t panels = tensor.cols / PANEL_COLS;
    C::pack(to + (at.tile * panels + at.panel) * C::PANEL_BYTES, at.half, source);
}

/* The same for Codec::BLOCKS, whose panels are the file's own bytes, the even rows first. */
RQ_DEVICE void pack_blocks_step(uint8_t *to, const rq_tensor &tensor, PackedStep at,
                                int panel_bytes)
{
    constexpr int HALF_ROWS = TILE_ROWS / 2;
    const size_t panels = tensor.cols / PANEL_COLS;
    const int words = panel_bytes / TILE_ROWS / sizeof(uint16_t); /* of a row */
    uint16_t *out = reinterpret_cast<uint16_t *>(to + (at.tile * panels + at.panel) * panel_bytes) +
                    at.half * HALF_ROWS * words;
    for (int i = lane_id(); i < HALF_ROWS * words; i += WARP) {
        const size_t row = min(at.tile * TILE_ROWS + i / words * 2 + at.half, tensor.rows - 1);
        out[i] = reinterpret_cast<const uint16_t *>(
            tensor.data)[(row * panels + at.panel) * words + i % words];
    }
}

} // namespace rq::cuda
