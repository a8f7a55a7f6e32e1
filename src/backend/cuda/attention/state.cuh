/* How a kernel finds the state of a row's sequence. backend/cache.h gives the bytes. */
#pragma once

#include "backend/cuda/attention/rows.cuh"
#include "backend/cuda/primitives/posting.cuh"

namespace rq::cuda
{

struct alignas(16) RowInfo {
    int position, token;
    int tail;
    int pages_at;      /* where its sequence's page numbers start in Rows::words */
    int before, after; /* rows of its span on either side */
    rq_window window;
};

/* The batch on the device: a RowInfo for each row, followed by the spans' page numbers. */
struct Rows {
    const int *words;

    RQ_DEVICE RowInfo operator[](int row) const
    {
        return reinterpret_cast<const RowInfo *>(words)[row];
    }
};

/* What kernels need of a layer's plan. */
struct Compression {
    int ratio, ratio_bits; /* both 0 if it has no compressed rows */
    int top_k;             /* 0 if all of them are attended to */
    int open_slots;
    int candidate_blocks;
    bool overlaps, hadamard;
    bool confined; /* its indexer scores only the candidates */

    Compression() = default;
    explicit Compression(const rq_layer_plan &plan)
        : ratio(plan.ratio), ratio_bits(plan.ratio ? __builtin_ctz(plan.ratio) : 0),
          top_k(plan.top_k), open_slots(plan.open_slots), candidate_blocks(plan.candidate_blocks),
          overlaps(plan.overlaps), hadamard(plan.hadamard),
          confined(plan.candidate_blocks && !plan.picks_candidates)
    {
    }

    __host__ __device__ int visible(int position) const
    {
        return ratio ? (position + 1) >> ratio_bits : 0;
    }

    /* These take a token's visible rows. See rq_must_prune and rq_scored_rows. */
    __host__ __device__ bool prunes(int visible) const
    {
        return candidate_blocks && visible > candidate_blocks * RQ_CANDIDATE_ROWS;
    }
    __host__ __device__ int scored(int visible) const
    {
        return confined && prunes(visible) ? (candidate_blocks - 1) * RQ_CANDIDATE_ROWS +
                                                 (visible - 1) % RQ_CANDIDATE_ROWS + 1
                                           : visible;
    }
};

/* One layer's view of the cache. */
struct LayerState {
    Rows rows;
    uint8_t *tails, *pages;
    size_t tail_bytes, page_bytes;
    rq_layer_cache at;
    int window_bytes, compressed_bytes; /* of a row */
    Compression plan;
    bool exact; /* the indexer's queries are F32 */
    /* [row] packed window rows of a prefill batch, which would overrun the rings. Null in a decode
     * step, whose rows go straight into the rings' spare slots. */
    uint8_t *fresh;
    int32_t *selection;      /* [row][top_k] */
    const float2 *turns;     /* [row][32] cosine and sine at the row's position */
    const float *rope_rates; /* [32] */
    /* The powers of two that bring attention's rows and the indexer's into the range of F16. */
    float key_factor, index_factor;
    Faults *faults;

    RQ_DEVICE uint8_t *tail(const RowInfo &info) const { return tails + info.tail * tail_bytes; }

    RQ_DEVICE uint8_t *page(const RowInfo &info, int number) const
    {
        return pages + rows.words[info.pages_at + number] * page_bytes;
    }

    RQ_DEVICE uint8_t *window_slot(const RowInfo &info, int position) const
    {
        return tail(info) + at.window + position % RQ_WINDOW_SLOTS * window_bytes;
    }

    /* The window row of a position in the sequence of `row`, up to the end of its span. */
    RQ_DEVICE uint8_t *window_row(int row, const RowInfo &info, int position) const
    {
        const int back = info.position - position;
        return fresh && back <= info.before ? fresh + static_cast<size_t>(row - back) * window_bytes
                                            : window_slot(info, position);
    }

    /* The page that has compressed row j, and j's place among that page's rows. */
    RQ_DEVICE uint8_t *page_of(const RowInfo &info, unsigned j) const
    {
        return page(info, (j << plan.ratio_bits) / RQ_PAGE_TOKENS);
    }
    RQ_DEVICE unsigned in_page(unsigned j) const
    {
        return j & ((RQ_PAGE_TOKENS >> plan.ratio_bits) - 1);
    }

    RQ_DEVICE uint8_t *compressed_row(const RowInfo &info, int j) const
    {
        return page_of(info, j) + at.rows + in_page(j) * compressed_bytes;
    }

    RQ_DEVICE uint8_t *index_sheet(const RowInfo &info, int j) const
    {
        return page_of(info, j) + at.index_rows +
               in_page(j) / RQ_INDEX_PAGE_ROWS * RQ_INDEX_PAGE_BYTES;
    }

    RQ_DEVICE uint8_t *index_codes(const RowInfo &info, unsigned j) const
    {
        return index_sheet(info, j) + j % RQ_INDEX_PAGE_ROWS * RQ_INDEX_CODE_BYTES;
    }

    RQ_DEVICE uint8_t *index_scales(const RowInfo &info, unsigned j) const
    {
        return index_sheet(info, j) + RQ_INDEX_SCALES_AT +
               j % RQ_INDEX_PAGE_ROWS * RQ_INDEX_SCALE_BYTES;
    }
};

/* The rows that a position attends to: first its window, oldest first, then compressed rows. */
struct Keys {
    int window, count;
    bool selected; /* the indexer chose among the compressed rows */

    __host__ __device__ Keys(int position, const Compression &plan)
    {
        const int visible = plan.visible(position);
        window = RQ_MIN(position + 1, static_cast<int>(RQ_WINDOW));
        selected = plan.top_k && visible > plan.top_k;
        count = window + (selected ? plan.top_k : visible);
    }

    /* A drafter's window is not the one that its position gives. */
    RQ_DEVICE Keys(const RowInfo &info, const LayerState &state) : Keys(info.position, state.plan)
    {
        count += info.window.count - window;
        window = info.window.count;
    }

    /* Which compressed row is key i, for an i past the window. */
    RQ_DEVICE int compressed(const LayerState &state, int row, int i) const
    {
        return selected ? state.selection[static_cast<size_t>(row) * state.plan.top_k + i - window]
                        : i - window;
    }

    RQ_DEVICE PackedRow packed_row(const LayerState &state, int row, const RowInfo &info,
                                   int i) const
    {
        if (i < window)
            return {state.window_row(row, info, info.window.first + i), state.at.format};
        return {state.compressed_row(info, compressed(state, row, i)), state.at.compressed_format};
    }

    /* Its address, for a whole warp, while the indexer may still be at work. */
    RQ_DEVICE const uint8_t *awaited_row(const LayerState &state, int row, const RowInfo &info,
                                         int i) const
    {
        uint32_t j = i - window;
        until_delivered([&] {
            if (!selected || i < window)
                return false;
            look(j, state.selection + static_cast<size_t>(row) * state.plan.top_k + i - window);
            return j == BLANK;
        });
        return i < window ? state.window_row(row, info, info.window.first + i)
                          : state.compressed_row(info, j);
    }
};

} // namespace rq::cuda
