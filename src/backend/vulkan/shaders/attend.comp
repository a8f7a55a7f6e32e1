#version 460
/* Attention, with a running softmax. Workgroup (x, y, z) goes over split y of the rows of token z,
 * and widens a *chunk* of them at a time into shared memory. A subgroup takes a few heads, and its
 * lanes share out the 512 values. It finishes its heads if there is only one split, and otherwise
 * leaves parts for merge.comp.
 *
 * Each *pair* of a head and a row has SHARERS lanes, which alone work out its weight. A lane counts
 * heads and rows by their exclusive or with its own, so all exchange the same registers. */
#include "lib/common.glsl"
#include "lib/attention.glsl"

layout(constant_id = 5) const uint HEADS = 1; /* of a subgroup */
layout(constant_id = 6) const uint ROWS = 2;  /* that it weighs at once */
layout(constant_id = 7) const uint TURNS = 2; /* in which the threads fetch a chunk */
const uint EIGHTS = HEAD_EIGHTS / LANES, VALUES = ROWS * EIGHTS; /* that a lane holds */
const uint PAIRS = HEADS * ROWS, SHARERS = LANES / PAIRS, HEAD_LANES = LANES / HEADS;

/* In one turn the threads fetch so many rows. */
const uint LINES = THREADS / HEAD_EIGHTS, CHUNK = TURNS * LINES;

/* The first four values of each eight of a row, then the last four of each. */
shared vec4 chunk[CHUNK][2][HEAD_EIGHTS];
shared address listed[THREADS];
shared vec2 cosines_and_sines[RQ_ROPE_DIM / 2];

#define LANE (gl_SubgroupInvocationID % LANES) /* the compiler then knows its range */
#define FIRST_HEAD ((gl_WorkGroupID.x * SUBGROUPS + gl_SubgroupID) * HEADS)
#define OWN_HEAD (LANE / HEAD_LANES)
#define OWN_ROW (LANE / SHARERS % ROWS)
#define OWN_LINE (THREAD / HEAD_EIGHTS)
#define OWN_EIGHT (THREAD % HEAD_EIGHTS)

rq_vk_place place;
eight queries[HEADS * EIGHTS], sums[HEADS * EIGHTS];
stored_eight fetched[TURNS];
float factor, largest, total; /* of OWN_HEAD's logits; the total is of the lane's own rows */

/* Spare ones repeat the last. */
uint head_at(uint h)
{
    return min(FIRST_HEAD + (h ^ OWN_HEAD), args.heads - 1);
}

/* Only a lane's last eight values can be among those that rotate. */
uint first_of(uint i)
{
    return 8 * (i * LANES + LANE);
}

/* Of the lane's last eight values. */
eight own_rotation()
{
    const uint i = LANE % ROTATED_EIGHTS * 4;
    if (LANE < LANES - ROTATED_EIGHTS)
        return NO_ROTATION;
    return eight(cosines_and_sines[i], cosines_and_sines[i + 1], cosines_and_sines[i + 2],
                 cosines_and_sines[i + 3]);
}

/* The sum over all lanes of their terms for the lane's own pair. */
float add_up(float terms[PAIRS])
{
    UNROLLED (uint n = PAIRS / 2; n > 0; n /= 2)
        UNROLLED (uint i = 0; i < PAIRS / 2; i++)
            if (i < n)
                terms[i] += subgroupShuffleXor(terms[i + n], n * SHARERS);
    UNROLLED (uint bit = 1; bit < SHARERS; bit *= 2)
        terms[0] += subgroupShuffleXor(terms[0], bit);
    return terms[0];
}

/* What the lanes of that pair have as `own`. */
float of_pair(float own, uint pair)
{
    return pair == 0 ? own : subgroupShuffleXor(own, pair * SHARERS);
}

/* The sink is a logit with no value. The first split counts its weight. */
void start_heads(eight rotation)
{
    float squares[PAIRS];
    UNROLLED (uint h = 0; h < HEADS; h++) {
        float sum = 0;
        UNROLLED (uint i = 0; i < EIGHTS; i++) {
            const eight x = load(head_of(args.queries, ROW, head_at(h)), first_of(i));
            sum = add_dot(sum, x, x);
            queries[h * EIGHTS + i] = i == EIGHTS - 1 ? rotate(x, rotation, 1) : x;
            sums[h * EIGHTS + i] = ZEROS;
        }
        UNROLLED (uint r = 0; r < ROWS; r++)
            squares[h * ROWS + r] = sum;
    }
    const float norm = inversesqrt(add_up(squares) / RQ_HEAD_DIM + args.eps);
    factor = (args.normalises != 0 ? norm : 1) / sqrt(float(RQ_HEAD_DIM));
    largest = Floats(args.sinks).at[head_at(0)];
    total = SPLIT == 0 && OWN_ROW == 0 ? 1 : 0;
}

/* `listed` starts at row `first`. Past the end the last row is read again, and given no weight. */
void fetch_chunk(uint first, uint at, uint end)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint held = min(at + turn * LINES + OWN_LINE, end - 1);
        fetched[turn] =
            fetch_attended(listed[held - first], 8 * OWN_EIGHT, held >= place.window_count);
    }
}

