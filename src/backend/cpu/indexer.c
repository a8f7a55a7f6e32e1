/* The indexer: scores every compressed row that a token sees, and keeps the best top_k. */
#include "backend/cpu/rank.h"
#include "backend/cpu/state.h"

enum { PAGES_AN_ITEM = 4 };

/* The rows of the batch that are scored together. */
typedef struct {
    const rq_step *step;
    int rows[RQ_SCORED_ROWS];
    int count;
} wave;

static const rq_place *place_of(const wave *w, size_t member)
{
    return &w->step->cpu->places[w->rows[member]];
}

static rq_index_query *queries_of(const wave *w, size_t member)
{
    return w->step->cpu->index_queries + member * w->step->cpu->shape.index_heads;
}

static float *scores_of(const wave *w, size_t member)
{
    return w->step->cpu->scores + member * w->step->cpu->score_stride;
}

static void round_queries(void *context, size_t member, int worker)
{
    (void)worker;
    const wave *w = context;
    const int heads = w->step->cpu->shape.index_heads;
    const float *queries = rq_step_row(w->step, RQ_ACT_INDEX_QUERIES, w->rows[member]);
    const float *weights = rq_step_row(w->step, RQ_ACT_INDEX_WEIGHTS, w->rows[member]);
    const rq_rotation rotation = rq_rotation_at(w->step->weights, place_of(w, member)->position);
    rq_cpu_expect_finite(w->step->cpu, queries, heads * RQ_INDEX_DIM);
    rq_cpu_expect_finite(w->step->cpu, weights, heads);
    for (int h = 0; h < heads; h++) {
        float values[RQ_INDEX_DIM];
        memcpy(values, &queries[h * RQ_INDEX_DIM], sizeof values);
        rq_rotate(values, RQ_INDEX_DIM, &rotation);
        rq_index_query_encode(&queries_of(w, member)[h], values,
                              weights[h] / sqrtf((float)(RQ_INDEX_DIM * heads)));
    }
}

static int visible_pages(const wave *w, size_t member)
{
    return RQ_CEIL_DIV(rq_visible_rows(w->step, place_of(w, member)->position), RQ_INDEX_PAGE_ROWS);
}

/* Neighbouring items read the same pages. A last page is scored whole, and the excess ignored. */
static void score_pages(void *context, size_t item, int worker)
{
    (void)worker;
    const wave *w = context;
    const rq_cpu *cpu = w->step->cpu;
    const size_t member = item % w->count;
    const int first = (int)(item / w->count) * PAGES_AN_ITEM;
    const int end = RQ_MIN(first + PAGES_AN_ITEM, visible_pages(w, member));
    for (int i = first; i < end; i++) {
        const uint8_t *page = rq_page_at(cpu, place_of(w, member)->span, i * RQ_PAGE_TOKENS);
        cpu->team.kernels.score(scores_of(w, member) + i * RQ_INDEX_PAGE_ROWS,
                                page + w->step->cache->index_rows, queries_of(w, member),
                                cpu->shape.index_heads);
    }
}

static void choose_rows(void *context, size_t member, int worker)
{
    (void)worker;
    const wave *w = context;
    rq_top_indices(rq_step_row(w->step, RQ_ACT_SELECTION, w->rows[member]), scores_of(w, member),
                   rq_visible_rows(w->step, place_of(w, member)->position),
                   w->step->cpu->shape.top_k);
}

static void run_wave(wave *w)
{
    rq_team *team = &w->step->cpu->team;
    int most_pages = 0;
    for (int member = 0; member < w->count; member++) {
        const int pages = visible_pages(w, member);
        most_pages = RQ_MAX(most_pages, pages);
        team->bytes += (double)pages * RQ_INDEX_PAGE_BYTES;
        team->flops +=
            2.0 * pages * RQ_INDEX_PAGE_ROWS * RQ_INDEX_DIM * w->step->cpu->shape.index_heads;
    }
    rq_pool_for(team->pool, w->count, round_queries, w);
    rq_pool_for(team->pool, (size_t)w->count * RQ_CEIL_DIV(most_pages, PAGES_AN_ITEM), score_pages,
                w);
    rq_pool_for(team->pool, w->count, choose_rows, w);
    w->count = 0;
}

void rq_cpu_select(rq_step *step)
{
    wave w = {.step = step};
    for (int row = 0; row < step->cpu->rows; row++) {
        if (rq_must_select(step, step->cpu->places[row].position))
            w.rows[w.count++] = row;
        if (w.count == RQ_SCORED_ROWS)
            run_wave(&w);
    }
    run_wave(&w);
}
