/* What V4.1 adds to a GGUF's keys, beyond the single numbers of settings.c. */
#ifndef RQ_MODEL_LOAD_V41_KEYS_H
#define RQ_MODEL_LOAD_V41_KEYS_H

#include "model/load/config.h"

/* Each follows the architecture and a dot. The last is ds4's too. */
#define RQ_KEY_KV_SOURCES "attention.kv_source_layers"
#define RQ_KEY_INDEX_SOURCES "attention.indexer.source_layers"
#define RQ_KEY_ENGRAM_LAYERS "ple.layers"
#define RQ_KEY_PART_ROWS "ple.head_vocab_sizes"
#define RQ_KEY_TOKEN_MAP "engram.token_map"

const rq_gguf_key *rq_v41_key(const rq_gguf *gguf, const char *name);

/* One more than the highest class in the token map; NaN if there is no map. */
double rq_gguf_class_count(const rq_gguf *gguf);

/* ds4's settings, as the config.json that they came from. The caller releases *out. */
rq_status rq_ds4_settings(json_object **out, const rq_gguf *gguf, const char *path, rq_error *err);

/* Fills the network's `token_classes` from the file's map. The file also states the constants of
 * the hashes, and is refused unless they are those of the layers' plans. */
rq_status rq_read_engram_keys(rq_network *network, const rq_config *config, const rq_gguf *gguf,
                              const char *path, rq_error *err);

/* In llama.cpp's dialect. */
void rq_write_v41_keys(rq_gguf_header *header, const rq_config *config, const rq_network *network);

#endif
