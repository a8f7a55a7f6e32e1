/* The sampling settings that a model's makers recommend, in generation_config.json and in GGUF. */
#ifndef RQ_MODEL_LOAD_SAMPLING_H
#define RQ_MODEL_LOAD_SAMPLING_H

#include "format/gguf_write.h"
#include "model/model.h"

#define RQ_GENERATION_CONFIG "generation_config.json"

enum { RQ_SAMPLING_SETTINGS = 7 };

/* Zeroed, it states nothing. */
typedef struct {
    bool stated[RQ_SAMPLING_SETTINGS];
    double values[RQ_SAMPLING_SETTINGS];
} rq_stated_sampling;

/* A folder without the file states nothing. */
rq_status rq_sampling_from_checkpoint(rq_stated_sampling *out, const char *folder, rq_error *err);
rq_status rq_sampling_from_gguf(rq_stated_sampling *out, const rq_gguf *gguf, const char *path,
                                rq_error *err);
void rq_sampling_to_gguf(rq_gguf_header *header, const rq_stated_sampling *sampling);

#endif
