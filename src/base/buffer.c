#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { FIRST_CAPACITY = 64 };

void *rq_buffer_extend(rq_buffer *buffer, size_t size)
{
    if (size > SIZE_MAX / 4 - buffer->size)
        buffer->failed = true;
    if (buffer->failed)
        return NULL;
    const size_t need = buffer->size + size + 1;
    if (need > buffer->capacity) {
        const size_t capacity = RQ_MAX(RQ_MAX(need, 2 * buffer->capacity), FIRST_CAPACITY);
        char *data = realloc(buffer->data, capacity);
        if (!data) {
            buffer->failed = true;
            return NULL;
        }
        buffer->data = data;
        buffer->capacity = capacity;
    }
    char *added = buffer->data + buffer->size;
    buffer->size += size;
    added[size] = '\0';
    return added;
}

void rq_buffer_append(rq_buffer *buffer, const void *data, size_t size)
{
    void *added = rq_buffer_extend(buffer, size);
    if (added && size)
        memcpy(added, data, size);
}

void rq_buffer_puts(rq_buffer *buffer, const char *text)
{
    rq_buffer_append(buffer, text, strlen(text));
}

void rq_buffer_printf(rq_buffer *buffer, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, args);
    va_end(args);
    char *added = rq_buffer_extend(buffer, size);
    if (!added)
        return;
    va_start(args, format);
    vsnprintf(added, size + 1, format, args);
    va_end(args);
}

void rq_buffer_truncate(rq_buffer *buffer, size_t size)
{
    if (size < buffer->size) {
        buffer->size = size;
        buffer->data[size] = '\0';
    }
}

void rq_buffer_free(rq_buffer *buffer)
{
    free(buffer->data);
    *buffer = (rq_buffer){0};
}
