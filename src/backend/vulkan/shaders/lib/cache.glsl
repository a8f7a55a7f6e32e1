/* Where rows lie in the cache and how they are read, as backend/cache.h says. */

uint row_bytes(int format)
{
    if (format == RQ_ROW_FP8)
        return RQ_FP8_ROW_BYTES;
    if (format == RQ_ROW_FP4)
        return RQ_FP4_ROW_BYTES;
    return RQ_ROW_ROPE_AT + RQ_ROPE_DIM * (format == RQ_ROW_FP8_F32 ? 4 : 2);
}

/* A ratio is a power of two, or 0. */
int visible_rows(rq_vk_layer layer, int position)
{
    return layer.ratio != 0 ? position + 1 >> findLSB(layer.ratio) : 0;
}

bool must_select(rq_vk_layer layer, int position)
{
    return layer.top_k != 0 && visible_rows(layer, position) > layer.top_k;
}

address page_of(rq_vk_layer layer, rq_vk_place place, uint row)
{
    return Addresses(place.pages).at[row * layer.ratio / RQ_PAGE_TOKENS];
}

uint row_in_page(rq_vk_layer layer, uint row)
{
    return row & (RQ_PAGE_TOKENS >> findLSB(layer.ratio)) - 1;
}

/* `rows` is where the layer's start in a page. */
address compressed_row(rq_vk_layer layer, rq_vk_place place, uint rows, uint row, int format)
{
    return page_of(layer, place, row) + (rows + row_in_page(layer, row) * row_bytes(format));
}

address index_sheet(rq_vk_layer layer, rq_vk_place place, uint rows, uint row)
{
    return page_of(layer, place, row) +
           (rows + row_in_page(layer, row) / RQ_INDEX_PAGE_ROWS * RQ_INDEX_PAGE_BYTES);
}

/* What the token at `position` left: in the batch's own rows if it is in the span of row `row`, and
 * otherwise in a ring of the tail. */
address left_by(int position, rq_vk_place place, uint row, address batch, uint ring, uint slots,
                uint bytes)
{
    if (position < place.span_start)
        return place.tail + (ring + position % slots * bytes);
    return batch + address(row + position - place.position) * bytes;
}

/* Eight values of an attention row as they lie there. A shader fetches them well before it widens
 * them, so that it need not wait. */
struct stored_eight {
    uvec4 words, more; /* `more` is only for F32 */
    uint scales;       /* the word that has theirs */
};

uint scale_place(uint first, int format)
{
    if (format == RQ_ROW_FP4)
        return RQ_FP4_ROW_SCALES_AT + first / RQ_FP4_ROW_BLOCK;
    if (format == RQ_ROW_FP8)
        return RQ_FP8_ROW_SCALES_AT + first / RQ_FP8_ROW_BLOCK;
    return RQ_ROW_SCALES_AT + first / RQ_ROW_BLOCK;
}

/* Values first .. first + 7. Nothing branches on `first`, since a read behind a branch would wait
 * for the one before it. */
stored_eight fetch_eight(address row, uint first, int format)
{
    const uint scales = Words(row).at[scale_place(first, format) / 4];
    if (format == RQ_ROW_FP4)
        return stored_eight(uvec4(Words(row).at[first / 8], 0, 0, 0), uvec4(0), scales);
    if (format == RQ_ROW_FP8)
        return stored_eight(uvec4(Pairs(row).at[first / 8], 0, 0), uvec4(0), scales);
    const bool in_f32 = format == RQ_ROW_FP8_F32;
    const uint rope = RQ_ROW_ROPE_AT + first % RQ_ROPE_DIM * (in_f32 ? 4 : 2);
    return stored_eight(Quads(row).at[(first < RQ_ROW_CODES ? first : rope) / 16],
                        in_f32 ? Quads(row).at[rope / 16 + 1] : uvec4(0), scales);
}

eight widen(stored_eight x, uint first, int format)
{
    const uint scale = x.scales >> 8 * (scale_place(first, format) % 4) & 255;
    if (format == RQ_ROW_FP4)
        return from_e2m1(x.words.x, from_e4m3(scale));
    if (format == RQ_ROW_FP8)
        return from_e4m3(x.words.xy, from_e8m0(scale));
    const eight coded = from_e4m3((first & 8) != 0 ? x.words.zw : x.words.xy, from_e8m0(scale));
    const eight rotary = format == RQ_ROW_FP8_F32
                             ? eight(uintBitsToFloat(x.words), uintBitsToFloat(x.more))
                             : from_bf16(x.words);
    const bvec4 rotates = bvec4(first >= RQ_ROW_CODES);
    return eight(mix(coded[0], rotary[0], rotates), mix(coded[1], rotary[1], rotates));
}
