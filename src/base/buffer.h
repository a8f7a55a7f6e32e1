/* A growing run of bytes. */
#ifndef RQ_BASE_BUFFER_H
#define RQ_BASE_BUFFER_H

#include "base/common.h"

/* Zero it to start. Once anything is appended, `data` is followed by a NUL. An append that runs
 * out of memory sets `failed` and later ones do nothing, so a writer checks once, at its end. */
typedef struct {
    char *data;
    size_t size, capacity;
    bool failed;
} rq_buffer;

/* Adds `size` bytes and returns them for the caller to fill; NULL if the buffer has failed. */
void *rq_buffer_extend(rq_buffer *buffer, size_t size);
void rq_buffer_append(rq_buffer *buffer, const void *data, size_t size);
void rq_buffer_puts(rq_buffer *buffer, const char *text);
void rq_buffer_printf(rq_buffer *buffer, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Keeps the first `size` bytes, and the memory. */
void rq_buffer_truncate(rq_buffer *buffer, size_t size);
void rq_buffer_free(rq_buffer *buffer);

#endif
