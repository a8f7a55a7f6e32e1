/* Importance matrices: for each weight, the mean square of each of its inputs over some text. */
#ifndef RQ_CONVERT_CALIBRATE_IMPORTANCE_H
#define RQ_CONVERT_CALIBRATE_IMPORTANCE_H

#include "convert/calibrate/observe.h"

typedef struct {
    int parts;     /* experts, or output groups, or 1; 0 if the weight has no entry */
    float *sums;   /* [parts][cols] of squares */
    float *counts; /* [parts] of rows; it lies in the allocation of `sums` */
} rq_importance_entry;

/* Free it even after a failure. */
typedef struct {
    const rq_weights *weights;
    rq_importance_entry *entries; /* one a weight */
    int chunks, chunk_size;
} rq_importance;

rq_status rq_importance_start(rq_importance *out, const rq_weights *weights, rq_error *err);
/* Gives a weight an entry of zeros. */
rq_status rq_importance_add_entry(rq_importance *importance, int weight, int parts, rq_error *err);
/* Of a weight's sums and counts together. */
size_t rq_importance_bytes(const rq_importance *importance, int weight);
void rq_importance_free(rq_importance *importance);

/* Now and then it saves its work at `state_path`, and it carries on from what an earlier call with
 * the same model and corpus left there. The caller removes that file. */
rq_status rq_importance_collect(rq_importance *out, bool *resumed, const rq_model *model,
                                const rq_corpus *corpus, const char *state_path,
                                rq_progress progress, rq_error *err);
/* Reads llama.cpp's GGUF form or its legacy one, and refuses those of another model. */
rq_status rq_importance_read(rq_importance *out, const rq_model *model, const char *path,
                             rq_error *err);
/* Writes the GGUF form. `dataset` names the text. */
rq_status rq_importance_write(const char *path, const rq_importance *importance,
                              const char *dataset, rq_error *err);

/* What an error in each column costs: [parts][cols], all above 0. An expert that saw few rows, or
 * none, borrows from the rest of its layer. */
void rq_importance_costs(float *out, const rq_importance *importance, int weight);
/* How many routed experts, over all layers, saw no row. */
int rq_importance_unreached(const rq_importance *importance);

#endif
