/* Drives the forward pass directly, with no engine above it. */
#ifndef RQ_TESTS_DRIVER_H
#define RQ_TESTS_DRIVER_H

#include "model/forward.h"

typedef struct {
    const rq_network *network;
    rq_backend *be;
    int32_t *pages; /* [sequences][pages_each], shuffled */
    int pages_each;
} driver;

/* Tokens `position` to `position + rows - 1` of `tokens`, for one of the driver's sequences. */
typedef struct {
    int sequence;
    const int32_t *tokens;
    int position, rows;
} feed;

/* Opens the named device with `options.tails` sequences of `options.context` tokens, and fills the
 * cache with NaN. Skips the test if the device cannot be used. */
driver driver_open(const char *device, const rq_network *network, rq_backend_options options);
void driver_close(driver *d);

/* Runs one batch. `logits` receives a row for each token, and may be NULL. */
void driver_step(const driver *d, float *logits, const feed *feeds, int count);
/* The same for a batch that skips. */
void driver_skip(const driver *d, const feed *feeds, int count);

#endif
