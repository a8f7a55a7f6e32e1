/* The indexer, and attention over the window and the compressed rows. */
#include "backend/vulkan/state.h"

enum {
    SCORING_GROUPS = 2048,      /* workgroups that fill any GPU */
    LEAST_SCORING_GROUPS = 8,   /* for one token */
    ATTENDED_A_STAGE = 1 << 22, /* rows, summed over tokens: well under a second's work */
};

/* For a profile. */
static double sum_over_batch(const rq_vk *vk, const rq_layer_plan *plan,
                             int (*rows)(const rq_layer_plan *, int))
{
    double sum = 0;
    for (const rq_span *span = vk->batch.spans; span < vk->batch.spans + vk->batch.span_count;
         span++)
        for (int i = 0; i < span->rows; i++)
            sum += rows(plan, span->position + i);
    return sum;
}

/* Prefill has tokens enough to fill the GPU, so its threads take more work each. */
static void add_scores(rq_vk *vk, const rq_vk_select *select, int rows)
{
    const int lanes = vk->gpu.lanes, own_rows = vk->decoding ? 1 : 4;
    const int threads = RQ_MIN(RQ_VK_THREADS, lanes * (vk->decoding ? 8 : 2));
    const int chunk = vk->gpu.matrix_side ? RQ_VK_ROW_THREADS
                                          : own_rows * lanes / (RQ_INDEX_DIM / RQ_INDEX_BLOCK);
    const int groups =
        RQ_MIN(select->score_width / chunk, RQ_MAX(SCORING_GROUPS / rows, LEAST_SCORING_GROUPS));
    const rq_vk_kernel kernel =
        vk->gpu.matrix_side
            ? (rq_vk_kernel){&rq_vk_block_score_shader, rq_vk_matrix_threads(vk), {0}}
            : (rq_vk_kernel){&rq_vk_score_shader, threads, {own_rows}};
    rq_vk_dispatch(&vk->queue, kernel, (rq_vk_grid){groups, rows, 1}, select, sizeof *select);
}

static void run_wave(rq_vk *vk, const rq_vk_select *select, int rows)
{
    const int query_groups = RQ_CEIL_DIV(select->heads * RQ_INDEX_DIM, 8 * RQ_VK_ROW_THREADS);
    RQ_VK_RUN(vk, queries, RQ_VK_ROW_THREADS, ((rq_vk_grid){query_groups, rows, 1}), *select);
    rq_vk_end_stage(vk);
    add_scores(vk, select, rows);
    rq_vk_end_stage(vk);
    for (int of_blocks = 0; of_blocks <= select->picks_candidates; of_blocks++) {
        const rq_vk_kernel kernel = {&rq_vk_top_k_shader, RQ_VK_THREADS, {of_blocks}};
        rq_vk_dispatch(&vk->queue, kernel, (rq_vk_grid){1, rows, 1}, select, sizeof *select);
    }
    rq_vk_add_held_queries(vk);
    rq_vk_end_stage(vk);
}

void rq_vk_run_select(rq_vk *vk, const rq_select_args *args)
{
    const rq_layer_plan *plan = args->plan;
    const int furthest = vk->recording_key ? vk->options.context - 1 : vk->last_position;
    rq_vk_select select = {
        .layer = rq_vk_layer_of(vk, plan),
        .queries = rq_vk_activation(vk, RQ_ACT_INDEX_QUERIES),
        .weights = rq_vk_activation(vk, RQ_ACT_INDEX_WEIGHTS),
        .rounded = vk->scratch.rounded_queries,
        .scores = vk->scratch.scores,
        .selection = rq_vk_activation(vk, RQ_ACT_SELECTION),
        .candidates = rq_vk_activation(vk, RQ_ACT_CANDIDATES),
        .score_width = RQ_ROUND_UP(rq_visible_rows(plan, furthest), RQ_INDEX_PAGE_ROWS),
        .heads = vk->shape.index_heads,
        .hadamard = plan->hadamard,
        .index_rows = (int)vk->layout[plan->layer].index_rows,
        .candidate_blocks = plan->candidate_blocks,
        .picks_candidates = plan->picks_candidates,
    };
    const int wave = (int)RQ_MIN(vk->scratch.score_count / select.score_width, RQ_VK_WAVE_ROWS);
    for (; select.first_row < vk->batch.rows; select.first_row += wave)
        run_wave(vk, &select, RQ_MIN(wave, vk->batch.rows - select.first_row));

    const double scored = sum_over_batch(vk, plan, rq_scored_rows);
    rq_vk_lap_count(&vk->watch, scored * RQ_INDEX_PAGE_BYTES / RQ_INDEX_PAGE_ROWS,
                    2 * scored * RQ_INDEX_DIM * select.heads);
}

