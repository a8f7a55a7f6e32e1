/* Matrix products, and the mixture of experts around them. */
#include <float.h>

#include "backend/vulkan/state.h"

enum {
    COLUMNS_A_THREAD = 32, /* in decode, as far as a workgroup has threads for a row */
    FEW_ROWS = 1024,       /* too few to fill a GPU, so a team takes half as many */
    LEAST_TILED_ROWS = 64, /* a matrix with fewer, such as a mixer's, would waste most of a tile */
};

static rq_vk_product dense_product(const rq_vk *vk, const rq_vk_weight *weights, rq_vk_address to,
                                   int to_width, rq_vk_address from, int slots)
{
    return (rq_vk_product){.weights = weights->at,
                           .from = from,
                           .to = to,
                           .books = vk->books,
                           .factor = weights->factor,
                           .rows = weights->rows,
                           .cols = weights->cols,
                           .group_rows = weights->rows,
                           .slots = slots,
                           .slots_an_input = 1,
                           .from_width = weights->cols,
                           .to_width = to_width};
}

/* Rows of a team, of both matrices together. Their terms must fit in shared memory. */
static int matvec_lines(const rq_vk *vk, const rq_vk_product *p, int tokens, int threads)
{
    enum { USUAL = 8 };
    const int most_terms = vk->gpu.ample_shared ? 8192 : 4096;
    const int best = p->picks ? 2 * USUAL : p->rows <= FEW_ROWS && tokens == 1 ? USUAL / 2 : USUAL;
    return RQ_MIN(best, most_terms / (tokens * threads));
}

static void add_matvec(rq_vk *vk, const rq_vk_product *p, int type, int up_type)
{
    enum { LEAST_TEAM = 16, LEAST_THREADS = 128 };
    const int tokens = p->picks || p->slots == 1 ? 1 : RQ_VK_MATVEC_TOKENS;
    const int matrices = p->up.codes ? 2 : 1;
    int team = LEAST_TEAM;
    while (team < RQ_VK_THREADS && team * COLUMNS_A_THREAD < p->cols)
        team *= 2;
    const int threads = RQ_MAX(team, LEAST_THREADS);
    const int rows = matvec_lines(vk, p, tokens, threads) / matrices;
    const int runs = tokens * matrices == 1 ? 2 : 1; /* that registers hold */
    const rq_vk_kernel kernel = {
        &rq_vk_matvec_shader, threads, {type, up_type, tokens, team, rows, runs, p->norm != 0}};
    const rq_vk_grid grid = {RQ_CEIL_DIV(p->rows, threads / team * rows),
                             RQ_CEIL_DIV(p->slots, tokens), 1};
    rq_vk_dispatch(&vk->queue, kernel, grid, p, sizeof *p);
}

static bool has_two_bits(int type)
{
    return type == RQ_IQ2_XXS || type == RQ_Q2_K;
}

static void add_integer_matvec(rq_vk *vk, const rq_vk_product *p, int type, int up_type)
{
    const int rows = p->up.codes ? 2 : 8; /* of a subgroup */
    const rq_vk_kernel kernel = {
        &rq_vk_integer_matvec_shader, RQ_VK_THREADS, {type, up_type, p->cols, rows}};
    const rq_vk_grid grid = {p->rows / (RQ_VK_THREADS / vk->gpu.lanes * rows), p->slots, 1};
    rq_vk_dispatch(&vk->queue, kernel, grid, p, sizeof *p);
}

static rq_vk_grid tile_grid(const rq_vk *vk, const rq_vk_product *p)
{
    const int rows = p->up.codes ? RQ_VK_TILE_ROWS / 2 : RQ_VK_TILE_ROWS;
    const int tiles = p->picks ? rq_vk_tile_count(p->slots, rq_experts_of(&vk->shape, vk->routed))
                               : RQ_CEIL_DIV(p->slots, RQ_VK_TILE_TOKENS);
    return (rq_vk_grid){RQ_CEIL_DIV(p->rows, rows), tiles, 1};
}

static void add_matmul(rq_vk *vk, const rq_vk_product *p, int type, int up_type)
{
    const rq_vk_kernel kernel = {
        &rq_vk_matmul_shader, RQ_VK_THREADS, {type, up_type, p->picks != 0}};
    rq_vk_dispatch(&vk->queue, kernel, tile_grid(vk, p), p, sizeof *p);
}

