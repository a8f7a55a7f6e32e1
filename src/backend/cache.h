/* The bytes of a sequence's state. They are the same on every back end.
 *
 * A *page* holds every layer's compressed rows for RQ_PAGE_TOKENS positions. A row never changes
 * once its group is complete, so sequences can share pages.
 *
 * A *tail* holds what is overwritten as a sequence grows: each layer's window and open groups, in
 * rings indexed by position modulo their length. A ring has RQ_SPARE_SLOTS more slots than a token
 * reads, so that many tokens can be taken back by lowering the length. No slot is read unless the
 * sequence wrote it, so a tail needs no clearing.
 *
 * A drafter's stages have windows there too. MTP adds a ring of *states*, F32 [4][width]: the last
 * layer's streams, which it reads when the next token is known.
 */
#ifndef RQ_BACKEND_CACHE_H
#define RQ_BACKEND_CACHE_H

#include "backend/network.h"

enum {
    RQ_PAGE_TOKENS = 256,
    RQ_SPARE_SLOTS = 8,
    RQ_WINDOW_SLOTS = RQ_WINDOW + RQ_SPARE_SLOTS,
    RQ_STATE_SLOTS = 1 + RQ_SPARE_SLOTS,
};

/* V4's attention row: 448 E4M3 codes; an E8M0 scale for each 64 of them, padded with zeros to 16
 * bytes; then the rotary values, as BF16 or, in exact mode, as F32. */
enum {
    RQ_ROW_CODES = RQ_HEAD_DIM - RQ_ROPE_DIM,
    RQ_ROW_BLOCK = 64,
    RQ_ROW_SCALES_AT = RQ_ROW_CODES,
    RQ_ROW_ROPE_AT = RQ_ROW_SCALES_AT + 16,
};

/* RQ_ROW_FP8: 512 E4M3 codes, then an E8M0 scale for each 32. RQ_ROW_FP4: 512 E2M1 codes, the even
 * value in the low nibble, then an E4M3 scale for each 16. */
enum {
    RQ_FP8_ROW_BLOCK = 32,
    RQ_FP8_ROW_SCALES_AT = RQ_HEAD_DIM,
    RQ_FP8_ROW_BYTES = RQ_FP8_ROW_SCALES_AT + RQ_HEAD_DIM / RQ_FP8_ROW_BLOCK,
    RQ_FP4_ROW_BLOCK = 16,
    RQ_FP4_ROW_SCALES_AT = RQ_HEAD_DIM / 2,
    RQ_FP4_ROW_BYTES = RQ_FP4_ROW_SCALES_AT + RQ_HEAD_DIM / RQ_FP4_ROW_BLOCK,
};

/* Index rows come in *sheets* of 64: [64][64] bytes of E2M1 codes, the even value in the low
 * nibble, then [64][4] E8M0 scales. A layer has whole sheets in a page. */
enum {
    RQ_INDEX_PAGE_ROWS = 64,
    RQ_INDEX_BLOCK = 32,
    RQ_INDEX_CODE_BYTES = RQ_INDEX_DIM / 2,
    RQ_INDEX_SCALE_BYTES = RQ_INDEX_DIM / RQ_INDEX_BLOCK,
    RQ_INDEX_SCALES_AT = RQ_INDEX_PAGE_ROWS * RQ_INDEX_CODE_BYTES,
    RQ_INDEX_PAGE_BYTES = RQ_INDEX_SCALES_AT + RQ_INDEX_PAGE_ROWS * RQ_INDEX_SCALE_BYTES,
};

/* For V4's two formats alone. */
RQ_SHARED int rq_row_bytes(rq_row_format format)
{
    return RQ_ROW_ROPE_AT + RQ_ROPE_DIM * (format == RQ_ROW_FP8_F32 ? 4 : 2);
}

RQ_SHARED int rq_stored_row_bytes(rq_row_format format)
{
    if (format == RQ_ROW_FP8)
        return RQ_FP8_ROW_BYTES;
    return format == RQ_ROW_FP4 ? (int)RQ_FP4_ROW_BYTES : rq_row_bytes(format);
}

/* The largest that a row can be. */
enum { RQ_MAX_ROW_BYTES = RQ_ROW_ROPE_AT + RQ_ROPE_DIM * 4 };

RQ_SHARED rq_row_format rq_stored_format(const rq_layer_plan *plan, bool exact)
{
    return exact && plan->rows == RQ_ROW_FP8_BF16 ? RQ_ROW_FP8_F32 : plan->rows;
}

/* The same for its compressed rows. */
RQ_SHARED rq_row_format rq_compressed_format(const rq_layer_plan *plan, bool exact)
{
    return plan->compressed_rows == plan->rows ? rq_stored_format(plan, exact)
                                               : plan->compressed_rows;
}

/* Where one layer's state lies, in bytes, each a multiple of 16. A slot of a ring of open groups is
 * F32 [2][span]: a token's values, then its gates as projected, without `ape`. */
typedef struct {
    size_t window, open, index_open, states; /* within a tail; only MTP's stage has states */
    size_t rows, index_rows; /* within a page; they are another layer's if the plan says so */
    rq_row_format format, compressed_format;
} rq_layer_cache;

/* Where compressed row `row` is within its page, which is number row * ratio / RQ_PAGE_TOKENS. */
RQ_SHARED size_t rq_compressed_row_at(const rq_layer_cache *at, int ratio, unsigned row)
{
    return at->rows + (size_t)(row & (RQ_PAGE_TOKENS / ratio - 1)) *
                          rq_stored_row_bytes(at->compressed_format);
}

/* The same for the sheet that has its index row. */
RQ_SHARED size_t rq_index_sheet_at(const rq_layer_cache *at, int ratio, unsigned row)
{
    return at->index_rows +
           (size_t)(row & (RQ_PAGE_TOKENS / ratio - 1)) / RQ_INDEX_PAGE_ROWS * RQ_INDEX_PAGE_BYTES;
}

typedef struct {
    size_t tail_bytes, page_bytes;
} rq_cache_sizes;

/* Lays out the state of `network`. `layers` receives an entry a layer or stage; it may be NULL. */
rq_cache_sizes rq_cache_layout(rq_layer_cache *layers, const rq_network *network, bool exact);

#endif
