#include "backend/cpu/weights.h"

#include "backend/network.h"
#include "base/os.h"
#include "base/watch.h"

enum { PIECE_BYTES = 2 << 20 };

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
