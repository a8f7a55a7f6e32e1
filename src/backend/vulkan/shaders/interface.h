/* What the host and the shaders must agree on. This file is both C and GLSL.
 *
 * Each shader takes one struct, as push constants. A uint64_t is an address on the device, and 0
 * leaves a part out. Activations are F32 or I32, in the shapes that backend/operations.h gives. */
#ifndef RQ_BACKEND_VULKAN_SHADERS_INTERFACE_H
#define RQ_BACKEND_VULKAN_SHADERS_INTERFACE_H

/* GLSL cannot read C's enums, so their values are repeated, and the C compiler checks them. */
#ifdef VULKAN
#define RQ_VK_STRUCT(name) struct name
#define RQ_VK_SAME(name, value) const int name = value
#define RQ_VK_BOOK(book, name, at) const int name = at
#else
#include "backend/cache.h"
#include "backend/operations.h"
#include "format/codebooks.h"
#define RQ_VK_STRUCT(name)                                                                         \
    typedef struct name name;                                                                      \
    struct name
#define RQ_VK_SAME(name, value) _Static_assert((name) == (value), #name)
#define RQ_VK_BOOK(book, name, at) _Static_assert(offsetof(rq_codebooks, book) == (at), #name)
#endif

RQ_VK_SAME(RQ_F32, 0);
RQ_VK_SAME(RQ_F16, 1);
RQ_VK_SAME(RQ_Q4_0, 2);
RQ_VK_SAME(RQ_Q4_1, 3);
RQ_VK_SAME(RQ_Q5_0, 6);
RQ_VK_SAME(RQ_Q5_1, 7);
RQ_VK_SAME(RQ_Q8_0, 8);
RQ_VK_SAME(RQ_Q2_K, 10);
RQ_VK_SAME(RQ_Q3_K, 11);
RQ_VK_SAME(RQ_Q4_K, 12);
RQ_VK_SAME(RQ_Q5_K, 13);
RQ_VK_SAME(RQ_Q6_K, 14);
RQ_VK_SAME(RQ_IQ2_XXS, 16);
RQ_VK_SAME(RQ_IQ2_XS, 17);
RQ_VK_SAME(RQ_IQ3_XXS, 18);
RQ_VK_SAME(RQ_IQ1_S, 19);
RQ_VK_SAME(RQ_IQ4_NL, 20);
RQ_VK_SAME(RQ_IQ3_S, 21);
RQ_VK_SAME(RQ_IQ2_S, 22);
RQ_VK_SAME(RQ_IQ4_XS, 23);
RQ_VK_SAME(RQ_IQ1_M, 29);
RQ_VK_SAME(RQ_BF16, 30);
RQ_VK_SAME(RQ_MXFP4, 39);
RQ_VK_SAME(RQ_FP8, 62);
RQ_VK_SAME(RQ_FP4, 63);

RQ_VK_SAME(RQ_HEAD_DIM, 512);
RQ_VK_SAME(RQ_ROPE_DIM, 64);
RQ_VK_SAME(RQ_INDEX_DIM, 128);
RQ_VK_SAME(RQ_STREAMS, 4);
RQ_VK_SAME(RQ_CONTROLS, 24);
RQ_VK_SAME(RQ_MAX_INDEX_HEADS, 64);
RQ_VK_SAME(RQ_MAX_EXPERTS, 512);
RQ_VK_SAME(RQ_MAX_EXPERTS_USED, 8);
RQ_VK_SAME(RQ_CANDIDATE_ROWS, 8);
RQ_VK_SAME(RQ_BLEND_OWN, 0);
RQ_VK_SAME(RQ_BLEND_FIRST, 2);

RQ_VK_SAME(RQ_PAGE_TOKENS, 256);
RQ_VK_SAME(RQ_WINDOW_SLOTS, 136);
RQ_VK_SAME(RQ_STATE_SLOTS, 9);
RQ_VK_SAME(RQ_ROW_FP8_BF16, 0);
RQ_VK_SAME(RQ_ROW_FP8_F32, 1);
RQ_VK_SAME(RQ_ROW_FP8, 2);
RQ_VK_SAME(RQ_ROW_FP4, 3);
RQ_VK_SAME(RQ_ROW_CODES, 448);
RQ_VK_SAME(RQ_ROW_BLOCK, 64);
RQ_VK_SAME(RQ_ROW_SCALES_AT, 448);
RQ_VK_SAME(RQ_ROW_ROPE_AT, 464);
RQ_VK_SAME(RQ_FP8_ROW_BLOCK, 32);
RQ_VK_SAME(RQ_FP8_ROW_SCALES_AT, 512);
RQ_VK_SAME(RQ_FP8_ROW_BYTES, 528);
RQ_VK_SAME(RQ_FP4_ROW_BLOCK, 16);
RQ_VK_SAME(RQ_FP4_ROW_SCALES_AT, 256);
RQ_VK_SAME(RQ_FP4_ROW_BYTES, 288);
RQ_VK_SAME(RQ_INDEX_PAGE_ROWS, 64);
RQ_VK_SAME(RQ_INDEX_BLOCK, 32);
RQ_VK_SAME(RQ_INDEX_CODE_BYTES, 64);
RQ_VK_SAME(RQ_INDEX_SCALES_AT, 4096);
RQ_VK_SAME(RQ_INDEX_PAGE_BYTES, 4352);

