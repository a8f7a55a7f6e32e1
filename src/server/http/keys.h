/* The API keys that a server takes. */
#ifndef RQ_SERVER_HTTP_KEYS_H
#define RQ_SERVER_HTTP_KEYS_H

#include "base/error.h"
#include "text/span.h"

/* Zero it for none. */
typedef struct {
    rq_buffer text; /* each key is followed by a NUL */
    int count;
} server_keys;

/* Copies `key`, less the white space at its ends, which no header can carry. A refusal names
 * `source`, and never the key. */
rq_status server_keys_add(server_keys *keys, rq_string key, const char *source, rq_error *err);
/* A key on each line, but for empty lines and those that start with #. It must have one. */
rq_status server_keys_read(server_keys *keys, const char *path, rq_error *err);
void server_keys_free(server_keys *keys);

/* The number of the key that `given` is, from 1, or 0. Its time does not depend on how much of
 * `given` is right. */
int server_keys_find(const server_keys *keys, const char *given);

#endif
