#version 460
/* Attention, with a running softmax. Workgroup (x, y, z) goes over split y of the rows of token z,
 * and widens a *chunk* of them at a time into shared memory. A subgroup takes a few heads, and its
 * lanes share out the 512 values. It finishes its heads if there is only one split, and otherwise
 * leaves parts for merge.comp. */
#include "lib/common.glsl"
#include "lib/attention.glsl"

layout(constant_id = 5) const uint HEADS = 1; /* of a subgroup */
layout(constant_id = 6) const uint ROWS = 2;  /* that it weighs at once */
const uint EIGHTS = HEAD_EIGHTS / LANES;

/* In one turn the threads fetch so many rows. */
const uint LINES = THREADS / HEAD_EIGHTS, TURNS = ROWS, CHUNK = TURNS * LINES;

/* The first four values of each eight of a row, then the last four of each. */
shared vec4 chunk[CHUNK][2][HEAD_EIGHTS];
shared address listed[THREADS];
shared vec2 cosines_and_sines[RQ_ROPE_DIM / 2];

#define LANE (gl_SubgroupInvocationID % LANES) /* the compiler then knows its range */
#define FIRST_HEAD ((gl_WorkGroupID.x * SUBGROUPS + gl_SubgroupID) * HEADS)
#define OWN_LINE (THREAD / HEAD_EIGHTS)
#define OWN_EIGHT (THREAD % HEAD_EIGHTS)

rq_vk_place place;
eight queries[HEADS * EIGHTS], sums[HEADS * EIGHTS];
stored_eight fetched[TURNS];
float largest[HEADS], total[HEADS];

/* Spare ones repeat the last. */
uint head_at(uint h)
{
    return min(FIRST_HEAD + h, args.heads - 1);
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

/* The sink is a logit with no value. The first split counts its weight. */
void start_head(uint h, eight rotation)
{
    float squares = 0;
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        const eight x = load(head_of(args.queries, ROW, head_at(h)), first_of(i));
        squares = add_dot(squares, x, x);
        queries[h * EIGHTS + i] = i == EIGHTS - 1 ? rotate(x, rotation, 1) : x;
        sums[h * EIGHTS + i] = ZEROS;
    }
    const float norm = inversesqrt(subgroupAdd(squares) / RQ_HEAD_DIM + args.eps);
    UNROLLED (uint i = 0; i < EIGHTS; i++)
        queries[h * EIGHTS + i] *= (args.normalises != 0 ? norm : 1) / sqrt(float(RQ_HEAD_DIM));
    largest[h] = Floats(args.sinks).at[head_at(h)];
    total[h] = SPLIT == 0 ? 1 : 0;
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

/* Up to `count` of the chunk's rows, from that line on. A row is both key and value. */
void add_rows(uint line, uint count)
{
    eight values[ROWS * EIGHTS];
    UNROLLED (uint i = 0; i < ROWS * EIGHTS; i++)
        values[i] = eight(chunk[line + i / EIGHTS][0][i % EIGHTS * LANES + LANE],
                          chunk[line + i / EIGHTS][1][i % EIGHTS * LANES + LANE]);
    float logits[HEADS * ROWS], most[HEADS];
    bool grown = false;
    UNROLLED (uint h = 0; h < HEADS; h++) {
        most[h] = largest[h];
        UNROLLED (uint r = 0; r < ROWS; r++) {
            float logit = 0;
            UNROLLED (uint i = 0; i < EIGHTS; i++)
                logit = add_dot(logit, queries[h * EIGHTS + i], values[r * EIGHTS + i]);
            logits[h * ROWS + r] = subgroupAdd(logit);
            most[h] = max(most[h], logits[h * ROWS + r]);
        }
        grown = grown || most[h] > largest[h];
    }
    if (grown) {
        UNROLLED (uint h = 0; h < HEADS; h++) {
            const float shrink = exp(largest[h] - most[h]);
            largest[h] = most[h];
            total[h] *= shrink;
            UNROLLED (uint i = 0; i < EIGHTS; i++)
                sums[h * EIGHTS + i] *= shrink;
        }
    }
    UNROLLED (uint j = 0; j < HEADS * ROWS; j++) {
        const uint h = j / ROWS, r = j % ROWS;
        const float weight = exp(logits[j] - largest[h]) * float(r < count);
        total[h] += weight;
        UNROLLED (uint i = 0; i < EIGHTS; i++)
            sums[h * EIGHTS + i] += values[r * EIGHTS + i] * weight;
    }
}

void end_head(uint h, eight rotation)
{
    const bool whole = args.splits == 1;
    const address to = whole ? head_of(args.to, ROW, head_at(h)) : part_of(ROW, head_at(h), SPLIT);
    UNROLLED (uint i = 0; i < EIGHTS; i++) {
        const eight sum = sums[h * EIGHTS + i] * (whole ? 1 / total[h] : 1);
        store(to, first_of(i), i == EIGHTS - 1 ? rotate(sum, rotation, -1) : sum);
    }
    if (!whole && LANE == 0)
        Vectors(to).at[RQ_HEAD_DIM / 4] = vec4(largest[h], total[h], 0, 0);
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
    UNROLLED (uint h = 0; h < HEADS; h++)
        start_head(h, own_rotation());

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

    UNROLLED (uint h = 0; h < HEADS; h++)
        if (FIRST_HEAD + h < args.heads)
            end_head(h, own_rotation());
}
