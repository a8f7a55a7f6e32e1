#include "model/shard.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include "base/os.h"
#include "base/pool.h"
#include "base/units.h"

enum { ALIGNMENT = 128 };

int rq_all_units(const rq_shape *shape, rq_unit_kind kind)
{
    return kind == RQ_ATTENTION_UNITS ? shape->groups * shape->group_rank : shape->expert_width;
}

/* A slice of attention is one group of heads, or two if a block would not end between them. */
static int units_in_slice(const rq_shape *shape, rq_unit_kind kind)
{
    if (kind == RQ_EXPERT_UNITS)
        return RQ_WIDTH_STEP;
    return shape->group_rank % RQ_WIDTH_STEP ? 2 * shape->group_rank : shape->group_rank;
}

void rq_divide_units(rq_shard_range *out, const rq_shape *shape, const int *proportions, int count)
{
    int64_t total = 0;
    for (int rank = 0; rank < count; rank++)
        total += proportions[rank];
    for (rq_unit_kind kind = 0; kind < RQ_UNIT_KINDS; kind++) {
        const int units = rq_all_units(shape, kind), slice = units_in_slice(shape, kind);
        const int step = units / slice >= count ? slice : 1, steps = units / step;
        int64_t so_far = 0;
        for (int rank = 0, given = 0; rank < count; rank++) {
            so_far += proportions[rank];
            const int nearest = (int)((2 * so_far * steps + total) / (2 * total));
            out[rank].first[kind] = given * step;
            given = RQ_MIN(RQ_MAX(nearest, given + 1), steps - (count - 1 - rank));
            out[rank].end[kind] = given * step;
        }
    }
}

/* ---- How each tensor is cut ---- */

typedef enum { KEPT_WHOLE, BY_ROWS, BY_COLUMNS } direction;

typedef struct {
    direction direction;
    int first, count, slices; /* those that are held, and all */
    /* In a matrix that makes units, the rows that are not zeroed, among those held. */
    int own_first, own_end;
    bool zeroes;
} cut;

static rq_unit_kind units_along(rq_dim dim)
{
    if (dim == RQ_DIM_HEADS || dim == RQ_DIM_QUERIES || dim == RQ_DIM_GROUP_OUTPUTS)
        return RQ_ATTENTION_UNITS;
    return dim == RQ_DIM_EXPERT_WIDTH ? RQ_EXPERT_UNITS : RQ_UNIT_KINDS;
}

static cut cut_of(const rq_shard *shard, rq_weight_role role)
{
    const bool by_rows = units_along(rq_roles[role].rows) != RQ_UNIT_KINDS;
    const rq_unit_kind kind = units_along(by_rows ? rq_roles[role].rows : rq_roles[role].cols);
    if (kind == RQ_UNIT_KINDS)
        return (cut){.direction = KEPT_WHOLE};
    const rq_shape *shape = &shard->whole->shape;
    const int slice = units_in_slice(shape, kind);
    cut c = {.first = shard->range.first[kind] / slice,
             .slices = rq_all_units(shape, kind) / slice};
    c.count = RQ_CEIL_DIV(shard->range.end[kind], slice) - c.first;
    c.own_first = shard->range.first[kind] - c.first * slice;
    c.own_end = shard->range.end[kind] - c.first * slice;
    /* SwiGLU is a product, so zeros in `up` are enough. */
    c.zeroes = (role == RQ_W_OUT_A || role == RQ_W_SHARED_UP || role == RQ_W_EXPERT_UP) &&
               c.own_end - c.own_first < c.count * slice;
    if (c.count < c.slices || c.zeroes)
        c.direction = by_rows ? BY_ROWS : BY_COLUMNS;
    return c;
}

/* The part of a dimension that is held. */
static int held(int length, cut c)
{
    return length / c.slices * c.count;
}

static rq_tensor view_of(const rq_tensor *whole, cut c)
{
    if (c.direction == BY_ROWS)
        return rq_tensor_rows(whole, whole->rows / c.slices * c.first, held(whole->rows, c));
    if (c.direction == BY_COLUMNS)
        return rq_tensor_columns(whole, whole->cols / c.slices * c.first, held(whole->cols, c));
    return *whole;
}

static size_t code_bytes(const rq_tensor *tensor)
{
    return tensor->rows * rq_tensor_row_bytes(tensor);
}

/* ---- Laying out ---- */

static rq_tensor *own_tensor(rq_shard *shard, int layer, rq_weight_role role, int expert)
{
    return (rq_tensor *)rq_network_weight(&shard->network, layer, role, expert);
}

static void lay_out_layer(rq_shard *shard, int layer)
{
    const rq_network *whole = shard->whole;
    shard->network.layers[layer] = whole->layers[layer];
    shard->network.layers[layer].experts = shard->experts + rq_experts_before(whole, layer);
    for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++) {
        const cut c = cut_of(shard, role);
        for (int expert = 0; expert < rq_matrices_in_role(whole, layer, role); expert++)
            *own_tensor(shard, layer, role, expert) =
                view_of(rq_network_weight(whole, layer, role, expert), c);
    }
}