RQ_VK_BOOK(iq2_xxs, IQ2_XXS_BOOK, 0);
RQ_VK_BOOK(iq2_s, IQ2_S_BOOK, 2048);
RQ_VK_BOOK(iq2_xs, IQ2_XS_BOOK, 10240);
RQ_VK_BOOK(iq3_s, IQ3_S_BOOK, 14336);
RQ_VK_BOOK(iq3_xxs, IQ3_XXS_BOOK, 16384);
RQ_VK_BOOK(iq4_nl, IQ4_BOOK, 17408);
RQ_VK_BOOK(iq1_s, IQ1_BOOK, 17424);

#define RQ_VK_NO_TYPE (-1)
#define RQ_VK_FP4_F32 64     /* the type of an RQ_FP4 matrix whose scales are F32 */
#define RQ_VK_FP8_TILE 32    /* RQ_FP8 has an F32 scale for each square of this side */
#define RQ_VK_INDEX_ROW 4    /* one more rq_row_format */
#define RQ_VK_THREADS 256    /* the most in a workgroup */
#define RQ_VK_ROW_THREADS 64 /* of a workgroup that rounds rows: eight values each */
#define RQ_VK_MATVEC_TOKENS 4
#define RQ_VK_MIX_COLUMNS 64 /* of each stream, in a part of a mixer's product */
#define RQ_VK_MIX_TERMS 32   /* of a part: one for each control, then its sum of squares */
#define RQ_VK_STIRRING 20    /* of a token: comb[from][to], then post[to] */
#define RQ_VK_TILE_ROWS 128  /* with SwiGLU, half are the gate's and half the up matrix's */
#define RQ_VK_TILE_TOKENS 128
#define RQ_VK_SPLITS 32          /* the most parts that a decoded token's attention is cut into */
#define RQ_VK_PART_WIDTH 520     /* a part's sums, then its largest logit and its total weight */
#define RQ_VK_MERGED_VALUES 128  /* of a head, by one workgroup */
#define RQ_VK_MATRIX_SUBGROUPS 8 /* in a workgroup that uses the matrix units */
#define RQ_VK_BLOCK_HEADS 32     /* that such a workgroup attends for */

/* Where a row of the batch belongs. */
RQ_VK_STRUCT(rq_vk_place)
{
    uint64_t tail;
    uint64_t pages; /* the list of their addresses */
    int token, position;
    int span_start, span_end; /* positions */
    int window_first, window_count;
};

/* What the shaders of the cache all need. */
RQ_VK_STRUCT(rq_vk_layer)
{
    uint64_t places;
    uint64_t rates; /* of the rotation */
    uint64_t alarm; /* a word that is set if a value is not finite */
    int ratio, top_k;
};

/* ---- Products ---- */

/* Most block types have a few bytes that would spoil the alignment of the rest. Those lie apart, as
 * `scales`. For routed experts, `codes` is a table of these structs. */
RQ_VK_STRUCT(rq_vk_matrix)
{
    uint64_t codes, scales;
};

/* A *slot* is a row of `to`: a token, or for routed experts one pick of a token. */
RQ_VK_STRUCT(rq_vk_product)
{
    rq_vk_matrix weights, up;
    uint64_t from, to, books;
    uint64_t picks, tiles;   /* for routed experts. In prefill, what rq_vk_sort has listed */
    uint64_t norm;           /* in decode, the weights of an RMS norm that `from` has yet to pass */
    uint64_t units;          /* with them, `from` is rq_vk_narrow's F16 */
    float factor, up_factor; /* that bring the weights into F16's range */
    int rows, cols;
    int group_rows; /* each so many rows read the next `cols` values of the input */
    int slots, slots_an_input;
    int from_width, to_width;
    float limit_or_eps; /* of SwiGLU or of the norm; none has both */
};

RQ_VK_STRUCT(rq_vk_narrow)
{
    uint64_t from, to, units;
    int width;
};

