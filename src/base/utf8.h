/* UTF-8 that arrives in pieces, or damaged. */
#ifndef RQ_BASE_UTF8_H
#define RQ_BASE_UTF8_H

#include "base/buffer.h"
#include "base/error.h"

enum { RQ_UTF8_MAX = 4, RQ_UTF8_INVALID = -1, RQ_UTF8_UNFINISHED = -2 };

/* The length of a character that starts with `lead`; 0 if none does. */
static inline size_t rq_utf8_length(uint8_t lead)
{
    return lead < 0x80   ? 1
           : lead < 0xC2 ? 0
           : lead < 0xE0 ? 2
           : lead < 0xF0 ? 3
           : lead < 0xF5 ? 4
                         : 0;
}

/* Reads the character that `text`, which is not empty, starts with, and returns its length. *code
 * is its code point; or RQ_UTF8_INVALID, for bytes that one U+FFFD stands in for; or
 * RQ_UTF8_UNFINISHED, if more bytes could complete it. */
size_t rq_utf8_read(int32_t *code, const char *text, size_t size);

/* Returns the length. */
size_t rq_utf8_write(uint8_t out[RQ_UTF8_MAX], int32_t code);

/* The length of the longest start of `text` that is whole, valid characters. */
size_t rq_utf8_valid(const char *text, size_t size);
/* Refuses text that is not UTF-8 with RQ_ERR_ARGUMENT. `what` is the subject of the message. */
rq_status rq_utf8_require(const char *text, size_t size, const char *what, rq_error *err);

/* Appends `text` with U+FFFD for what is invalid, and returns how many bytes it took: if `more` may
 * follow, an unfinished last character is left. */
size_t rq_utf8_repair(rq_buffer *out, const char *text, size_t size, bool more);

#endif