/* Products of one stage that follow one another share it if they have the same input. */
static void narrow_input(rq_vk *vk, const rq_vk_product *p)
{
    if (vk->narrowed_from == p->from)
        return;
    if (vk->narrowed_from) /* the other's readers must be done */
        rq_vk_barrier(&vk->queue);
    vk->narrowed_from = p->from;
    const rq_vk_narrow narrow = {p->from, vk->scratch.narrowed, vk->scratch.units, p->from_width};
    const rq_vk_grid grid = {p->slots / p->slots_an_input / vk->batch.rows, vk->batch.rows, 1};
    RQ_VK_RUN(vk, narrow, rq_vk_threads_for(vk, narrow.width, 8), grid, narrow);
    rq_vk_barrier(&vk->queue);
}

static void add_block_matmul(rq_vk *vk, const rq_vk_product *p, int type, int up_type)
{
    narrow_input(vk, p);
    rq_vk_product narrowed = *p;
    narrowed.from = vk->scratch.narrowed;
    narrowed.units = vk->scratch.units;
    const int own_eights = vk->gpu.ample_shared ? 2 : 1;
    const rq_vk_kernel kernel = {&rq_vk_block_matmul_shader,
                                 rq_vk_matrix_threads(vk),
                                 {type, up_type, p->picks != 0, own_eights}};
    rq_vk_dispatch(&vk->queue, kernel, tile_grid(vk, p), &narrowed, sizeof narrowed);
}

static void add(rq_vk *vk, const rq_vk_product *p, const rq_vk_weight *weights,
                const rq_vk_weight *up, bool tiled)
{
    const int type = weights->type, up_type = up ? up->type : RQ_VK_NO_TYPE;
    if (tiled && p->rows >= LEAST_TILED_ROWS && p->rows % 4 == 0)
        (vk->gpu.matrix_side ? add_block_matmul : add_matmul)(vk, p, type, up_type);
    else if (vk->gpu.integer_dots && p->picks && has_two_bits(type) &&
             (!up || has_two_bits(up_type)))
        add_integer_matvec(vk, p, type, up_type);
    else
        add_matvec(vk, p, type, up_type);

    /* The experts that are read are counted as if the picks were random. */
    const double experts = p->picks ? rq_experts_of(&vk->shape, vk->routed) : 1;
    const double used = p->picks ? rq_experts_used_of(&vk->shape, vk->routed) : 1;
    const double matrices = experts * (1 - pow(1 - used / experts, p->slots / used));
    rq_vk_lap_count(&vk->watch, matrices * (double)(weights->bytes + (up ? up->bytes : 0)),
                    (up ? 4.0 : 2.0) * p->slots * p->rows * p->cols);
}

void rq_vk_add_product(rq_vk *vk, rq_vk_address to, int to_width, const rq_vk_weight *weights,
                       rq_vk_address from, int rows)
{
    const rq_vk_product p = dense_product(vk, weights, to, to_width, from, rows);
    add(vk, &p, weights, NULL, !vk->decoding);
}

static void add_listed(rq_vk *vk, const rq_layer_plan *plan, const rq_product *listed, bool holds)
{
    const rq_vk_weight *weights = rq_vk_weight_of(vk, plan, listed->weights);
    const rq_vk_weight *up = listed->up != RQ_W_NONE ? rq_vk_weight_of(vk, plan, listed->up) : NULL;
    const int from_width = rq_activation_width(&vk->shape, plan, listed->from);
    rq_vk_product p = dense_product(
        vk, weights, rq_vk_activation(vk, listed->to) + sizeof(float) * listed->column,
        rq_activation_width(&vk->shape, plan, listed->to), rq_vk_activation(vk, listed->from),
        vk->batch.rows);
    if (up) {
        p.up = up->at;
        p.up_factor = up->factor;
        /* Drivers may assume that nothing is infinite. */
        p.limit_or_eps = fminf(listed->limit, FLT_MAX);
    }
    if (p.from == vk->running_norm.to) {
        p.from = vk->running_norm.from;
        p.norm = vk->running_norm.norm;
        p.limit_or_eps = vk->shape.norm_eps;
    }
    if (listed->groups) {
        p.group_rows /= listed->groups;
        p.from_width = from_width;
    }
    if (rq_is_routed(listed->weights)) {
        const int used = rq_experts_used_of(&vk->shape, plan);
        p.picks = vk->decoding ? rq_vk_activation(vk, RQ_ACT_PICKS) : vk->scratch.sorted_slots;
        p.tiles = vk->scratch.tiles;
        p.slots *= used;
        p.slots_an_input = from_width == p.cols ? used : 1;
        p.to_width /= used;
    }
    if (holds)
        vk->held_queries = (rq_vk_held_product){weights, p};
    else
        add(vk, &p, weights, up, !vk->decoding);
}

