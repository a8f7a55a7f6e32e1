/* What an rq_model holds, for the code that makes or converts one. */
#ifndef RQ_MODEL_CONTENTS_H
#define RQ_MODEL_CONTENTS_H

#include "model/load/bind.h"
#include "model/load/names.h"
#include "model/load/sampling.h"
#include "model/model.h"

typedef struct rq_drafter rq_drafter;

/* Made by calloc. rq_model_close takes it in any state. */
struct rq_model {
    rq_config config;
    rq_network network;
    rq_weights weights;  /* they point into `network`; once loaded, as llama.cpp lists them */
    float *engram_norms; /* as rq_multiply_engram_norms() left them */
    rq_drafter *drafter; /* NULL until it is given one */
    char name[128];
    const rq_chat_format *revision;
    const char *revision_hint;
    rq_stated_sampling sampling;

    rq_origin origin;
    rq_path path; /* of the GGUF or the folder */
    rq_naming naming;
    rq_catalog catalog;
    rq_gguf gguf;      /* empty for a checkpoint */
    json_object *json; /* a checkpoint's config.json */
    rq_mapping memory; /* a synthetic model's weights */

    rq_status (*read_vocabulary)(rq_vocabulary *out, const rq_model *model, rq_error *err);
};

/* Whether `path` is one of the files that the model is read from. */
bool rq_model_reads(const rq_model *model, const char *path);

/* As far as its chat revision tells. */
bool rq_model_is_after_preview(const rq_model *model);

/* The rest of opening a GGUF, once `gguf` and `catalog` are read, but for Engram's tables. */
rq_status rq_model_load_gguf(rq_model *model, rq_error *err);

/* Writes general.architecture and every key under it, in llama.cpp's dialect. */
void rq_model_to_gguf(rq_gguf_header *header, const rq_model *model);

#endif
