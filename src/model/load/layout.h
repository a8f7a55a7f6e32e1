/* Lays a network out from its configuration: a plan for each layer, and the size and names of each
 * tensor. Loading, synthesis and conversion all walk the list of weights that this gives. */
#ifndef RQ_MODEL_LOAD_LAYOUT_H
#define RQ_MODEL_LOAD_LAYOUT_H

#include "base/buffer.h"
#include "model/load/config.h"

enum { RQ_WEIGHT_NAME = 64 };

/* One tensor of a GGUF: a matrix, or a layer's routed experts in one role. Neighbours that have
 * one name, as Engram's tables may, are one tensor together. */
typedef struct {
    rq_weight_role role;
    int layer;                            /* -1 outside the layers */
    int count;                            /* of matrices */
    rq_tensor *tensor;                    /* the first matrix, in its place in the network */
    char name[RQ_WEIGHT_NAME];            /* in GGUF */
    char official_prefix[RQ_WEIGHT_NAME]; /* "layers.3." */
} rq_weight;

typedef struct {
    rq_weight *items;
    int count;
} rq_weights;

/* Where a layer's weights get their names. */
typedef struct {
    int layer;
    char gguf[RQ_WEIGHT_NAME], official[RQ_WEIGHT_NAME];
} rq_name_prefix;

/* Gives layer `layer` of the network the plan of layer `index` of `config`, sizes its tensors,
 * which have no type or data yet, and lists them. The caller frees its `experts`, even on failure.
 */
rq_status rq_layer_lay_out(rq_network *network, rq_weights *weights, const rq_config *config,
                           int index, int layer, const rq_name_prefix *prefix, rq_error *err);
/* The same for a whole network, in the order of the forward pass; then Engram's tables. */
rq_status rq_network_lay_out(rq_network *out, rq_weights *weights, const rq_config *config,
                             rq_error *err);
void rq_network_free(rq_network *network);

/* Sizes and lists the tensor in one role. Only a layer's roles look at `layer`. */
rq_status rq_role_lay_out(rq_network *network, rq_weights *weights, int layer, rq_weight_role role,
                          const rq_name_prefix *prefix, rq_error *err);
/* Lists one more weight: `tensor`, whose size is set already. */
rq_status rq_weights_add(rq_weights *weights, rq_weight_role role, rq_tensor *tensor, int count,
                         const rq_name_prefix *prefix, rq_error *err);

rq_tensor *rq_weight_matrix(const rq_weight *weight, int index);
void rq_weight_official_name(char out[RQ_MAX_NAME], const rq_weight *weight, int index);

#endif
