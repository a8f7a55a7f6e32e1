/* The indexer: scores every compressed row that a token sees, or those among its candidates, and
 * keeps the best top_k. */
#include "backend/cpu/rank.h"
#include "backend/cpu/state.h"

enum { SHEETS_AN_ITEM = 4 };

/* The rows of the batch that are scored together. */
typedef struct {
    const rq_cpu_op *op;
    int rows[RQ_SCORED_ROWS];
    int count;
} wave;

static const rq_cpu_place *place_of(const wave *w, size_t member)
{
    return &w->op->cpu->places[w->rows[member]];
}

static rq_index_query *queries_of(const wave *w, size_t member)
{
    return w->op->cpu->index_queries + member * w->op->cpu->shape.index_heads;
}

static float *scores_of(const wave *w, size_t member)
{
    return w->op->cpu->scores + member * w->op->cpu->score_stride;
}

static void round_queries(void *context, size_t member, int worker)
{
    (void)worker;
    const wave *w = context;
    const int heads = w->op->cpu->shape.index_heads;
    const float *queries = rq_op_row(w->op, RQ_ACT_INDEX_QUERIES, w->rows[member]);
    const float *weights = rq_op_row(w->op, RQ_ACT_INDEX_WEIGHTS, w->rows[member]);
    const rq_rotation rotation = rq_rotation_at(w->op->plan, place_of(w, member)->position);
    rq_cpu_expect_finite(w->op, queries, heads * RQ_INDEX_DIM);
    rq_cpu_expect_finite(w->op, weights, heads);
    for (int h = 0; h < heads; h++) {
        float values[RQ_INDEX_DIM];
        memcpy(values, &queries[h * RQ_INDEX_DIM], sizeof values);
        rq_rotate(values, RQ_INDEX_DIM, &rotation);
        if (w->op->plan->hadamard)
            rq_hadamard(values);
        rq_index_query_encode(&queries_of(w, member)[h], values,
                              weights[h] / sqrtf((float)(RQ_INDEX_DIM * heads)));
    }
}

static int scored_sheets(const wave *w, size_t member)
{
    return RQ_CEIL_DIV(rq_scored_rows(w->op->plan, place_of(w, member)->position),
                       RQ_INDEX_PAGE_ROWS);
}

/* The compressed row that comes `at`-th among a member's candidates. */
static int candidate_row(const wave *w, size_t member, int at)
{
    const int32_t *blocks = rq_op_row(w->op, RQ_ACT_CANDIDATES, w->rows[member]);
    const int block = RQ_MIN(at / RQ_CANDIDATE_ROWS, w->op->plan->candidate_blocks - 1);
    return blocks[block] * RQ_CANDIDATE_ROWS + at % RQ_CANDIDATE_ROWS;
}

/* Makes a sheet of the candidates from the `first` on, and returns it. */
static const uint8_t *gather_candidates(uint8_t *out, const wave *w, size_t member, int first)
{
    for (int to = 0; to < RQ_INDEX_PAGE_ROWS; to += RQ_CANDIDATE_ROWS) {
        const int row = candidate_row(w, member, first + to), from = row % RQ_INDEX_PAGE_ROWS;
        const uint8_t *sheet = rq_index_sheet(w->op, place_of(w, member)->span, row);
        memcpy(out + to * RQ_INDEX_CODE_BYTES, sheet + from * RQ_INDEX_CODE_BYTES,
               (size_t)RQ_CANDIDATE_ROWS * RQ_INDEX_CODE_BYTES);
        memcpy(out + RQ_INDEX_SCALES_AT + to * RQ_INDEX_SCALE_BYTES,
               sheet + RQ_INDEX_SCALES_AT + from * RQ_INDEX_SCALE_BYTES,
               (size_t)RQ_CANDIDATE_ROWS * RQ_INDEX_SCALE_BYTES);
    }
    return out;
}

