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

/* An attention row: 448 E4M3 codes; an E8M0 scale for each 64 of them, padded with zeros to 16
 * bytes; then the rotary values, as BF16 or, in exact mode, as F32. */
enum {
    RQ_ROW_CODES = RQ_HEAD_DIM - RQ_ROPE_DIM,
    RQ_ROW_BLOCK = 64,
    RQ_ROW_SCALES_AT = RQ_ROW_CODES,
    RQ_ROW_ROPE_AT = RQ_ROW_SCALES_AT + 16,
};

/* The index rows of one layer in a page: [64][64] bytes of E2M1 codes, the even value in the low
 * nibble, then [64][4] E8M0 scales. */
enum {
    RQ_INDEX_PAGE_ROWS = RQ_PAGE_TOKENS / RQ_RATIO_INDEXED,
    RQ_INDEX_BLOCK = 32,
    RQ_INDEX_CODE_BYTES = RQ_INDEX_DIM / 2,
    RQ_INDEX_SCALE_BYTES = RQ_INDEX_DIM / RQ_INDEX_BLOCK,
    RQ_INDEX_SCALES_AT = RQ_INDEX_PAGE_ROWS * RQ_INDEX_CODE_BYTES,
    RQ_INDEX_PAGE_BYTES = RQ_INDEX_SCALES_AT + RQ_INDEX_PAGE_ROWS * RQ_INDEX_SCALE_BYTES,
};

RQ_SHARED int rq_row_bytes(bool exact)
{
    return RQ_ROW_ROPE_AT + RQ_ROPE_DIM * (exact ? 4 : 2);
}

/* How many tokens one compressed row pools. */
RQ_SHARED int rq_pooled_tokens(int ratio)
{
    return ratio == RQ_RATIO_INDEXED ? 2 * ratio : ratio;
}

/* The length of a ring of open groups. A slot is F32 [2][span]: a token's values, then its gates
 * as projected, without `ape`. */
RQ_SHARED int rq_open_slots(int ratio)
{
    return rq_pooled_tokens(ratio) + RQ_SPARE_SLOTS;
}

/* Where one layer's state lies, in bytes, each a multiple of 16. */
typedef struct {
    size_t window, open, index_open, states; /* within a tail; only MTP's stage has states */
    size_t rows, index_rows;                 /* within a page */
} rq_layer_cache;

typedef struct {
    size_t tail_bytes, page_bytes;
} rq_cache_sizes;

/* Lays out the state of `network`. `layers` receives an entry a layer or stage; it may be NULL. */
rq_cache_sizes rq_cache_layout(rq_layer_cache *layers, const rq_network *network, bool exact);

#endif
