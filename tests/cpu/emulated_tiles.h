/* AMX's instructions in plain C. The harness compiles src/backend/cpu/amx once more with this in
 * front, so that its logic runs on processors that have no tile registers. */
#ifndef RQ_TESTS_EMULATED_TILES_H
#define RQ_TESTS_EMULATED_TILES_H

#include <assert.h>
#include <immintrin.h>

#include "format/numbers.h"

enum { TILES = 8, TILE_LINES = 16, TILE_LINE_BYTES = 64 };

static struct {
    bool configured;
    uint32_t words[TILES][TILE_LINES][TILE_LINES];
} tiles;

/* It takes only the layout of eight whole tiles. Their contents start as NaN, not as zero. */
static void tiles_configure(const void *configuration)
{
    uint8_t expected[64] = {1};
    for (int t = 0; t < TILES; t++) {
        expected[16 + 2 * t] = TILE_LINE_BYTES;
        expected[48 + t] = TILE_LINES;
    }
    assert(memcmp(configuration, expected, sizeof expected) == 0);
    memset(tiles.words, 0xFF, sizeof tiles.words);
    tiles.configured = true;
}

static void *tile_line(int tile, int line)
{
    assert(tiles.configured);
    return tiles.words[tile][line];
}

static void tile_load(int tile, const void *from, size_t stride)
{
    for (int line = 0; line < TILE_LINES; line++)
        memcpy(tile_line(tile, line), (const char *)from + line * stride, TILE_LINE_BYTES);
}

static void tile_store(int tile, void *to, size_t stride)
{
    for (int line = 0; line < TILE_LINES; line++)
        memcpy((char *)to + line * stride, tile_line(tile, line), TILE_LINE_BYTES);
}

static void tile_multiply(int sums, int left, int right)
{
    for (int m = 0; m < TILE_LINES; m++) {
        float line[TILE_LINES];
        memcpy(line, tile_line(sums, m), sizeof line);
        for (int k = 0; k < TILE_LINES; k++) {
            const uint32_t a = tiles.words[left][m][k];
            for (int n = 0; n < TILE_LINES; n++) {
                const uint32_t b = tiles.words[right][k][n];
                line[n] += rq_bits_float(a << 16) * rq_bits_float(b << 16) +
                           rq_bits_float(a & 0xFFFF0000) * rq_bits_float(b & 0xFFFF0000);
            }
        }
        memcpy(tile_line(sums, m), line, sizeof line);
    }
}

#undef _tile_loadd
#undef _tile_stream_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbf16ps
#define _tile_loadconfig tiles_configure
#define _tile_release() (tiles.configured = false)
#define _tile_loadd tile_load
#define _tile_stream_loadd tile_load
#define _tile_stored tile_store
#define _tile_zero(tile) tile_load(tile, (uint32_t[TILE_LINES]){0}, 0)
#define _tile_dpbf16ps tile_multiply

#endif
