/* Bringing a task's inputs into shared memory. */
#pragma once

#include "backend/cuda/chain/notes.cuh"

namespace rq::cuda::chain
{

/* Brings the warp's COUNT pieces from `first` on, which are WARPS apart. */
template <class C, int COUNT>
RQ_DEVICE void stage_pieces(const Seat &seat, int first)
{
    const uint8_t *from[COUNT];
    uint8_t *to[COUNT];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        const Piece piece = seat.at<Piece>(seat.stage.pieces_at)[first + i * WARPS];
        from[i] = seat.job.input.row(0) + (piece.from + seat.lane * uint32_t{sizeof(uint4)});
        to[i] = seat.memory + piece.to;
    }
    const bool by_post = seat.job.by_post;
    if (!by_post)
        seat.await_earlier();

    uint4 halves[COUNT];
    until_delivered([&] {
        bool blank = false;
#pragma unroll
        for (int i = 0; i < COUNT; i++)
            look(halves[i], from[i]);
#pragma unroll
        for (const uint4 &v : halves)
            blank |= has_blank(v);
        return blank && by_post;
    });
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        if constexpr (C::INTEGERS)
            Dots<C>::stage(to[i], seat.lane, halves[i]);
        else
            store_at(to[i], seat.lane, halves[i]);
}

/* With the codec's table. A warp has as many pieces on their way at once as it can. A barrier must
 * follow. */
template <class C>
RQ_DEVICE void stage_inputs(const Seat &seat, int pieces)
{
    if constexpr (C::TABLE_BYTES > 0)
        decode::fill_integer_table<C>(seat.memory, seat.warp * WARP + seat.lane, seat.launch.books);
    int first = seat.warp;
    const auto bring = [&](auto count) {
#pragma unroll 1
        for (; first + (count.value - 1) * WARPS < pieces; first += count.value * WARPS)
            stage_pieces<C, count.value>(seat, first);
    };
    if constexpr (!C::INTEGERS) {
        bring(std::integral_constant<int, 4>{});
        bring(std::integral_constant<int, 2>{});
    }
    bring(std::integral_constant<int, 1>{});
}

} // namespace rq::cuda::chain