static void narrow(rq_shape *shape, const rq_shard *shard)
{
    const cut attention = cut_of(shard, RQ_W_OUT_B), experts = cut_of(shard, RQ_W_EXPERT_DOWN);
    shape->heads = held(shape->heads, attention);
    shape->groups = held(shape->groups, attention);
    shape->expert_width = held(shape->expert_width, experts);
}

rq_status rq_shard_lay_out(rq_shard *out, const rq_network *whole, rq_shard_range range,
                           bool is_first, rq_error *err)
{
    static const rq_weight_role FOR_LOGITS[] = {RQ_W_HEAD, RQ_W_MARKOV_IN, RQ_W_MARKOV_OUT};
    *out = (rq_shard){.network = *whole, .range = range, .whole = whole};
    out->network.layers = calloc(rq_layers_and_stages(whole), sizeof(rq_layer));
    out->experts = calloc(rq_all_experts(whole), sizeof(rq_expert));
    if (!out->network.layers || !out->experts)
        return rq_fail_memory(err);
    narrow(&out->network.shape, out);
    for (int layer = 0; layer < rq_layers_and_stages(whole); layer++)
        lay_out_layer(out, layer);
    for (size_t i = 0; !is_first && i < RQ_COUNT(FOR_LOGITS); i++)
        *own_tensor(out, RQ_NO_LAYER, FOR_LOGITS[i], 0) = (rq_tensor){0};
    return RQ_OK;
}

/* ---- Copying ---- */

/* The matrices of one role in one layer, which are all of one size. */
typedef struct {
    rq_shard *shard;
    int layer;
    rq_weight_role role;
    cut cut;
    uint8_t *to;
    size_t each;
} shard_copy;

/* For each matrix of that role; 0 if they are not copied. */
static size_t room_for_copy(const rq_shard *shard, int layer, rq_weight_role role,
                            rq_column_copies which)
{
    const rq_tensor *view = rq_network_weight(&shard->network, layer, role, 0);
    const cut c = cut_of(shard, role);
    if (c.direction != BY_COLUMNS)
        return c.zeroes ? RQ_ROUND_UP(code_bytes(view), ALIGNMENT) : 0;
    const bool wanted = which >= (rq_is_routed(role) ? RQ_COPY_ALL_COLUMNS : RQ_COPY_DENSE_COLUMNS);
    return wanted ? RQ_ROUND_UP(rq_tensor_bytes(view), ALIGNMENT) : 0;
}

size_t rq_shard_copy_bytes(const rq_shard *shard, rq_column_copies which)
{
    size_t bytes = 0;
    for (int layer = 0; layer < rq_layers_and_stages(shard->whole); layer++)
        for (rq_weight_role role = RQ_FIRST_LAYER_ROLE; role < RQ_FIRST_MODEL_ROLE; role++)
            bytes += rq_matrices_in_role(shard->whole, layer, role) *
                     room_for_copy(shard, layer, role, which);
    return bytes;
}

/* The copies start as bytes of zero, which are values of zero in every type. */
static void copy_matrix(void *context, size_t expert, int worker)
{
    (void)worker;
    const shard_copy *job = context;
    const cut c = job->cut;
    rq_tensor *view = own_tensor(job->shard, job->layer, job->role, expert);
    uint8_t *to = job->to + expert * job->each;
    if (c.zeroes) {
        const size_t row = rq_tensor_row_bytes(view), start = c.own_first * row;
        memcpy(to + start, view->data + start, c.own_end * row - start);
        view->data = to;
    } else {
        *view = rq_tensor_gather(to, to + code_bytes(view), view);
    }
}

static void copy_all(rq_shard *shard, rq_column_copies which, rq_pool *pool)
{
    shard_copy job = {shard, .to = shard->copies};
    for (job.layer = 0; job.layer < rq_layers_and_stages(shard->whole); job.layer++) {
        for (job.role = RQ_FIRST_LAYER_ROLE; job.role < RQ_FIRST_MODEL_ROLE; job.role++) {
            const int count = rq_matrices_in_role(shard->whole, job.layer, job.role);
            job.cut = cut_of(shard, job.role);
            job.each = room_for_copy(shard, job.layer, job.role, which);
            rq_pool_for(pool, job.each ? count : 0, copy_matrix, &job);
            job.to += count * job.each;
        }
    }
}

rq_status rq_shard_fill(rq_shard *shard, rq_column_copies which, int threads, rq_error *err)
{
    shard->copied_bytes = rq_shard_copy_bytes(shard, which);
    if (!shard->copied_bytes)
        return RQ_OK;
    void *copies =
        mmap(NULL, shard->copied_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copies == MAP_FAILED)
        return rq_fail(err, RQ_ERR_MEMORY, "there is no room to copy %s of weights",
                       rq_size((double)shard->copied_bytes).text);
    shard->copies = copies;
    rq_memory_advise(copies, shard->copied_bytes, RQ_ADVISE_HUGE_PAGES);
    rq_pool *pool;
    RQ_TRY(rq_pool_open(&pool, threads, err));
    copy_all(shard, which, pool);
    rq_pool_close(pool);
    return RQ_OK;
}

void rq_shard_close(rq_shard *shard)
{
    if (shard->copies)
        munmap(shard->copies, shard->copied_bytes);
    free(shard->experts);
    free(shard->network.layers);
    *shard = (rq_shard){0};
}
