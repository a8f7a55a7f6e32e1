/* A file's checksum as the Hub lists it: SHA-256, or for a small file Git's SHA-1. */
#ifndef RQ_HUB_DIGEST_H
#define RQ_HUB_DIGEST_H

#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>

#include "base/common.h"

typedef struct {
    const char *expected; /* in hexadecimal */
    const struct nettle_hash *hash;
    union {
        struct sha256_ctx sha256;
        struct sha1_ctx sha1;
    } state;
    uint64_t size, done; /* of the file's bytes */
} hub_digest;

void hub_digest_start(hub_digest *out, const char *expected, uint64_t size);
void hub_digest_add(hub_digest *digest, const void *data, size_t size);
/* Adds a file's bytes from `done` to `end`. False if they cannot be read. */
bool hub_digest_read(hub_digest *digest, int fd, uint64_t end, rq_progress progress);
/* Ends the digest. */
bool hub_digest_is_right(hub_digest *digest);

#endif
