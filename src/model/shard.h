/* Tensor parallelism: what one of several *ranks* holds of a network.
 *
 * Each sublayer ends with a matrix that narrows many *units* back to the model's width: in
 * attention the outputs of the groups of heads, and in an expert its hidden values. A rank computes
 * some of the units and multiplies them by their columns of that matrix, and the ranks' results are
 * added up. So its *shard* is just a narrower network, which any back end can run.
 *
 * Weights are cut only between *slices* of units, since a block of a row must stay whole. A rank
 * that computes part of a slice holds all of it, with zeros in the rows that make the other units.
 */
#ifndef RQ_MODEL_SHARD_H
#define RQ_MODEL_SHARD_H

#include "backend/network.h"
#include "base/error.h"

enum { RQ_MAX_RANKS = 16 };

typedef enum { RQ_ATTENTION_UNITS, RQ_EXPERT_UNITS, RQ_UNIT_KINDS } rq_unit_kind;

/* The units of each kind that a rank computes: from `first` up to, but not including, `end`. */
typedef struct {
    int first[RQ_UNIT_KINDS], end[RQ_UNIT_KINDS];
} rq_shard_range;

int rq_all_units(const rq_shape *shape, rq_unit_kind kind);

/* Gives each of `count` ranks some units, as nearly in the positive `proportions` as whole slices
 * allow. Slices are divided only where there are fewer of them than ranks. */
void rq_divide_units(rq_shard_range *out, const rq_shape *shape, const int *proportions, int count);

/* It borrows from the whole network. */
typedef struct {
    rq_network network;

    rq_shard_range range;
    const rq_network *whole;
    rq_expert *experts;
    uint8_t *copies;
    size_t copied_bytes;
} rq_shard;

/* Reads no weights, so its network is fit only for planning. Only the first rank has the matrices
 * that make logits. Close `out` even if this fails. */
rq_status rq_shard_lay_out(rq_shard *out, const rq_network *whole, rq_shard_range range,
                           bool is_first, rq_error *err);

/* Columns start as views of the whole matrices. A GPU and the host's tiers of experts gather those
 * as they load them, but the CPU's kernels need copies. Rows beside zeros are always copied. */
typedef enum { RQ_COPY_NO_COLUMNS, RQ_COPY_DENSE_COLUMNS, RQ_COPY_ALL_COLUMNS } rq_column_copies;

size_t rq_shard_copy_bytes(const rq_shard *shard, rq_column_copies which);
/* Makes the copies, after which its network can run. */
rq_status rq_shard_fill(rq_shard *shard, rq_column_copies which, int threads, rq_error *err);
void rq_shard_close(rq_shard *shard);

#endif
