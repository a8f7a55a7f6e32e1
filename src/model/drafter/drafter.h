/* A model's drafter: an MTP block or DSpark's stages, in a checkpoint or in a GGUF of its own. */
#ifndef RQ_MODEL_DRAFTER_DRAFTER_H
#define RQ_MODEL_DRAFTER_DRAFTER_H

#include "model/contents.h"

#define RQ_LLAMA_DSPARK "dflash"
#define RQ_DS4_MTP "deepseek4_mtp_support"
#define RQ_DS4_DSPARK "deepseek4-dspark"
#define RQ_DS4_DSPARK_V41 "deepseek41-dspark"
/* In llama.cpp's files, marks a drafter of V4.1. */
#define RQ_SINGLE_PASS_KEY RQ_LLAMA_DSPARK ".hyper_connection.single_pass"
/* The GGUF key in which a drafter records its model's rq_model_signature(). */
#define RQ_SIGNATURE_KEY "rorqual.drafts_for"

/* Whose GGUF names the weights have. Their official names are the same either way. */
typedef enum { RQ_DIALECT_LLAMA_CPP, RQ_DIALECT_DS4 } rq_drafter_dialect;

/* Zero it to start. It borrows from its model, and must not move. */
struct rq_drafter {
    rq_network network; /* the model's, with the drafter */
    rq_weights weights; /* the drafter's own; they point into `network` */
    rq_config config;   /* as llama.cpp's file of it states it */
    rq_path path;

    /* llama.cpp keeps MTP's two projections side by side, as [width][2 width]. */
    rq_tensor joined;
    void *rearranged; /* the bytes of whichever of the two forms its files lack */

    /* Its files, unless they are the model's. */
    rq_catalog catalog;
    rq_gguf gguf;
    rq_model *checkpoint;
};

/* Tells models of one shape apart, and is the same for all quantisations of one. */
uint32_t rq_model_signature(const rq_tensor *final_norm);

/* Sizes and lists the weights, which get no type or data. `settings` has the kind and, for DSpark,
 * all else that is no tensor. Close `out` even if this, or any call below, fails. */
rq_status rq_drafter_lay_out(rq_drafter *out, const rq_model *model,
                             const rq_draft_network *settings, int markov_rank,
                             rq_drafter_dialect dialect, rq_error *err);
/* Copies the model's tensors into `network` again, for a model that got its data since. */
void rq_drafter_follow_model(rq_drafter *drafter, const rq_model *model);
/* Lists `joined` in place of the two projections. */
void rq_drafter_list_joined(rq_drafter *drafter);
void rq_drafter_close(rq_drafter *drafter);

/* Reads the drafter at `path`, a GGUF or another checkpoint, or if that is NULL the one in the
 * model's own checkpoint. Its kind is RQ_DRAFTER_NONE if a checkpoint has none. */
rq_status rq_drafter_read(rq_drafter *out, const rq_model *model, const char *path, rq_error *err);

/* A GGUF that is named as a drafter. */
typedef struct {
    rq_path path;
    uint64_t size;
    int rank;           /* lower is better */
    bool beside;        /* or else a folder up */
    bool other_release; /* than the model's, by their names */
} rq_drafter_candidate;

/* Fills `out` with those beside the model's GGUF, a folder up, or in a folder named dspark or mtp
 * in either place: best first, and unopened. Returns their number. */
size_t rq_list_drafters(rq_buffer *out, const rq_model *model, rq_drafter_kind wanted);

/* Reads a checkpoint's own drafter, and lists what llama.cpp's file of it holds. */
rq_status rq_drafter_export(rq_drafter *out, const rq_model *model, rq_error *err);
/* The architecture and the settings of its GGUF. */
void rq_drafter_to_gguf(rq_gguf_header *header, const rq_drafter *drafter,
                        rq_drafter_dialect dialect);
/* Adds its settings to a config.json. */
void rq_drafter_to_json(json_object *config, const rq_drafter *drafter);
/* Where its GGUF belongs, beside the model's. */
rq_path rq_drafter_path(const char *model_path, rq_drafter_kind kind);

#endif
