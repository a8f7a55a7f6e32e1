/* Reading GGUF: its keys, and its tensors' records. */
#ifndef RQ_FORMAT_GGUF_H
#define RQ_FORMAT_GGUF_H

#include "format/catalog.h"
#include "format/vocabulary.h"

#define RQ_GGUF_MAGIC "GGUF"
/* Takes a stem, the part's number from 1 and the number of parts. */
#define RQ_GGUF_PART_FORMAT "%s-%05d-of-%05d.gguf"
/* llama.cpp's tensor of all Engram's tables, one after another. */
#define RQ_GGUF_JOINED_TABLES "per_layer_token_embd.weight"
/* Only ds4's files of V4.1 have this key. */
#define RQ_GGUF_DS4_V41_KEY "deepseek41.num_hidden_layers"

enum { RQ_GGUF_VERSION = 3, RQ_GGUF_ALIGNMENT = 32, RQ_GGUF_MAX_PARTS = 1000 };

typedef enum {
    RQ_GGUF_U8,
    RQ_GGUF_I8,
    RQ_GGUF_U16,
    RQ_GGUF_I16,
    RQ_GGUF_U32,
    RQ_GGUF_I32,
    RQ_GGUF_F32,
    RQ_GGUF_BOOL,
    RQ_GGUF_STRING,
    RQ_GGUF_ARRAY,
    RQ_GGUF_U64,
    RQ_GGUF_I64,
    RQ_GGUF_F64,
    RQ_GGUF_TYPE_COUNT
} rq_gguf_type;

/* Of tokenizer.ggml.token_type. */
enum { RQ_TOKEN_NORMAL = 1, RQ_TOKEN_CONTROL = 3, RQ_TOKEN_USER_DEFINED = 4, RQ_TOKEN_UNUSED = 5 };

/* Borrowed from the file, which holds all of its values. */
typedef struct {
    rq_string name;
    rq_string stored;  /* the key and its value, as they lie in the file */
    rq_gguf_type type; /* of the value, or of an array's elements */
    bool array;
    uint64_t count; /* 1 unless it is an array */
    const uint8_t *values;
} rq_gguf_key;

typedef struct {
    rq_gguf_key *keys;
    size_t key_count;
    int absent_part; /* of a split file, the number of one that rq_gguf_open() did without, or 0 */
} rq_gguf;

/* The bytes of one value; 0 for a string or an array. */
size_t rq_gguf_type_size(rq_gguf_type type);
bool rq_is_gguf(rq_mapping file);
/* Whether these first bytes of a file are a GGUF header that is sound so far, but not whole. */
bool rq_gguf_header_goes_on(rq_mapping start);

/* Reads one file's keys, and adds its tensors to `catalog`. Free both even if it fails. */
rq_status rq_gguf_parse(rq_gguf *out, rq_catalog *catalog, rq_mapping file, const char *path,
                        rq_error *err);
/* The same for a path. Any part of a split file brings in all of them, and the first one's keys.
 *
 * Users swap a part that holds only Engram's tables for another model's, or keep it elsewhere. So
 * its split keys do not count, and it may be absent. */
rq_status rq_gguf_open(rq_gguf *out, rq_catalog *catalog, const char *path, rq_error *err);
/* Given the path of one part, that of another. */
rq_path rq_gguf_part_path(const char *path, int number);
void rq_gguf_free(rq_gguf *gguf);

/* NULL if there is none. */
const rq_gguf_key *rq_gguf_find(const rq_gguf *gguf, const char *name);
/* Value `index` of a key that holds any kind of number or a boolean. `key` may be NULL. */
bool rq_gguf_number(double *out, const rq_gguf_key *key, uint64_t index);
/* A key's value if it is a whole number from 0 to INT32_MAX; else `fallback`. */
int rq_gguf_count(const rq_gguf *gguf, const char *name, int fallback);
/* Borrowed; empty if there is no such string. */
rq_string rq_gguf_string(const rq_gguf *gguf, const char *name);
/* Copies a string, as rq_copy_printable does. Gives "" and false if there is no such string. */
bool rq_gguf_text(char *out, size_t capacity, const rq_gguf *gguf, const char *name);

/* The vocabulary under tokenizer.ggml, whose strings stay in the file. */
rq_status rq_gguf_vocabulary(rq_vocabulary *out, const rq_gguf *gguf, const char *path,
                             rq_error *err);

#endif
