#version 460
/* attend.comp on the matrix units. Workgroup (x, y, z) takes two blocks of heads over split y of
 * the rows of token z, a block of rows at a time.
 *
 * A subgroup has one block of heads and a quarter of the 512 values, of the queries and of the
 * sums. So a logit is the sum of four subgroups' parts. */
#include "lib/common.glsl"
#include "lib/cooperative.glsl"
#include "lib/staging.glsl"
#include "lib/attention.glsl"
#include "lib/halves.glsl"

const uint HEADS = RQ_VK_BLOCK_HEADS, QUARTERS = 4, OWN_BLOCKS = RQ_HEAD_DIM / QUARTERS / BLOCK;
const uint LISTED = 128;           /* rows that are found at a time */
const float WEIGHT_FACTOR = 16384; /* so that F16 keeps the small weights beside a large sink */

/* For the softmax, so many neighbouring lanes share a head, and each has a few rows of a block. */
const uint SHARERS = THREADS / HEADS, OWN_ROWS = BLOCK / SHARERS;

/* In one turn the threads fetch so many rows. */
const uint LINES = THREADS / HEAD_EIGHTS, TURNS = BLOCK / LINES;

/* The spare column spreads a block's lines over the banks. Queries pass through here first. */
const uint STRIDE = HEAD_EIGHTS + 1;
shared uvec4 rows[BLOCK * STRIDE];
shared float16_t weights[HEADS * BLOCK];
shared float shrinks[HEADS * BLOCK]; /* a head's, along its whole line */
shared float head_factors[HEADS];    /* of its logits, and at the end of its sums */
shared address listed[LISTED];

#define HEAD_BLOCK (gl_SubgroupID / QUARTERS)
#define FIRST_EIGHT (gl_SubgroupID % QUARTERS * HEAD_EIGHTS / QUARTERS)
#define OWN_HEAD (THREAD / SHARERS)
#define OWN_LINE (THREAD / HEAD_EIGHTS)
#define OWN_EIGHT (THREAD % HEAD_EIGHTS)

rq_vk_place place;
stored_eight fetched[TURNS];
left_block queries[OWN_BLOCKS];
float largest, total; /* of OWN_HEAD; the total is of the thread's own rows */

/* Spare ones repeat the last. */
uint head_at(uint h)
{
    return min(gl_WorkGroupID.x * HEADS + h, args.heads - 1);
}

/* By one subgroup, to a line of `rows`. Only a lane's last eight values can be among those that
 * rotate. */
void narrow_query(uint h, eight rotation)
{
    const address query = head_of(args.queries, ROW, head_at(h));
    const uint EIGHTS = HEAD_EIGHTS / LANES;
    eight values[EIGHTS];
    float squares = 0;
    uint bits = 0;
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        values[i] = load(query, 8 * (i * LANES + gl_SubgroupInvocationID));
        squares = add_dot(squares, values[i], values[i]);
        bits = max(bits, largest_bits(values[i]));
    }
    const uint unit = unit_for(subgroupMax(bits));
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        const eight x = values[i] * inverse_e8m0(unit);
        rows[h % BLOCK * STRIDE + i * LANES + gl_SubgroupInvocationID] =
            to_f16(i == EIGHTS - 1 ? rotate(x, rotation, 1) : x);
    }
    const float norm =
        args.normalises != 0 ? inversesqrt(subgroupAdd(squares) / RQ_HEAD_DIM + args.eps) : 1;
    if (subgroupElect())
        head_factors[h] =
            norm * from_e8m0(unit) / args.row_factor * inversesqrt(float(RQ_HEAD_DIM));
}

void take_queries()
{
    const eight rotation = rotation_at(args.layer.rates, place.position,
                                       HEAD_EIGHTS - LANES + gl_SubgroupInvocationID, HEAD_EIGHTS);
    for (uint block = 0; block < HEADS / BLOCK; block++) {
        barrier();
        for (uint h = gl_SubgroupID; h < BLOCK; h += SUBGROUPS)
            narrow_query(block * BLOCK + h, rotation);
        barrier();
        if (block == HEAD_BLOCK)
            UNROLLED (uint b = 0; b < OWN_BLOCKS; b++)
                LOAD_ROWS(queries[b], rows, FIRST_EIGHT + 2 * b, STRIDE, 8);
    }
}

/* By the whole workgroup, with a barrier to follow. */
void list_rows(uint first, uint end)
{
    for (uint i = THREAD; i < LISTED && first + i < end; i += THREADS)
        listed[i] = find_row(place, first + i);
}

/* Past the end the last row is read again, and given no weight. */
void fetch_rows(uint first, uint start, uint end)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint at = min(first + turn * LINES + OWN_LINE, end - 1);
        fetched[turn] =
            fetch_attended(listed[(at - start) % LISTED], 8 * OWN_EIGHT, at >= place.window_count);
    }
}

void fill_rows(uint first, uint end)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint line = turn * LINES + OWN_LINE, at = min(first + line, end - 1);
        const eight x = widen_attended(fetched[turn], 8 * OWN_EIGHT, at >= place.window_count);
        rows[line * STRIDE + OWN_EIGHT] = to_f16(x * args.row_factor);
    }
}

