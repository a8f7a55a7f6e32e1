/* A repository at one commit: its files, which of them are wanted, and their place in the cache. */
#ifndef RQ_HUB_REPOSITORY_H
#define RQ_HUB_REPOSITORY_H

#include "hub/http.h"

enum { HUB_SHA1_DIGITS = 40, HUB_SHA256_DIGITS = 64, HUB_MAX_PATH = 512 };

typedef struct {
    char path[HUB_MAX_PATH]; /* printable, and inside the repository */
    /* A large file's SHA-256, or a small one's Git hash. Empty if the server withheld it. */
    char digest[HUB_SHA256_DIGITS + 1];
    uint64_t size;
    bool wanted;
} hub_file;

typedef struct {
    const hub_request *request;
    rq_path name;      /* OWNER/REPO */
    const char *quant; /* may be empty */
    rq_path folder;    /* in the cache */

    hub_client *client;
    char commit[HUB_SHA1_DIGITS + 1];
    hub_file *files;
    size_t count;
    const char *entry; /* the path of the model to open, or "" for the whole folder */
    /* Engram's tables, if the model's own files lack them, with the path of the part that they
     * stand for. That is empty if there is none. */
    hub_file table_part;
} hub_repository;

/* Fills the members that the request alone decides, and zeroes the rest. */
void hub_repository_name(hub_repository *out, const hub_request *request);
/* Fetches the commit and its list of files. Close it even if this fails. */
rq_status hub_repository_list(hub_repository *repo, rq_error *err);
void hub_repository_close(hub_repository *repo);

/* Fetches bytes of one file. Fills in the transfer's `name` and `size`. */
rq_status hub_get_file(const hub_repository *repo, const hub_file *file, hub_transfer *transfer,
                       rq_error *err);

#endif
