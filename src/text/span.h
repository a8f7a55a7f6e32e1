/* Borrowed runs of bytes. */
#ifndef RQ_TEXT_SPAN_H
#define RQ_TEXT_SPAN_H

#include <string.h>

#include "base/buffer.h"
#include "format/vocabulary.h"

static inline rq_string rq_string_of(const char *text)
{
    return (rq_string){text, strlen(text)};
}

/* Until the buffer next changes. */
static inline rq_string rq_string_in(const rq_buffer *buffer)
{
    return (rq_string){buffer->size ? buffer->data : "", buffer->size};
}

/* As strcmp. */
static inline int rq_string_compare(rq_string a, rq_string b)
{
    const int order = a.size && b.size ? memcmp(a.data, b.data, RQ_MIN(a.size, b.size)) : 0;
    return order ? order : (a.size > b.size) - (a.size < b.size);
}

static inline bool rq_string_is(rq_string string, const char *text)
{
    return !rq_string_compare(string, rq_string_of(text));
}

static inline bool rq_string_starts(rq_string string, rq_string start)
{
    return !rq_string_compare((rq_string){string.data, RQ_MIN(string.size, start.size)}, start);
}

/* What follows the first `skipped` bytes. */
static inline rq_string rq_string_after(rq_string string, size_t skipped)
{
    return skipped ? (rq_string){string.data + skipped, string.size - skipped} : string;
}

/* If `rest` starts with `word`, moves it past that and returns true. */
static inline bool rq_string_take(rq_string *rest, const char *word)
{
    const bool found = rq_string_starts(*rest, rq_string_of(word));
    *rest = rq_string_after(*rest, found ? strlen(word) : 0);
    return found;
}

#endif
