#version 460
/* In decode, sum.comp, write_back.comp and the mixer's product as one stage. Workgroup (x, y) takes
 * one *part* of the columns of token y, in all four streams, and leaves its terms of the product
 * for blend.comp to add up. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"
#include "lib/weights.glsl"

ARGUMENTS(rq_vk_mix);

/* A part is so many eights. Each has several threads, which share out the matrix's rows. */
const uint ACROSS = RQ_VK_MIX_COLUMNS / 8, EIGHTS = RQ_STREAMS * ACROSS;
const uint SHARERS = RQ_VK_THREADS / EIGHTS, OWN_ROWS = RQ_CONTROLS / SHARERS;

shared float before[RQ_VK_THREADS], addends[RQ_VK_THREADS], values[RQ_VK_THREADS];
shared float terms[RQ_CONTROLS + 1][EIGHTS + 1]; /* the last row is of the squares */

#define ROW gl_WorkGroupID.y
#define FIRST_COLUMN (gl_WorkGroupID.x * RQ_VK_MIX_COLUMNS)
#define OWN (THREAD % EIGHTS)

/* The threads of the four streams share out the routed experts. The first also has OUTPUT. */
float share_of_output(uint stream, uint column)
{
    const rq_vk_sum experts = args.sum;
    float sum = stream == 0 ? Floats(row_of(args.back.from, ROW, args.back.width)).at[column] : 0;
    if (experts.outputs == 0)
        return sum;
    UNROLLED (uint i = 0; i < RQ_MAX_EXPERTS_USED; i += RQ_STREAMS) {
        const uint slot = ROW * experts.used + min(i + stream, experts.used - 1);
        const float weight = Floats(experts.weights).at[slot] * float(i + stream < experts.used);
        sum += Floats(row_of(experts.outputs, slot, experts.width)).at[column] * weight;
    }
    return sum;
}

/* Each thread has one value of one stream, and returns what it has become. */
float update_stream()
{
    const uint stream = THREAD / RQ_VK_MIX_COLUMNS, across = THREAD % RQ_VK_MIX_COLUMNS;
    const uint column = FIRST_COLUMN + across;
    Floats own = Floats(row_of(args.back.streams, ROW * RQ_STREAMS + stream, args.back.width));
    const float old = own.at[column];
    if (args.back.from == 0)
        return old;
    Floats stirring = Floats(row_of(args.back.stirring, ROW, RQ_VK_STIRRING));
    const float post = stirring.at[RQ_STREAMS * RQ_STREAMS + stream];
    vec4 comb;
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++)
        comb[from] = stirring.at[RQ_STREAMS * from + stream];
    addends[THREAD] = share_of_output(stream, column);
    before[THREAD] = old;
    barrier();

    float added = 0, stirred = 0;
    UNROLLED (uint from = 0; from < RQ_STREAMS; from++) {
        added += addends[from * RQ_VK_MIX_COLUMNS + across];
        stirred += before[from * RQ_VK_MIX_COLUMNS + across] * comb[from];
    }
    const float value = added * post + stirred;
    own.at[column] = value;
    return value;
}

void main()
{
    const uint first_row = THREAD / EIGHTS * OWN_ROWS, cols = RQ_STREAMS * args.back.width;
    take_book(args.books);
    const uint col = OWN / ACROSS * args.back.width + FIRST_COLUMN + 8 * (OWN % ACROSS);
    stored_run weights[OWN_ROWS];
    UNROLLED (uint r = 0; r < OWN_ROWS; r++)
        weights[r] =
            fetch_run(TYPE, args.weights, min(first_row + r, args.rows - 1), col / RUN, cols);
    values[THREAD] = update_stream();
    barrier();

    eight x;
    UNROLLED (uint i = 0; i < 8; i++)
        x[i / 4][i % 4] = values[8 * OWN + i];
    UNROLLED (uint r = 0; r < OWN_ROWS; r++)
        terms[first_row + r][OWN] =
            add_dot(0, widen_run(TYPE, weights[r], OWN % 2, args.books), x) *
            scale_of(TYPE, weights[r]);
    if (THREAD < EIGHTS)
        terms[RQ_CONTROLS][OWN] = add_dot(0, x, x);
    barrier();

    /* So many neighbouring lanes add up one term. */
    const uint ADDERS = RQ_VK_THREADS / RQ_VK_MIX_TERMS, term = THREAD / ADDERS;
    float sum = 0;
    UNROLLED (uint i = 0; i < EIGHTS; i += ADDERS)
        sum += terms[min(term, RQ_CONTROLS)][i + THREAD % ADDERS];
    UNROLLED (uint bit = 1; bit < ADDERS; bit *= 2)
        sum += subgroupShuffleXor(sum, bit);
    const uint part = ROW * gl_NumWorkGroups.x + gl_WorkGroupID.x;
    if (THREAD % ADDERS == 0)
        Floats(row_of(args.terms, part, RQ_VK_MIX_TERMS)).at[term] = sum;
}
