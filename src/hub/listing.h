/* The files of a repository, and which of them make one model. */
#ifndef RQ_HUB_LISTING_H
#define RQ_HUB_LISTING_H

#include "hub/http.h"

enum { HUB_SHA1_DIGITS = 40, HUB_SHA256_DIGITS = 64, HUB_MAX_PATH = 512 };

typedef struct {
    char path[HUB_MAX_PATH]; /* printable, and inside the repository */
    /* A large file's SHA-256, or a small one's Git hash. Empty if the server withheld it. */
    char digest[HUB_SHA256_DIGITS + 1];
    uint64_t size;
    bool wanted;
} hub_file;

/* Zero it to start, and free `files` even after a failure. */
typedef struct {
    char commit[HUB_SHA1_DIGITS + 1];
    hub_file *files;
    size_t count;
} hub_listing;

rq_status hub_list(hub_listing *out, hub_client *client, const hub_request *request,
                   const char *repository, rq_error *err);
/* Marks the files that are wanted. *entry is the path to open, or "" for the folder. `quant` may be
 * empty. */
rq_status hub_choose(const char **entry, hub_listing *listing, const char *repository,
                     const char *quant, rq_error *err);

#endif
