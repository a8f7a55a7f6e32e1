#version 460
/* The product for decode. A *team* of threads takes a few rows of the matrix and up to TOKENS
 * slots, and shares out the columns. A thread keeps its inputs while it goes down the rows.
 *
 * A team's size follows from the matrix's shape, and nothing else changes the order of a sum. So a
 * slot's bits do not depend on the other slots.
 *
 * The loop over rows stays a loop: a stage lasts microseconds, and fetches its code anew. */
#include "lib/common.glsl"
#include "lib/product.glsl"

layout(constant_id = 5) const uint TOKENS = 1; /* 1 for routed experts */
layout(constant_id = 6) const uint TEAM = 64;
layout(constant_id = 7) const uint ROWS = 4; /* of a team */
layout(constant_id = 8) const uint RUNS = 1; /* of a row, that a thread has at once */
layout(constant_id = 9) const bool NORMALISES = false;
const uint TEAMS = THREADS / TEAM, MATRICES = GATED ? 2 : 1;
const uint SHARERS = 8; /* lanes that add up one result */

/* A line for each matrix, slot and row, with a term from each thread of the team. The spare
 * columns spread the lines over the banks. */
const uint RESULTS = TOKENS * TEAMS * ROWS, STRIDE = TEAM + SHARERS;
const uint SQUARES = MATRICES * RESULTS; /* then, for a norm, a line for each slot and team */
shared float terms[(SQUARES + (NORMALISES ? TOKENS * TEAMS : 0)) * STRIDE];

#define FIRST_ROW (gl_WorkGroupID.x * TEAMS * ROWS)
#define FIRST_SLOT (gl_WorkGroupID.y * TOKENS)
#define TEAM_ROW (TEAMS > 1 ? THREAD / TEAM * ROWS : 0)
#define MEMBER (THREAD % TEAM)

uint runs[RUNS];
eight inputs[TOKENS * RUNS * 2];
stored_run fetched[MATRICES * RUNS];

/* Past the row's end the last run is read again, and counts for nothing. */
bool counts(uint first_run, uint i)
{
    return first_run + i * TEAM + MEMBER < args.cols / RUN;
}

void take_inputs()
{
    UNROLLED (uint t = 0; t < TOKENS; t++) {
        const address from = input_of(min(FIRST_SLOT + t, args.slots - 1),
                                      min(FIRST_ROW + TEAM_ROW, args.rows - 1), 4);
        UNROLLED (uint i = 0; i < 2 * RUNS; i++)
            inputs[2 * RUNS * t + i] = load(from, RUN * runs[i / 2] + 8 * (i % 2));
    }
}

/* The inputs take the norm's weights now, and the results its factor at the end. */
void start_norm(uint first_run)
{
    UNROLLED (uint t = 0; t < TOKENS; t++) {
        const uint at = (SQUARES + t * TEAMS + THREAD / TEAM) * STRIDE + MEMBER;
        float squares = first_run != 0 ? terms[at] : 0;
        UNROLLED (uint i = 0; i < 2 * RUNS; i++) {
            const eight x = inputs[2 * RUNS * t + i];
            const eight norm = load(args.norm, RUN * runs[i / 2] + 8 * (i % 2));
            squares = counts(first_run, i / 2) ? add_dot(squares, x, x) : squares;
            precise const eight weighted = eight(x[0] * norm[0], x[1] * norm[1]);
            inputs[2 * RUNS * t + i] = weighted;
        }
        terms[at] = squares;
    }
}

void fetch_row(uint row)
{
    UNROLLED (uint i = 0; i < MATRICES * RUNS; i++)
        fetched[i] = fetch_weights(i >= RUNS, FIRST_ROW + TEAM_ROW + row, runs[i % RUNS]);
}

/* For each slot, adds the product of the thread's run number `i` to its sum. */
void add_run(inout float sums[TOKENS], int type, stored_run x, uint i, bool counted)
{
    const eight low = widen_run(type, x, 0, args.books), high = widen_run(type, x, 1, args.books);
    const float scale = counted ? scale_of(type, x) : 0;
    UNROLLED (uint t = 0; t < TOKENS; t++) {
        const uint at = 2 * (RUNS * t + i);
        precise const float sum =
            fma(add_dot(add_dot(0, low, inputs[at]), high, inputs[at + 1]), scale, sums[t]);
        sums[t] = sum;
    }
}

uint term_at(uint matrix, uint token, uint row)
{
    return (matrix * RESULTS + token * TEAMS * ROWS + TEAM_ROW + row) * STRIDE + MEMBER;
}

void add_row(uint first_run, uint row)
{
    stored_run held[MATRICES * RUNS];
    UNROLLED (uint i = 0; i < MATRICES * RUNS; i++)
        held[i] = fetched[i];
    fetch_row(min(row + 1, ROWS - 1)); /* the next arrives during the sums */
    UNROLLED (uint matrix = 0; matrix < MATRICES; matrix++) {
        float sums[TOKENS];
        UNROLLED (uint t = 0; t < TOKENS; t++)
            sums[t] = first_run != 0 ? terms[term_at(matrix, t, row)] : 0;
        UNROLLED (uint i = 0; i < RUNS; i++)
            add_run(sums, matrix != 0 ? UP_TYPE : TYPE, held[matrix * RUNS + i], i,
                    counts(first_run, i));
        UNROLLED (uint t = 0; t < TOKENS; t++)
            terms[term_at(matrix, t, row)] = sums[t];
    }
}

float total(uint line)
{
    precise float sum = 0;
    UNROLLED (uint i = 0; i < TEAM; i += SHARERS)
        sum += terms[line * STRIDE + i + THREAD % SHARERS];
    UNROLLED (uint bit = 1; bit < SHARERS; bit *= 2)
        sum += subgroupShuffleXor(sum, bit);
    return sum;
}

void main()
{
    if (args.picks != 0)
        take_matrices_of(Ints(args.picks).at[FIRST_SLOT]);
    else
        take_dense_matrices();
    take_book(args.books);
    const uint rows = min(ROWS, args.rows - FIRST_ROW); /* no constant, or the loop is unrolled */
    ROLLED (uint first_run = 0; first_run < args.cols / RUN; first_run += RUNS * TEAM) {
        UNROLLED (uint i = 0; i < RUNS; i++)
            runs[i] = min(first_run + i * TEAM + MEMBER, args.cols / RUN - 1);
        fetch_row(0);
        take_inputs();
        if (NORMALISES)
            start_norm(first_run);
        ROLLED (uint row = 0; row < rows; row++)
            add_row(first_run, row);
    }
    barrier();

    ROLLED (uint first = 0; first < RESULTS; first += THREADS / SHARERS) {
        const uint own = first + THREAD / SHARERS, result = min(own, RESULTS - 1);
        const uint slot = FIRST_SLOT + result / (TEAMS * ROWS);
        precise float sum = total(result);
        if (NORMALISES)
            sum *= inversesqrt(total(SQUARES + result / ROWS) / args.cols + args.limit_or_eps);
        const float up_sum = GATED ? total(RESULTS + result) : 0;
        if (THREAD % SHARERS == 0 && own == result && slot < args.slots)
            put_result(slot, FIRST_ROW + result % (TEAMS * ROWS), sum, up_sum);
    }
}