/* Neighbouring items read the same sheets. A last sheet is scored whole, and the excess ignored. */
static void score_sheets(void *context, size_t item, int worker)
{
    (void)worker;
    const wave *w = context;
    const rq_cpu *cpu = w->op->cpu;
    const size_t member = item % w->count;
    const int first = (int)(item / w->count) * SHEETS_AN_ITEM;
    const int end = RQ_MIN(first + SHEETS_AN_ITEM, scored_sheets(w, member));
    const rq_cpu_place *place = place_of(w, member);
    _Alignas(RQ_LINE) uint8_t gathered[RQ_INDEX_PAGE_BYTES];
    for (int i = first; i < end; i++) {
        const int row = i * RQ_INDEX_PAGE_ROWS;
        const uint8_t *sheet = rq_scores_candidates(w->op->plan, place->position)
                                   ? gather_candidates(gathered, w, member, row)
                                   : rq_index_sheet(w->op, place->span, row);
        cpu->team.kernels.score(scores_of(w, member) + row, sheet, queries_of(w, member),
                                cpu->shape.index_heads);
    }
}

/* A block's score is its best row's, and the newest is always taken. It overwrites the scores. */
static void choose_candidates(const wave *w, size_t member, int rows)
{
    float *scores = scores_of(w, member);
    const int newest = (rows - 1) / RQ_CANDIDATE_ROWS;
    for (int block = 0; block < newest; block++) {
        float best = -INFINITY;
        for (int i = 0; i < RQ_CANDIDATE_ROWS; i++)
            best = RQ_MAX(best, scores[block * RQ_CANDIDATE_ROWS + i]);
        scores[block] = best;
    }
    int32_t *blocks = rq_op_row(w->op, RQ_ACT_CANDIDATES, w->rows[member]);
    const int others = w->op->plan->candidate_blocks - 1;
    rq_top_indices(blocks, scores, newest, others);
    blocks[others] = newest;
}

static void choose_rows(void *context, size_t member, int worker)
{
    (void)worker;
    const wave *w = context;
    const rq_layer_plan *plan = w->op->plan;
    const int position = place_of(w, member)->position, rows = rq_scored_rows(plan, position);
    int32_t *selection = rq_op_row(w->op, RQ_ACT_SELECTION, w->rows[member]);
    rq_top_indices(selection, scores_of(w, member), rows, plan->top_k);
    if (rq_scores_candidates(plan, position))
        for (int i = 0; i < plan->top_k; i++)
            selection[i] = candidate_row(w, member, selection[i]);
    else if (rq_must_prune(plan, position))
        choose_candidates(w, member, rows);
}

static void run_wave(wave *w)
{
    rq_team *team = &w->op->cpu->team;
    int most_sheets = 0;
    for (int member = 0; member < w->count; member++) {
        const int sheets = scored_sheets(w, member);
        most_sheets = RQ_MAX(most_sheets, sheets);
        team->bytes += (double)sheets * RQ_INDEX_PAGE_BYTES;
        team->flops +=
            2.0 * sheets * RQ_INDEX_PAGE_ROWS * RQ_INDEX_DIM * w->op->cpu->shape.index_heads;
    }
    rq_pool_for(team->pool, w->count, round_queries, w);
    rq_pool_for(team->pool, (size_t)w->count * RQ_CEIL_DIV(most_sheets, SHEETS_AN_ITEM),
                score_sheets, w);
    rq_pool_for(team->pool, w->count, choose_rows, w);
    w->count = 0;
}

void rq_cpu_select(rq_cpu_op *op, const rq_select_args *args)
{
    (void)args;
    wave w = {.op = op};
    for (int row = 0; row < op->cpu->rows; row++) {
        if (rq_must_select(op->plan, op->cpu->places[row].position))
            w.rows[w.count++] = row;
        if (w.count == RQ_SCORED_ROWS)
            run_wave(&w);
    }
    run_wave(&w);
}
