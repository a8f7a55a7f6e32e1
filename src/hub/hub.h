/* Downloading models from the Hugging Face Hub, into the cache that its own tools use. */
#ifndef RQ_HUB_HUB_H
#define RQ_HUB_HUB_H

#include <time.h>

#include "base/file.h"
#include "model/model.h"

#define HUB_NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
#define HUB_MAIN "main" /* the revision that a name alone stands for */

/* What the user is told on the way. */
typedef struct {
    void (*notice)(void *user, const char *text);
    /* One of the models to choose from, by a name that picks it. An error follows the last. */
    void (*offer)(void *user, const char *name, uint64_t bytes);
    /* Starts a stretch of slow work, and ends the one before. */
    rq_progress (*begin)(void *user, const char *activity);
    void *user;
} hub_listener;

typedef struct {
    const char *name;     /* OWNER/REPO or OWNER/REPO:QUANT, each of HUB_NAME_CHARACTERS */
    const char *revision; /* a branch, a tag or a commit */
    const char *endpoint; /* with no slash at its end */
    const char *token;    /* or NULL */
    const char *cache;    /* the folder that holds models--OWNER--REPO */
    const char *scratch;  /* a folder for temporary files */
    bool no_drafter;
    bool no_tables; /* leaves out a file that holds only Engram's tables */
    int patience;   /* seconds of silence after which a request is made again */
    hub_listener listener;
} hub_request;

/* The next two give the path of the model: a GGUF, its first part, or a checkpoint folder. */

/* From an earlier pull, with no network. Empty if there was none. */
rq_status hub_find_pulled(rq_path *out, const hub_request *request, rq_error *err);
/* Downloads what is missing or damaged, unless the headers show a model that cannot run. */
rq_status hub_pull(rq_path *out, const hub_request *request, rq_error *err);

/* What a pull would leave, as temporary sparse files that hold only the headers. */
typedef struct {
    rq_model *model;
    rq_path folder, root;   /* the temporary folder, and the repository's top within it */
    uint64_t missing_bytes; /* what a pull would download */
} hub_outline;

/* Leaves the cache as it is. Close `out` even if this fails. */
rq_status hub_look(hub_outline *out, const hub_request *request, rq_error *err);
void hub_outline_close(hub_outline *outline);

/* A model in the cache; or, with no `path`, what its repository holds beside its pulled models. */
typedef struct {
    rq_path name, revision, path;
    uint64_t bytes; /* with the drafters beside it, which other models may share */
    time_t time;    /* of the pull */
} hub_pulled;

typedef void hub_pulled_visitor(void *user, const hub_pulled *model);
/* In order of name. Repositories that only other programs have downloaded are left out. */
rq_status hub_list_pulled(const char *cache, hub_pulled_visitor *visit, void *user, rq_error *err);

/* Removes the model that hub_find_pulled() gives, but for files that another still needs; or with
 * `all`, its repository's whole folder. *freed is the bytes that this gave back. */
rq_status hub_remove(uint64_t *freed, const hub_request *request, bool all, rq_error *err);

#endif
