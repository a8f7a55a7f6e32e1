/* Building the header of a GGUF. */
#ifndef RQ_FORMAT_GGUF_WRITE_H
#define RQ_FORMAT_GGUF_WRITE_H

#include "format/gguf.h"

/* Zero it to start. Running out of memory shows at rq_gguf_header_finish. */
typedef struct {
    rq_buffer keys, records;
    uint64_t key_count, record_count;
    uint64_t data_bytes; /* of the tensors so far, with their padding */
} rq_gguf_header;

/* `type` is one of up to 32 bits. */
void rq_gguf_put_number(rq_gguf_header *header, const char *name, rq_gguf_type type, double value);
void rq_gguf_put_text(rq_gguf_header *header, const char *name, const char *text);
/* `values` are already of `type`; for strings, they are rq_string. */
void rq_gguf_put_array(rq_gguf_header *header, const char *name, rq_gguf_type type,
                       const void *values, size_t count);
/* Copies a key of another file. */
void rq_gguf_put_key(rq_gguf_header *header, const rq_gguf_key *key);
void rq_gguf_put_vocabulary(rq_gguf_header *header, const rq_vocabulary *vocabulary);

/* Records a stack of `count` matrices with the type and size of `matrix`, and returns the offset of
 * its data from the end of the header. */
uint64_t rq_gguf_put_tensor(rq_gguf_header *header, const char *name, const rq_tensor *matrix,
                            int count);

/* Appends the whole header, padded, to `out`. */
rq_status rq_gguf_header_finish(rq_buffer *out, const rq_gguf_header *header, rq_error *err);
void rq_gguf_header_free(rq_gguf_header *header);

#endif
