/* Where rows lie in the cache and how they are read, as backend/cache.h says. */

uint row_bytes(int format)
{
    if (format == RQ_ROW_FP8)
        return RQ_FP8_ROW_BYTES;
    if (format == RQ_ROW_FP4)
        return RQ_FP4_ROW_BYTES;
    return RQ_ROW_ROPE_AT + RQ_ROPE_DIM * (format == RQ_ROW_FP8_F32 ? 4 : 2);
}

int visible_rows(rq_vk_layer layer, int position)
{
    return layer.ratio != 0 ? (position + 1) / layer.ratio : 0;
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
    return row & RQ_PAGE_TOKENS / layer.ratio - 1;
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

uint scale_code(address row, uint at)
{
    return Words(row).at[at / 4] >> 8 * (at % 4) & 255;
}

/* Values first .. first + 7 of an attention row. */
eight read_row(address row, uint first, int format)
{
    if (format == RQ_ROW_FP4)
        return from_e2m1(
            Words(row).at[first / 8],
            from_e4m3(scale_code(row, RQ_FP4_ROW_SCALES_AT + first / RQ_FP4_ROW_BLOCK)));
    if (format == RQ_ROW_FP8)
        return from_e4m3(
            Pairs(row).at[first / 8],
            from_e8m0(scale_code(row, RQ_FP8_ROW_SCALES_AT + first / RQ_FP8_ROW_BLOCK)));

    /* Both parts are read, since a read behind a branch would wait for the one before it. */
    const uint code = min(first, RQ_ROW_CODES - 8), rope = first % RQ_ROPE_DIM;
    const eight coded =
        from_e4m3(Pairs(row).at[code / 8],
                  from_e8m0(scale_code(row, RQ_ROW_SCALES_AT + code / RQ_ROW_BLOCK)));
    const eight rotary = format == RQ_ROW_FP8_F32
                             ? load(row + RQ_ROW_ROPE_AT, rope)
                             : from_bf16(Quads(row + RQ_ROW_ROPE_AT).at[rope / 8]);
    const bvec4 rotates = bvec4(first >= RQ_ROW_CODES);
    return eight(mix(coded[0], rotary[0], rotates), mix(coded[1], rotary[1], rotates));
}
