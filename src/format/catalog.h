/* The tensors that a set of mapped files holds, by name, whatever the kind of file. */
#ifndef RQ_FORMAT_CATALOG_H
#define RQ_FORMAT_CATALOG_H

#include "base/file.h"
#include "format/tensor.h"

enum {
    RQ_MAX_DIMS = 4,
    RQ_MAX_NAME = 160,
    RQ_MAX_RECORDS = 1 << 20, /* Pro has 145,116 */
    /* Types of a record, beside those of rq_type. */
    RQ_RECORD_BYTES = -1, /* packed FP4 codes, or E8M0 scales */
    RQ_RECORD_UNKNOWN = -2,
};

/* Unless its type is unknown, all of its data is inside a file. */
typedef struct {
    char *name; /* printable ASCII */
    int type;
    char type_name[24];         /* as the file has it, for messages */
    uint64_t dims[RQ_MAX_DIMS]; /* fastest first, padded with ones */
    const uint8_t *data;
} rq_record;

/* Zero it to start. */
typedef struct {
    rq_buffer records; /* of rq_record */
    rq_buffer files;   /* of rq_catalog_file */
    bool headers_only; /* the tensors' data is absent, and reads as zeros */
} rq_catalog;

typedef struct {
    rq_mapping mapping;
    char *path;
} rq_catalog_file;

/* Within a name, `from` becomes `to`. The name is read with a '^' before it. */
typedef struct {
    const char *from, *to;
} rq_alias;

/* Copies text from a file so that it is safe in a message: cut to fit, and ASCII only. */
void rq_copy_printable(char *out, size_t capacity, const char *text, size_t size);

/* Maps a file until the catalog is freed. */
rq_status rq_catalog_map(rq_mapping *out, rq_catalog *catalog, const char *path, rq_error *err);
/* Adds `record` under a copy of `name`, its data being at `offset` in `data`, a part of the file
 * `path`. Returns its size in *bytes, having checked that it fits. */
rq_status rq_catalog_add(uint64_t *bytes, rq_catalog *catalog, rq_record record, const char *name,
                         rq_mapping data, uint64_t offset, const char *path, rq_error *err);
/* Applies the aliases in turn to every name and makes the catalog searchable. A name that two
 * tensors have is refused. */
rq_status rq_catalog_finish(rq_catalog *catalog, const rq_alias *aliases, size_t count,
                            const char *path, rq_error *err);
/* Hands the mapped files of `from` to `catalog`. */
rq_status rq_catalog_take_files(rq_catalog *catalog, rq_catalog *from, rq_error *err);
void rq_catalog_free(rq_catalog *catalog);

size_t rq_catalog_count(const rq_catalog *catalog);
const rq_record *rq_catalog_record(const rq_catalog *catalog, size_t index);
/* Once finished. NULL if there is none. */
const rq_record *rq_catalog_find(const rq_catalog *catalog, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
/* NULL past the last one. */
const rq_catalog_file *rq_catalog_file_at(const rq_catalog *catalog, size_t index);

#endif
