/* Blocks multiplied by AMX: Sapphire Rapids onwards. It is so much faster than vectors that every
 * type but F32 is worth converting to BF16. */
#include "backend/cpu/bf16/blocks.h"

enum { LINE_BYTES = sizeof(words) };

/* Eight registers of one block each. The instructions name them by literal numbers: 0 to 3 hold
 * sums, 4 and 5 the left blocks, 6 and 7 the right ones. */
static const struct {
    uint8_t palette, start_row, reserved[14];
    uint16_t line_bytes[16];
    uint8_t lines[16];
} __attribute__((aligned(RQ_LINE))) configuration = {
    .palette = 1,
    .line_bytes = {LINE_BYTES, LINE_BYTES, LINE_BYTES, LINE_BYTES, LINE_BYTES, LINE_BYTES,
                   LINE_BYTES, LINE_BYTES},
    .lines = {SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE, SIDE},
};

INLINE void load_sums(sum_block (*sums)[2], bool both, bool fresh)
{
    if (fresh) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_zero(2);
        _tile_zero(3);
        return;
    }
    _tile_loadd(0, &sums[0][0], LINE_BYTES);
    _tile_loadd(1, &sums[0][1], LINE_BYTES);
    if (both) {
        _tile_loadd(2, &sums[1][0], LINE_BYTES);
        _tile_loadd(3, &sums[1][1], LINE_BYTES);
    }
}

/* Column `n`, and with `both` the next too. The right blocks pass by once, so they are loaded in
 * the way that leaves the left ones in the first-level cache. */
INLINE void multiply_columns(const band_product *p, int n, bool both)
{
    sum_block(*sums)[2] = p->sums + n;
    const block *right = p->right + (size_t)n * p->right_stride;
    load_sums(sums, both, p->fresh);
    for (int k = 0; k < p->depth; k++) {
        _tile_stream_loadd(6, &right[k], LINE_BYTES);
        if (both)
            _tile_stream_loadd(7, &right[p->right_stride + k], LINE_BYTES);
        _tile_loadd(4, &p->left[k][0], LINE_BYTES);
        _tile_loadd(5, &p->left[k][1], LINE_BYTES);
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 5, 6);
        if (both) {
            _tile_dpbf16ps(2, 4, 7);
            _tile_dpbf16ps(3, 5, 7);
        }
    }
    _tile_stored(0, &sums[0][0], LINE_BYTES);
    _tile_stored(1, &sums[0][1], LINE_BYTES);
    if (both) {
        _tile_stored(2, &sums[1][0], LINE_BYTES);
        _tile_stored(3, &sums[1][1], LINE_BYTES);
    }
}

static void multiply_band(const band_product *p)
{
    __asm__ volatile("" ::: "memory"); /* GCC does not know that loading a tile reads memory */
    int n = 0;
    for (; n + 2 <= p->columns; n += 2)
        multiply_columns(p, n, true);
    if (n < p->columns)
        multiply_columns(p, n, false);
}

static void multiply(const rq_tile *tile)
{
    _tile_loadconfig(&configuration);
    rq_multiply_in_blocks(tile, multiply_band);
    _tile_release();
}

static void attend(const rq_attention *args)
{
    _tile_loadconfig(&configuration);
    rq_attend_in_blocks(args, multiply_band);
    _tile_release();
}

void TARGETED(rq_install)(rq_kernels *kernels, bool exact)
{
    rq_install_avx512(kernels, exact);
    if (exact)
        return;
    for (int type = 0; type < RQ_TYPE_LIMIT; type++)
        if (type != RQ_F32 && kernels->products[type].multiply)
            kernels->prefill_products[type] = rq_block_product(type, multiply);
    kernels->prefill_attend = attend;
}
