/* The fields of a message between ranks. A number takes 64 bits, and a run of bytes follows its
 * size. All is little-endian, as the machines are. */
#ifndef RQ_RANKS_FIELDS_H
#define RQ_RANKS_FIELDS_H

#include "base/buffer.h"
#include "base/error.h"

void rq_put_number(rq_buffer *out, int64_t number);
void rq_put_bytes(rq_buffer *out, const void *data, size_t size);
void rq_put_text(rq_buffer *out, const char *text);

/* Reads a message, which nothing vouches for. From the first field that is missing or out of range,
 * each gives its least value, so a reader need check only once, at its end. */
typedef struct {
    const char *at;
    size_t left;
    const char *wrong; /* the name of that field */
} rq_fields;

rq_fields rq_fields_of(const rq_buffer *message);
/* Marks `name` as wrong, unless it is `sound`. */
void rq_fields_expect(rq_fields *in, const char *name, bool sound);
/* Fails if a field was wrong, or bytes are left. */
rq_status rq_fields_end(const rq_fields *in, rq_error *err);

int64_t rq_take_number(rq_fields *in, const char *name, int64_t least, int64_t most);
bool rq_take_flag(rq_fields *in, const char *name);
/* They lie in the message. */
const char *rq_take_bytes(size_t *size, rq_fields *in, const char *name, size_t most);
void rq_take_text(char *out, size_t capacity, rq_fields *in, const char *name);
/* Exactly `count` of them, each from 0 and below `limit`. */
void rq_take_indices(int32_t *out, int count, rq_fields *in, const char *name, int limit);

#endif
