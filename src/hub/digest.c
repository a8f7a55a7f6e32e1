#include "hub/digest.h"

#include <inttypes.h>
#include <nettle/base16.h>
#include <nettle/version.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"

enum { READ_STEP = 1 << 17, SHA256_DIGITS = 2 * SHA256_DIGEST_SIZE };

void hub_digest_start(hub_digest *out, const char *expected, uint64_t size)
{
    const bool large = strlen(expected) == SHA256_DIGITS;
    *out = (hub_digest){expected, large ? &nettle_sha256 : &nettle_sha1, .size = size};
    out->hash->init(&out->state);
    const rq_path git_header = rq_path_format("blob %" PRIu64, size);
    if (!large)
        out->hash->update(&out->state, strlen(git_header.text) + 1,
                          (const uint8_t *)git_header.text);
}

void hub_digest_add(hub_digest *digest, const void *data, size_t size)
{
    digest->hash->update(&digest->state, size, data);
    digest->done += size;
}

bool hub_digest_read(hub_digest *digest, int fd, uint64_t end, rq_progress progress)
{
    uint8_t bytes[READ_STEP];
    while (digest->done < end) {
        const ssize_t got =
            pread(fd, bytes, RQ_MIN(READ_STEP, end - digest->done), (off_t)digest->done);
        if (got <= 0)
            return false;
        hub_digest_add(digest, bytes, (size_t)got);
        if (progress.report)
            progress.report(progress.user, digest->done, end);
    }
    return true;
}

bool hub_digest_is_right(hub_digest *digest)
{
    uint8_t bytes[SHA256_DIGEST_SIZE];
#if NETTLE_VERSION_MAJOR >= 4
    digest->hash->digest(&digest->state, bytes);
#else
    digest->hash->digest(&digest->state, digest->hash->digest_size, bytes);
#endif
    char digits[SHA256_DIGITS + 1] = "";
    base16_encode_update(digits, digest->hash->digest_size, bytes);
    return strcmp(digits, digest->expected) == 0;
}
