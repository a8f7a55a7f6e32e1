/* The one table of the model's tensors: names, shapes and places. Loading, synthesis and
 * conversion all walk the list of weights that it expands to. */
#ifndef RQ_MODEL_ROLES_H
#define RQ_MODEL_ROLES_H

#include "base/buffer.h"
#include "model/config.h"

typedef enum {
    RQ_DIM_ONE,
    RQ_DIM_THREE,
    RQ_DIM_STREAMS,
    RQ_DIM_CONTROLS,
    RQ_DIM_VOCAB,
    RQ_DIM_WIDTH,
    RQ_DIM_STATE, /* the four streams together */
    RQ_DIM_Q_RANK,
    RQ_DIM_HEAD,
    RQ_DIM_HEADS,
    RQ_DIM_QUERIES,
    RQ_DIM_GROUP_INPUT,
    RQ_DIM_GROUP_OUTPUTS,
    RQ_DIM_RATIO,
    RQ_DIM_SPAN,
    RQ_DIM_INDEX,
    RQ_DIM_INDEX_SPAN,
    RQ_DIM_INDEX_HEADS,
    RQ_DIM_INDEX_QUERIES,
    RQ_DIM_EXPERTS,
    RQ_DIM_EXPERTS_USED,
    RQ_DIM_EXPERT_WIDTH,
    RQ_DIM_COUNT
} rq_dim;

typedef enum {
    RQ_ALWAYS,
    RQ_IF_COMPRESSED,
    RQ_IF_INDEXED,
    RQ_IF_HASHED,
    RQ_IF_SCORED,
    RQ_PER_EXPERT, /* one in each rq_expert; GGUF stacks them */
} rq_presence;

typedef struct {
    const char *gguf;     /* after the layer's prefix */
    const char *official; /* the same; for an expert, after "ffn.experts.N." */
    size_t offset;        /* of its rq_tensor in rq_network, rq_layer or rq_expert */
    rq_dim rows, cols;
    rq_type official_type;
    rq_presence presence;
} rq_weight_role;

enum { RQ_WEIGHT_NAME = 64 };

/* One tensor of a GGUF: a matrix, or a layer's routed experts in one role. */
typedef struct {
    const rq_weight_role *role;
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
} rq_prefix;

/* Fills in the settings of layer `index` of `config` and the size of each of its tensors, which
 * have no type or data yet, and lists them. The caller frees layer->experts, even on failure. */
rq_status rq_layer_lay_out(rq_layer *layer, rq_weights *weights, const rq_config *config, int index,
                           const rq_prefix *prefix, rq_error *err);
/* The same for a whole network, in the order of the forward pass. */
rq_status rq_network_lay_out(rq_network *out, rq_weights *weights, const rq_config *config,
                             rq_error *err);
void rq_network_free(rq_network *network);

/* Lists one more weight: `tensor`, whose size is set already. */
rq_status rq_weights_add(rq_weights *weights, const rq_weight_role *role, rq_tensor *tensor,
                         int count, const rq_prefix *prefix, rq_error *err);

rq_tensor *rq_weight_matrix(const rq_weight *weight, int index);
void rq_weight_official_name(char out[RQ_MAX_NAME], const rq_weight *weight, int index);

#endif
