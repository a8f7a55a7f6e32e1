/* Reading safetensors files, and the checkpoint folders made of them. */
#ifndef RQ_FORMAT_SAFETENSORS_H
#define RQ_FORMAT_SAFETENSORS_H

#include "base/json.h"
#include "format/catalog.h"

#define RQ_CHECKPOINT_INDEX "model.safetensors.index.json"

/* The bytes before the data, from a file's first nine; 0 if it is not a safetensors file. */
uint64_t rq_safetensors_header_size(rq_mapping start);

/* Adds one file's tensors to `catalog`. With an index's `weight_map`, only those that it places in
 * this file, which it calls `shard`. */
rq_status rq_safetensors_parse(rq_catalog *catalog, rq_mapping file, const char *path,
                               const json_object *weight_map, const char *shard, rq_error *err);

/* Adds the tensors that a folder's index names or, without one, those of all its files. */
rq_status rq_checkpoint_open(rq_catalog *catalog, const char *folder, rq_error *err);

#endif
