/* Converting a model, and its drafter, to GGUF. */
#ifndef RQ_CONVERT_CONVERT_H
#define RQ_CONVERT_CONVERT_H

#include "convert/calibrate/observe.h"
#include "convert/target.h"

enum { RQ_MAX_OVERRIDES = 64 };

/* All that it points to must outlive the conversion. */
typedef struct {
    const char *path;
    const char *recipe; /* or NULL, with `fit_bytes` */
    uint64_t fit_bytes; /* the most that the model's files may total, but for Engram's tables */
    const char *const *overrides; /* each "PATTERN=TYPE"; the last that matches wins */
    int override_count;
    const char *importance_path; /* or NULL */
    const rq_corpus *corpus;     /* to calibrate on, or NULL */
    const char *corpus_name;
    const rq_chat_format *revision; /* NULL keeps the model's */
    uint64_t part_bytes;            /* 0 for one file */
    bool skip_drafter;
    int threads;
    rq_progress progress;
} rq_convert_spec;

/* One GGUF, whole or in parts. */
typedef struct {
    const rq_weights *weights;
    rq_type *types;
    rq_target *target;
} rq_planned_file;

typedef struct {
    int resumed;   /* weights that an earlier attempt had finished */
    int unguided;  /* weights that would gain from an importance entry, and had none */
    int unreached; /* experts that the text never reached */
} rq_convert_notes;

typedef struct rq_conversion rq_conversion;

/* Decides every type and size, and writes nothing. Close it even if this fails. */
rq_status rq_conversion_plan(rq_conversion **out, const rq_model *model,
                             const rq_convert_spec *spec, rq_error *err);
/* The model's file, then the drafter's if there is one; NULL past the last. */
const rq_planned_file *rq_conversion_file(const rq_conversion *conversion, int index);
/* If it fails for a cause that may pass, such as a full disk, the same call later carries on. */
rq_status rq_conversion_run(rq_convert_notes *notes, rq_conversion *conversion, rq_error *err);
void rq_conversion_close(rq_conversion *conversion);

#endif