void stage_logits()
{
    sums_block logits;
    CLEAR(logits);
    UNROLLED (uint b = 0; b < OWN_BLOCKS; b++) {
        right_block keys;
        LOAD_COLUMNS(keys, rows, FIRST_EIGHT + 2 * b, STRIDE, 8);
        ADD_PRODUCT(logits, queries[b], keys);
    }
    STAGE(logits);
}

/* One step of the running softmax, over the first `count` rows of the block. */
void weigh_rows(uint count)
{
    const uint first = THREAD % SHARERS * OWN_ROWS;
    float logits[BLOCK], most = largest;
    UNROLLED (uint i = 0; i < OWN_ROWS; i++) {
        logits[i] = 0;
        UNROLLED (uint q = 0; q < QUARTERS; q++)
            logits[i] +=
                staged[staged_at(OWN_HEAD / BLOCK * QUARTERS + q, OWN_HEAD % BLOCK, first + i)];
        logits[i] *= head_factors[OWN_HEAD];
        most = max(most, logits[i]);
    }
    UNROLLED (uint bit = 1; bit < SHARERS; bit *= 2)
        most = max(most, subgroupShuffleXor(most, bit));
    const float shrink = exp(largest - most);
    largest = most;
    total *= shrink;
    UNROLLED (uint i = 0; i < OWN_ROWS; i++) {
        const float weight = first + i < count ? exp(logits[i] - largest) : 0;
        total += weight;
        weights[OWN_HEAD * BLOCK + first + i] = float16_t(weight * WEIGHT_FACTOR);
        shrinks[OWN_HEAD * BLOCK + first + i] = shrink;
    }
}

address result_of(uint h)
{
    return args.splits == 1 ? head_of(args.to, ROW, head_at(h)) : part_of(ROW, head_at(h), SPLIT);
}

/* From the subgroup's staged block, which is number `b` of its own. */
void put_sums(uint b)
{
    for (uint i = gl_SubgroupInvocationID; i < 2 * BLOCK; i += LANES) {
        const uint h = HEAD_BLOCK * BLOCK + i / 2, group = FIRST_EIGHT + 2 * b + i % 2;
        eight x;
        UNROLLED (uint j = 0; j < 8; j++)
            x[j / 4][j % 4] = staged[staged_at(gl_SubgroupID, 0, 8 * i + j)] * head_factors[h];
        if (gl_WorkGroupID.x * HEADS + h < args.heads)
            store(result_of(h), 8 * group,
                  rotate(x, rotation_at(args.layer.rates, place.position, group, HEAD_EIGHTS), -1));
    }
}

/* Also leaves each head's factor for put_sums(). */
void end_softmax()
{
    UNROLLED (uint bit = 1; bit < SHARERS; bit *= 2)
        total += subgroupShuffleXor(total, bit);
    if (THREAD % SHARERS == 0) {
        head_factors[OWN_HEAD] =
            1 / (args.splits == 1 ? total : 1) / args.row_factor / WEIGHT_FACTOR;
        if (args.splits != 1 && gl_WorkGroupID.x * HEADS + OWN_HEAD < args.heads)
            Vectors(result_of(OWN_HEAD)).at[RQ_HEAD_DIM / 4] = vec4(largest, total, 0, 0);
    }
}

void main()
{
    place = Places(args.layer.places).at[ROW];
    const uint start = SPLIT * rows_a_split(place);
    const uint end = min(start + rows_a_split(place), attended_rows(place));
    if (start >= end)
        return;
    list_rows(start, end);
    take_queries();
    fetch_rows(start, start, end);
    sums_block sums[OWN_BLOCKS];
    UNROLLED (uint b = 0; b < OWN_BLOCKS; b++)
        CLEAR(sums[b]);
    /* The sink is a logit with no value. The first split counts its weight. */
    largest = Floats(args.sinks).at[head_at(OWN_HEAD)];
    total = SPLIT == 0 && THREAD % SHARERS == 0 ? 1 : 0;

    for (uint first = start; first < end; first += BLOCK) {
        barrier(); /* all are done with the last block of rows, and have fetched this one */
        if ((first + BLOCK - start) % LISTED == 0)
            list_rows(first + BLOCK, end);
        fill_rows(first, end);
        barrier();
        fetch_rows(first + BLOCK, start, end); /* the next arrive during the products */
        stage_logits();
        barrier();
        weigh_rows(end - first);
        barrier();

        /* A row is both key and value. */
        left_block weighting;
        sums_block shrinking;
        LOAD_ROWS(weighting, weights, HEAD_BLOCK * BLOCK * BLOCK, BLOCK, 1);
        LOAD_ROWS(shrinking, shrinks, HEAD_BLOCK * BLOCK * BLOCK, BLOCK, 1);
        UNROLLED (uint b = 0; b < OWN_BLOCKS; b++) {
            right_block values;
            LOAD_ROWS(values, rows, FIRST_EIGHT + 2 * b, STRIDE, 8);
            EACH_PART (p)
                sums[b][p] *= shrinking[p];
            ADD_PRODUCT(sums[b], weighting, values);
        }
    }

    end_softmax();
    for (uint b = 0; b < OWN_BLOCKS; b++) {
        barrier();
        STAGE(sums[0]);
        barrier();
        put_sums(b);
        DROP_FIRST(sums, OWN_BLOCKS);
    }
}