void fill_chunk(uint at, uint end)
{
    UNROLLED (uint turn = 0; turn < TURNS; turn++) {
        const uint line = turn * LINES + OWN_LINE, held = min(at + line, end - 1);
        const eight x = widen_attended(fetched[turn], 8 * OWN_EIGHT, held >= place.window_count);
        chunk[line][0][OWN_EIGHT] = x[0];
        chunk[line][1][OWN_EIGHT] = x[1];
    }
}

/* Each pair's product is summed as its even values and its odd ones, which lie in different banks
 * of registers. */
float own_logit(eight values[VALUES])
{
    vec2 halves[PAIRS];
    UNROLLED (uint pair = 0; pair < PAIRS; pair++)
        halves[pair] = vec2(0);
    UNROLLED (uint i = 0; i < 8 * EIGHTS; i++) {
        UNROLLED (uint j = 0; j < PAIRS; j++) {
            const uint h = j % HEADS, r = j / HEADS;
            halves[h * ROWS + r][i % 2] =
                fma(queries[h * EIGHTS + i / 8][i / 4 % 2][i % 4],
                    values[r * EIGHTS + i / 8][i / 4 % 2][i % 4], halves[h * ROWS + r][i % 2]);
        }
    }
    float terms[PAIRS];
    UNROLLED (uint pair = 0; pair < PAIRS; pair++)
        terms[pair] = halves[pair].x + halves[pair].y;
    return add_up(terms) * factor;
}

/* It seldom changes anything, but around a branch compilers copy all the sums. */
void raise_largest(float logit)
{
    float most = max(largest, logit);
    UNROLLED (uint r = 1; r < ROWS; r *= 2)
        most = max(most, of_pair(most, r));
    const float shrink = exp(largest - most);
    largest = most;
    total *= shrink;
    UNROLLED (uint h = 0; h < HEADS; h++) {
        const float by = of_pair(shrink, h * ROWS);
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            sums[h * EIGHTS + i] *= by;
    }
}

/* Up to `count` of the chunk's rows, from that line on. A row is both key and value. */
void add_rows(uint line, uint count)
{
    eight values[VALUES];
    UNROLLED (uint i = 0; i < VALUES; i++) {
        const uint held = line + (i / EIGHTS ^ OWN_ROW), at = i % EIGHTS * LANES + LANE;
        values[i] = eight(chunk[held][0][at], chunk[held][1][at]);
    }
    const float logit = own_logit(values);
    raise_largest(logit);
    const float own = exp(logit - largest) * float(OWN_ROW < count);
    total += own;
    UNROLLED (uint pair = 0; pair < PAIRS; pair++) {
        const float weight = of_pair(own, pair);
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            sums[pair / ROWS * EIGHTS + i] += values[pair % ROWS * EIGHTS + i] * weight;
    }
}

void end_heads(eight rotation)
{
    const bool whole = args.splits == 1;
    UNROLLED (uint r = 1; r < ROWS; r *= 2)
        total += of_pair(total, r);
    UNROLLED (uint h = 0; h < HEADS; h++) {
        const float unit = of_pair(whole ? 1 / total : 1, h * ROWS);
        const address to =
            whole ? head_of(args.to, ROW, head_at(h)) : part_of(ROW, head_at(h), SPLIT);
        if (FIRST_HEAD + (h ^ OWN_HEAD) < args.heads) {
            UNROLLED (uint i = 0; i < EIGHTS; i++) {
                const eight sum = sums[h * EIGHTS + i] * unit;
                store(to, first_of(i), i == EIGHTS - 1 ? rotate(sum, rotation, -1) : sum);
            }
            if (!whole && h == 0 && LANE % HEAD_LANES == 0)
                Vectors(to).at[RQ_HEAD_DIM / 4] = vec4(largest, total, 0, 0);
        }
    }
}

void main()
{
    place = Places(args.layer.places).at[ROW];
    const uint start = SPLIT * rows_a_split(place);
    const uint end = min(start + rows_a_split(place), attended_rows(place));
    if (start >= end)
        return;
    if (THREAD < RQ_ROPE_DIM / 2) {
        precise const float angle = place.position * Floats(args.layer.rates).at[THREAD];
        cosines_and_sines[THREAD] = cos_and_sin(angle);
    }
    barrier();
    start_heads(own_rotation());

    /* To find a row takes up to two reads, so each thread finds one. */
    ROLLED (uint first = start; first < end; first += THREADS) {
        const uint last = min(first + THREADS, end);
        barrier(); /* all are done with the last list */
        listed[THREAD] = find_row(place, min(first + THREAD, end - 1));
        barrier();
        fetch_chunk(first, first, last);
        ROLLED (uint at = first; at < last; at += CHUNK) {
            barrier(); /* and with the last chunk */
            fill_chunk(at, last);
            barrier();
            fetch_chunk(first, at + CHUNK, last); /* the next arrives during the sums */
            const uint count = FIRST_HEAD < args.heads ? min(CHUNK, last - at) : 0;
            ROLLED (uint line = 0; line < count; line += ROWS)
                add_rows(line, count - line);
        }
    }

    end_heads(own_rotation());
}
