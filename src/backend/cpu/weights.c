#include "backend/cpu/weights.h"

#include <unistd.h>

#include "backend/network.h"
#include "base/os.h"
#include "base/watch.h"

enum {
    PIECE_BYTES = 2 << 20,
    REQUEST_BYTES = 128 << 10, /* Linux cuts a request to the disk's read-ahead, by default this */
};

typedef struct {
    rq_team *team;
    const rq_network *network;
    rq_progress progress;
    uint64_t done, total, sparse;
    bool everything;
    /* The matrix in hand. */
    rq_tensor matrix;
    size_t pieces_a_node;
} loading;

static uintptr_t page_start(const uint8_t *at)
{
    return (uintptr_t)at & -(uintptr_t)sysconf(_SC_PAGESIZE);
}

/* The items fall to the threads as a product's tiles do, so most pages start on the right node. */
static void load_piece(void *context, size_t item, int worker)
{
    (void)worker;
    const loading *l = context;
    const int node = (int)(item / l->pieces_a_node);
    const size_t row_bytes = rq_tensor_row_bytes(&l->matrix);
    const size_t first = rq_node_row(&l->matrix, node, l->team->nodes) * row_bytes +
                         item % l->pieces_a_node * PIECE_BYTES;
    const size_t end = rq_node_row(&l->matrix, node + 1, l->team->nodes) * row_bytes;
    if (first >= end)
        return;
    const size_t size = RQ_MIN(end - first, (size_t)PIECE_BYTES);
    rq_file_touch(l->matrix.data + first, size);
    if (l->team->nodes > 1)
        rq_memory_move(l->matrix.data + first, size, l->team->node_ids[node]);
}

/* Each group of heads has a product of its own, with its own slices. */
static void load_tensor(void *user, const rq_tensor *tensor, rq_weight_role role)
{
    loading *l = user;
    if (!l->everything && rq_is_sparse(rq_roles[role].use))
        return;
    const int groups = rq_roles[role].input == RQ_SITE_HEADS ? l->network->shape.groups : 1;
    const int rows = tensor->rows / groups;
    for (int first = 0; first < tensor->rows; first += rows) {
        l->matrix = rq_tensor_rows(tensor, first, rows);
        const size_t slice =
            rq_node_row(&l->matrix, 1, l->team->nodes) * rq_tensor_row_bytes(tensor);
        l->pieces_a_node = RQ_CEIL_DIV(slice, PIECE_BYTES);
        rq_pool_for(l->team->pool, l->team->nodes * l->pieces_a_node, load_piece, l);
    }
    rq_file_touch(tensor->scales, rq_tensor_scale_bytes(tensor));
    l->done += rq_tensor_bytes(tensor);
    if (l->progress.report)
        l->progress.report(l->progress.user, l->done, l->total);
}

static void weigh_tensor(void *user, const rq_tensor *tensor, rq_weight_role role)
{
    loading *l = user;
    *(rq_is_sparse(rq_roles[role].use) ? &l->sparse : &l->total) += rq_tensor_bytes(tensor);
}

bool rq_load_weights(rq_team *team, const rq_network *network, size_t room, rq_progress progress)
{
    loading l = {.team = team, .network = network, .progress = progress};
    rq_network_visit(network, weigh_tensor, &l);
    l.everything = l.total + l.sparse <= room;
    l.total += l.everything ? l.sparse : 0;
    rq_network_visit(network, load_tensor, &l);
    return l.everything;
}

static void request(const uint8_t *start, size_t size)
{
    const uintptr_t end = (uintptr_t)start + size;
    for (uintptr_t at = page_start(start); size > 0 && at < end; at += REQUEST_BYTES)
        rq_memory_advise((const void *)at, RQ_MIN(end - at, (size_t)REQUEST_BYTES),
                         RQ_ADVISE_READ_AHEAD);
}

static void request_matrix(void *context, size_t item, int worker)
{
    (void)worker;
    const rq_tensor *matrix = ((const rq_tensor **)context)[item];
    request(matrix->data, matrix->rows * rq_tensor_row_bytes(matrix));
    request(matrix->scales, rq_tensor_scale_bytes(matrix));
}

void rq_request_experts(rq_team *team, const rq_routing *routing)
{
    bool picked[RQ_MAX_EXPERTS] = {false};
    for (int slot = 0; slot < routing->rows * routing->used; slot++)
        if (routing->picks[slot] >= 0)
            picked[routing->picks[slot]] = true;
    const rq_tensor *matrices[3 * RQ_MAX_EXPERTS];
    size_t count = 0;
    for (int e = 0; e < routing->expert_count; e++) {
        if (!picked[e])
            continue;
        matrices[count++] = &routing->experts[e].gate;
        matrices[count++] = &routing->experts[e].up;
        matrices[count++] = &routing->experts[e].down;
    }
    rq_pool_for(team->pool, count, request_matrix, matrices);
}
