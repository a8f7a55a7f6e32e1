/* A model's settings, and their spellings in config.json and in GGUF. */
#ifndef RQ_MODEL_LOAD_CONFIG_H
#define RQ_MODEL_LOAD_CONFIG_H

#include "backend/network.h"
#include "base/json.h"
#include "format/gguf_write.h"

#define RQ_GGUF_ARCHITECTURE "deepseek4"
#define RQ_GGUF_V41 "deepseek41"

enum { RQ_MAX_LAYERS = 256, RQ_MAX_TABLES = 8 };

/* What only V4.1 has. model/arch_v41.c says what it means. */
typedef struct {
    bool kv_sources[RQ_MAX_LAYERS], index_sources[RQ_MAX_LAYERS];
    int candidate_source, candidate_blocks; /* the first may be RQ_NO_LAYER */
    int engram_rows[RQ_MAX_LAYERS];         /* 0 where a layer has no table */
    int least_part_rows, token_classes, padding_token;
} rq_v41_config;

typedef struct {
    rq_shape shape;
    int layers, hash_layers, context;
    int ratios[RQ_MAX_LAYERS];
    float swiglu_limits[RQ_MAX_LAYERS], shared_swiglu_limits[RQ_MAX_LAYERS]; /* 0 for no clamp */
    float rope_base, compress_rope_base;
    float yarn_factor, yarn_fast, yarn_slow;
    int yarn_context;
    rq_architecture architecture;
    rq_v41_config v41;
} rq_config;

/* Each checks every setting, and names all that are missing or unsupported in one message. */

/* Adds to `json` the official keys that transformers drops when it saves. */
rq_status rq_config_from_json(rq_config *out, json_object *json, const char *path, rq_error *err);
/* Keys that some writers leave out are worked out from the tensors. */
rq_status rq_config_from_gguf(rq_config *out, const rq_gguf *gguf, const rq_catalog *catalog,
                              const char *path, rq_error *err);

/* The caller releases it. */
json_object *rq_config_to_json(const rq_config *config);
/* Writes general.architecture, and every setting under it but V4.1's lists. */
void rq_config_to_gguf(rq_gguf_header *header, const rq_config *config, const char *architecture);

#endif