/* Up to RQ_VK_TILE_TOKENS entries of the sorted slots, which all pick one expert. */
RQ_VK_STRUCT(rq_vk_tile)
{
    int expert, first, count;
};

RQ_VK_STRUCT(rq_vk_sort)
{
    uint64_t picks, sorted, tiles;
    int slots;
};

RQ_VK_STRUCT(rq_vk_route)
{
    uint64_t places, alarm, logits, bias, table, picks, weights;
    int experts, used;
    float scale, least_sum;
};

RQ_VK_STRUCT(rq_vk_sum)
{
    uint64_t outputs, weights, to;
    int width, used;
};

/* ---- The residual streams ---- */

RQ_VK_STRUCT(rq_vk_spread)
{
    uint64_t from, streams;
    int width, adds;
};

RQ_VK_STRUCT(rq_vk_sinkhorn)
{
    uint64_t controls, to;
    int rows, iterations;
    float eps;
};

RQ_VK_STRUCT(rq_vk_write_back)
{
    uint64_t streams, stirring, from; /* the second is what rq_vk_sinkhorn left */
    int width;
};

RQ_VK_STRUCT(rq_vk_mix)
{
    rq_vk_sum sum;         /* left out if it has no `outputs` */
    rq_vk_write_back back; /* and this, if it has no `from` */
    rq_vk_matrix weights;
    uint64_t books, terms;
    int rows;
};

RQ_VK_STRUCT(rq_vk_blend)
{
    uint64_t streams, controls;
    uint64_t products, base, scale; /* the mixer's matrix times the streams, and its vectors */
    uint64_t norm, to;
    int parts; /* if not 0, `products` is so many parts of rq_vk_mix's terms */
    int width, control_count, blend;
    float norm_eps, mix_eps;
};

RQ_VK_STRUCT(rq_vk_normalise)
{
    uint64_t from, norm, to;
    uint64_t places; /* with it, a row reads the streams of the token before */
    int states;      /* their ring, within a tail */
    int width, from_width;
    float eps;
};

RQ_VK_STRUCT(rq_vk_mean)
{
    uint64_t streams, to;
    int width, to_width;
};

RQ_VK_STRUCT(rq_vk_recall)
{
    uint64_t streams, keys, stream_norm, key_norm;
    int width;
    float eps;
};

/* ---- Attention ---- */

RQ_VK_STRUCT(rq_vk_store)
{
    rq_vk_layer layer;
    uint64_t from, ape, norm;
    uint64_t fresh;  /* takes a row for each token. Without it, pages take one for each group */
    uint64_t pooled; /* takes the values before they are rotated */
    int from_width, pooled_tokens;
    int open, open_slots; /* the ring within a tail */
    int rows;             /* within a page */
    int hadamard;
    float eps;
};

RQ_VK_STRUCT(rq_vk_keep)
{
    uint64_t places, from;
    int ring, slots, slot_bytes;
};

RQ_VK_STRUCT(rq_vk_select)
{
    rq_vk_layer layer;
    uint64_t queries, weights;
    uint64_t rounded, scores; /* for the batch's rows from `first_row` on */
    uint64_t selection, candidates;
    int first_row, score_width;
    int heads, hadamard;
    int index_rows; /* within a page */
    int candidate_blocks, picks_candidates;
};

RQ_VK_STRUCT(rq_vk_attend)
{
    rq_vk_layer layer;
    uint64_t queries, sinks, fresh, selection;
    uint64_t parts, to;
    int window, rows; /* within a tail, and a page */
    int first_row, heads, normalises;
    int splits; /* a power of two */
    float eps;
    float row_factor; /* that brings the rows into F16's range */
};

/* ---- The rest ---- */

/* What a workgroup of a draw leaves. A larger key is better. */
RQ_VK_STRUCT(rq_vk_candidate)
{
    int key, token;
};

RQ_VK_STRUCT(rq_vk_draw_row)
{
    uint64_t logits, terms; /* the first gain the second */
    uint64_t to, alarm;
    uint64_t key; /* of the noise */
    int vocab;
    float temperature;
};

RQ_VK_STRUCT(rq_vk_confidence)
{
    uint64_t guesses, logits;
    uint64_t weights; /* that state it. Without them, it is the guess's probability */
    uint64_t streams, controls, markov_rows;
    int vocab, width, rank;
    float mix_eps;
};

RQ_VK_STRUCT(rq_vk_survey)
{
    rq_vk_matrix weights;
    uint64_t books, alarm;
    int rows, cols, routed;
    float factor;
};

RQ_VK_STRUCT(rq_vk_stream)
{
    uint64_t from, to;
    int quads; /* of 16 bytes */
};

#endif
