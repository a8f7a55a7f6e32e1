/* A GGUF being written, whole or in parts: where each weight goes, and how far the work has come.
 */
#ifndef RQ_CONVERT_TARGET_H
#define RQ_CONVERT_TARGET_H

#include "model/load/layout.h"

/* Bounds on what a tensor, and a part, add to a header beside the model's keys. */
enum { RQ_TENSOR_HEADER_BYTES = RQ_WEIGHT_NAME + 48, RQ_PART_HEADER_BYTES = 160 };

typedef struct {
    const char *path;
    const rq_gguf_header *keys; /* the model's, with no tensors */
    const rq_weights *weights;
    const rq_type *types; /* one a weight */
    uint64_t part_bytes;  /* the most in a part, unless it holds one tensor; 0 for one file */
    /* Stands for all else that decides the bytes. If it is not 0, unfinished files stay on disk,
     * and a later attempt with the same headers and fingerprint carries on in them. */
    uint64_t fingerprint;
} rq_target_spec;

typedef struct rq_target rq_target;

/* Works out the headers and sizes, and touches no file. */
rq_status rq_target_plan(rq_target **out, const rq_target_spec *spec, rq_error *err);
uint64_t rq_target_bytes(const rq_target *target);
/* NULL past the last part. */
const char *rq_target_path(const rq_target *target, int part);

/* Starts the files. *done is how many weights, from the first, an earlier attempt finished. */
rq_status rq_target_start(int *done, rq_target *target, rq_error *err);
/* `offset` counts from the start of the weight's data. Several threads may write at once. */
rq_status rq_target_write(const rq_target *target, int weight, uint64_t offset, const void *data,
                          size_t size, rq_error *err);
rq_status rq_target_read(void *out, const rq_target *target, int weight, uint64_t offset,
                         size_t size, rq_error *err);
/* Puts the first `done` weights safely on disk, and records that they are. */
rq_status rq_target_mark(const rq_target *target, int done, rq_error *err);
/* Gives the files their names. */
rq_status rq_target_commit(rq_target *target, rq_error *err);
/* `keep` leaves unfinished files that can be carried on. */
void rq_target_close(rq_target *target, bool keep);

#endif