static int window_rows(const rq_layer_plan *plan, int position)
{
    (void)plan;
    return RQ_MIN(position + 1, RQ_WINDOW);
}

/* Also gives the heads that a workgroup takes. Decode gains most from short code. Prefill needs so
 * many registers that its workgroups are halved, so that one can work while another waits. */
static rq_vk_kernel attention_kernel(int *heads, const rq_vk *vk, const rq_layer_plan *plan)
{
    const rq_layer_cache *at = &vk->layout[plan->layer];
    const int window = at->format, compressed = plan->ratio ? at->compressed_format : at->format;
    if (vk->gpu.matrix_side && !vk->decoding) {
        *heads = RQ_VK_BLOCK_HEADS;
        return (rq_vk_kernel){
            &rq_vk_block_attend_shader, rq_vk_matrix_threads(vk), {window, compressed}};
    }
    const int own_heads = RQ_MAX(1, vk->gpu.lanes / (vk->decoding ? 32 : 8));
    const int threads = vk->decoding ? RQ_VK_THREADS : RQ_VK_THREADS / 2;
    const int rows = vk->decoding ? 1 : 2, turns = vk->decoding ? 1 : 4;
    *heads = threads / vk->gpu.lanes * own_heads;
    return (rq_vk_kernel){
        &rq_vk_attend_shader, threads, {window, compressed, own_heads, rows, turns}};
}

/* Prefill has tokens enough to fill the GPU. Decode splits each token's rows too. */
void rq_vk_run_attend(rq_vk *vk, const rq_attend_args *args)
{
    const rq_layer_plan *plan = args->plan;
    const rq_layer_cache *at = &vk->layout[plan->layer];
    rq_vk_attend attend = {
        .layer = rq_vk_layer_of(vk, plan),
        .queries = rq_vk_activation(vk, RQ_ACT_QUERIES),
        .sinks = rq_vk_values(vk, plan, args->sinks),
        .fresh = vk->scratch.fresh_rows,
        .selection = rq_vk_activation(vk, RQ_ACT_SELECTION),
        .parts = vk->scratch.parts,
        .to = rq_vk_activation(vk, RQ_ACT_HEADS),
        .window = (int)at->window,
        .rows = (int)at->rows,
        .heads = vk->shape.heads,
        .splits = vk->decoding ? RQ_VK_SPLITS : 1,
        .normalises = plan->normalises_queries,
        .eps = vk->shape.norm_eps,
        .row_factor = vk->layers[plan->layer].row_factor,
    };
    int heads;
    const rq_vk_kernel kernel = attention_kernel(&heads, vk, plan);
    const int wave = RQ_MAX(
        ATTENDED_A_STAGE / (RQ_WINDOW + rq_attended_rows(plan, vk->last_position)), RQ_DECODE_ROWS);
    for (; attend.first_row < vk->batch.rows; attend.first_row += wave) {
        const rq_vk_grid grid = {RQ_CEIL_DIV(attend.heads, heads), attend.splits,
                                 RQ_MIN(wave, vk->batch.rows - attend.first_row)};
        rq_vk_dispatch(&vk->queue, kernel, grid, &attend, sizeof attend);
        rq_vk_end_stage(vk);
    }
    if (vk->decoding) {
        attend.first_row = 0;
        const rq_vk_grid grid = {RQ_HEAD_DIM / RQ_VK_MERGED_VALUES, attend.heads, vk->batch.rows};
        RQ_VK_RUN(vk, merge, RQ_VK_THREADS, grid, attend);
    }
    rq_vk_add_tail_updates(vk, plan);
    rq_vk_end_stage(vk);

    const double near = sum_over_batch(vk, plan, window_rows),
                 far = sum_over_batch(vk, plan, rq_attended_rows);
    rq_vk_lap_count(&vk->watch,
                    near * rq_stored_row_bytes(at->format) +
                        far * rq_stored_row_bytes(at->compressed_format),
                    4 * (near + far) * RQ_HEAD_DIM * attend.heads);
}
