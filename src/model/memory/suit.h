/* How a model suits a machine, and which published file suits it best. */
#ifndef RQ_MODEL_MEMORY_SUIT_H
#define RQ_MODEL_MEMORY_SUIT_H

#include "model/memory/plan.h"

/* From the fastest to the slowest. */
typedef enum {
    RQ_FITS_GPU,
    RQ_FITS_GPU_AND_HOST,
    RQ_FITS_CPU,
    RQ_FITS_NOWHERE, /* it runs, but reads weights from the disk all the time */
} rq_fit;

rq_fit rq_plan_fit(const rq_plan *plan);

typedef struct {
    const char *name; /* as `pull` takes it */
    const char *title;
    int download_gib;
    int weights_gib; /* less Engram's tables, which stay on disk */
} rq_published_file;

typedef struct {
    const rq_published_file *file; /* never NULL */
    rq_fit fit;
    const rq_published_file *larger; /* the largest that fits too, if more slowly; or NULL */
} rq_suggestion;

/* It goes by published sizes alone; a plan from the file's headers has the last word. */
rq_suggestion rq_suggest_file(const rq_device *device, const rq_device_info *info);

#endif
