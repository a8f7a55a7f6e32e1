/* A model's weights and vocabulary, from a checkpoint folder or from GGUF. */
#ifndef RQ_MODEL_MODEL_H
#define RQ_MODEL_MODEL_H

#include "backend/network.h"
#include "base/file.h"
#include "format/chat_format.h"
#include "format/vocabulary.h"

typedef struct rq_model rq_model;

/* Maps the weights read-only, having checked every header. On failure *out is NULL. */
rq_status rq_model_open(rq_model **out, const char *path, rq_error *err);

/* Zero takes the default for everything. */
typedef struct {
    /* Where Engram's tables are, if not with the rest: a GGUF, or a checkpoint's folder. */
    const char *engram;
    /* The files hold zeros in place of their weights, and may lack the tables: good to describe and
     * to plan. */
    bool headers_only;
} rq_open_options;

rq_status rq_model_open_with(rq_model **out, const char *path, rq_open_options options,
                             rq_error *err);

/* How a model was opened, so that another process can open the same. */
typedef struct {
    rq_path path, engram; /* as they were given, or empty */
    /* Of a synthetic model: each means what it does in rq_synthetic_spec. */
    char preset[64];
    int layers, experts, vocab;
    size_t engram_bytes;
    bool skewed, overlap_experts;
    rq_drafter_kind drafter;
} rq_origin;

const rq_origin *rq_model_origin(const rq_model *model);

/* Only a model of headers can. */
bool rq_model_lacks_tables(const rq_model *model);
void rq_model_close(rq_model *model);

rq_architecture rq_model_architecture(const rq_model *model);

/* "MTP" or "DSpark". */
const char *rq_drafter_name(rq_drafter_kind kind);

/* Gives the model the drafter at `path` or, if that is NULL, the one in its checkpoint or near
 * its GGUF. It gets none if there is none, or with `wanted` none of that kind. */
rq_status rq_model_find_drafter(rq_model *model, const char *path, rq_drafter_kind wanted,
                                rq_error *err);
void rq_model_drop_drafter(rq_model *model);
/* For a model that has one. Empty if it was made in memory. */
const char *rq_model_drafter_path(const rq_model *model);

/* Fails once a file of the model or its drafter has been written to or cut short: nothing computed
 * since the last check that passed can then be trusted. Any thread may call. */
rq_status rq_model_check_files(const rq_model *model, rq_error *err);

/* Stops counting the files' pages as this process's memory, once a device has copied what it needs.
 * They can still be read. */
void rq_model_release_files(const rq_model *model);

/* With its drafter, for as long as it has one. */
const rq_network *rq_model_network(const rq_model *model);
const rq_network *rq_model_network_alone(const rq_model *model);
const char *rq_model_name(const rq_model *model);
/* The longest sequence that the model was made for. */
int rq_model_context(const rq_model *model);
/* As far as the files tell. */
const rq_chat_format *rq_model_chat_format(const rq_model *model);
/* NULL if the files state it. Otherwise it is a guess, and this clause gives the grounds. */
const char *rq_model_revision_hint(const rq_model *model);

/* Each means what the member of that name does in rq_sampling. */
typedef struct {
    float temperature;
    int top_k;
    float top_p, min_p, repetition_penalty, presence_penalty, frequency_penalty;
} rq_sampling_defaults;

/* For a request that sets none: what generation_config.json or a GGUF's general.sampling keys say,
 * and for the rest the value that changes nothing. */
rq_sampling_defaults rq_model_sampling(const rq_model *model);

/* Reads the vocabulary, which the caller frees. */
rq_status rq_model_vocabulary(rq_vocabulary *out, const rq_model *model, rq_error *err);

#endif
