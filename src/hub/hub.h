/* Downloading models from the Hugging Face Hub, into the cache that its own tools use. */
#ifndef RQ_HUB_HUB_H
#define RQ_HUB_HUB_H

#include "base/file.h"

typedef struct {
    const char *name;     /* OWNER/REPO or OWNER/REPO:QUANT, each of [-_.a-zA-Z0-9] */
    const char *revision; /* a branch, a tag or a commit */
    const char *endpoint; /* with no slash at its end */
    const char *token;    /* or NULL */
    const char *cache;    /* the folder that holds models--OWNER--REPO */
    bool prefer_cached;   /* use no network if an earlier pull of the name is whole */
    int patience;         /* seconds of silence after which a request is made again */
    rq_progress progress; /* in bytes */
    void (*announce)(int files, uint64_t missing_bytes); /* before any download */
} hub_request;

/* Gives the path of the model: a GGUF, its first part, or a checkpoint folder. */
rq_status hub_pull(rq_path *out, const hub_request *request, rq_error *err);

#endif