void rq_vk_add_held_queries(rq_vk *vk)
{
    if (vk->held_queries.weights)
        add(vk, &vk->held_queries.product, vk->held_queries.weights, NULL, false);
    vk->held_queries.weights = NULL;
}

/* In decode the indexer leaves most of the GPU idle, so attention's queries are made beside it. */
void rq_vk_run_multiply(rq_vk *vk, const rq_multiply_args *args)
{
    const bool selects = vk->decoding && args->products->to == RQ_ACT_INDEX_QUERIES;
    for (int i = 0; i < rq_product_count(args); i++)
        add_listed(vk, args->plan, &args->products[i],
                   selects && args->products[i].to == RQ_ACT_QUERIES);
    rq_vk_end_stage(vk);
}

/* The head always takes the kernel for decode, so a token's logits do not depend on the batch. */
void rq_vk_run_head(rq_vk *vk, const int32_t *rows, int count)
{
    const rq_vk_scratch *s = &vk->scratch;
    const size_t row_bytes = sizeof(float) * vk->shape.width;
    for (int first = 0, end = 1; first < count; first = end++) {
        while (end < count && rows[end] == rows[end - 1] + 1)
            end++;
        rq_vk_copy(&vk->queue, s->head_input + first * row_bytes,
                   rq_vk_activation(vk, RQ_ACT_INPUT) + rows[first] * row_bytes,
                   (end - first) * row_bytes);
    }
    const rq_vk_weight *head = &vk->layers->weights[RQ_W_HEAD];
    const rq_vk_product p = dense_product(vk, head, s->logits, head->rows, s->head_input, count);
    add(vk, &p, head, NULL, false);
    rq_vk_end_stage(vk);
}

void rq_vk_run_route(rq_vk *vk, const rq_route_args *args)
{
    const rq_layer_plan *plan = vk->routed = args->plan;
    const rq_vk_route route = {
        .places = vk->scratch.places,
        .alarm = rq_vk_alarm_of(vk, plan),
        .logits = rq_vk_activation(vk, RQ_ACT_ROUTER),
        .bias = rq_vk_values(vk, plan, args->bias),
        .table = rq_vk_values(vk, plan, args->table),
        .picks = rq_vk_activation(vk, RQ_ACT_PICKS),
        .weights = rq_vk_activation(vk, RQ_ACT_PICK_WEIGHTS),
        .experts = rq_experts_of(&vk->shape, plan),
        .used = rq_experts_used_of(&vk->shape, plan),
        .scale = vk->shape.route_scale,
        .least_sum = RQ_LEAST_SCORE_SUM,
    };
    const rq_vk_kernel kernel = {
        &rq_vk_route_shader, RQ_VK_THREADS, {RQ_CEIL_DIV(route.experts, vk->gpu.lanes)}};
    rq_vk_dispatch(&vk->queue, kernel, rq_vk_row_grid(vk), &route, sizeof route);
    rq_vk_end_stage(vk);
    if (vk->decoding)
        return;
    const rq_vk_sort sort = {route.picks, vk->scratch.sorted_slots, vk->scratch.tiles,
                             vk->batch.rows * route.used};
    RQ_VK_RUN(vk, sort, RQ_VK_THREADS, ((rq_vk_grid){route.experts, 1, 1}), sort);
    rq_vk_end_stage(vk);
}

void rq_vk_run_held(rq_vk *vk)
{
    if (!vk->held_sum.outputs && !vk->held_queries.weights)
        return;
    rq_vk_add_held_queries(vk);
    if (vk->held_sum.outputs)
        RQ_VK_RUN(vk, sum, RQ_VK_ROW_THREADS, rq_vk_width_grid(vk), vk->held_sum);
    rq_vk_end_stage(vk);
    vk->held_sum.outputs = 0;
}

void rq_vk_run_sum_experts(rq_vk *vk)
{
    vk->held_sum =
        (rq_vk_sum){rq_vk_activation(vk, RQ_ACT_EXPERT_OUTPUTS),
                    rq_vk_activation(vk, RQ_ACT_PICK_WEIGHTS), rq_vk_activation(vk, RQ_ACT_OUTPUT),
                    vk->shape.width, rq_experts_used_of(&vk->shape, vk->routed)};
    if (!vk->decoding)
        rq_vk_run_held(vk);
}
