/* Reading and writing files. */
#ifndef RQ_BASE_FILE_H
#define RQ_BASE_FILE_H

#include "base/buffer.h"
#include "base/error.h"

/* A regular file, mapped read-only. `data` is NULL if it is empty. */
typedef struct {
    const uint8_t *data;
    size_t size;
} rq_mapping;

/* Refuses a Git LFS pointer, which stands in for a file that was never downloaded. The file
 * is watched until it is unmapped: see base/watch.h. */
rq_status rq_file_map(rq_mapping *out, const char *path, rq_error *err);
/* Accepts a zeroed mapping, and leaves one. */
void rq_file_unmap(rq_mapping *mapping);
/* Stops counting these bytes, and some around them, as this process's memory. They stay readable,
 * and cached. Does nothing unless they lie in the mapping. */
void rq_file_release(rq_mapping mapping, const uint8_t *data, size_t size);
/* memcpy, but quicker where `from` is in a mapped file that has not been read yet. */
void rq_file_copy(uint8_t *to, const uint8_t *from, size_t size);

/* Reads a file or a pipe, or standard input if `path` is NULL, dropping a leading BOM and reading
 * CRLF as LF. On success out->data is a string, and the caller's to free. */
rq_status rq_file_read_text(rq_buffer *out, const char *path, rq_error *err);

bool rq_is_file(const char *path);
bool rq_is_folder(const char *path);
/* Whether both paths exist and lead to one file. */
bool rq_is_same_file(const char *a, const char *b);
/* Makes a folder and those above it, where they are missing. */
rq_status rq_make_folder(const char *path, rq_error *err);

/* The names in a folder that match a shell pattern in any letter case, hidden ones aside: sorted,
 * and each followed by a NUL. The caller frees them, even after a failure. */
rq_status rq_folder_list(rq_buffer *out, const char *folder, const char *pattern, rq_error *err);

enum { RQ_PATH_MAX = 4096 };

/* Returned by value, so that a path needs no freeing. One that is too long is cut, and then fails
 * to open for its length. */
typedef struct {
    char text[RQ_PATH_MAX + 1];
} rq_path;

rq_path rq_path_format(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* The folder that holds `path`; "." if it names none. */
rq_path rq_path_parent(const char *path);
/* Whether a name from an untrusted source stays inside the folder that it is joined to. */
bool rq_path_is_inside(const char *name);

/* A file that appears under its name only when it is whole. Until then it is PATH.partial, locked
 * against other writers. */
typedef struct {
    int fd;
    rq_path path, partial;
} rq_output;

/* With `resume`, keeps what an earlier attempt left in the partial file. */
rq_status rq_output_open(rq_output *out, const char *path, bool resume, rq_error *err);
/* Several threads may write at once. */
rq_status rq_output_write(const rq_output *output, uint64_t offset, const void *data, size_t size,
                          rq_error *err);
/* Cuts or pads the file to `size`, flushes it and gives it its name. Fails if a mapped file, from
 * which it may have been made, has changed. */
rq_status rq_output_commit(rq_output *output, uint64_t size, rq_error *err);
/* Ends every opened output, committed or not. `keep` leaves a partial file for a later resume. */
void rq_output_close(rq_output *output, bool keep);

/* Writes a whole file through an rq_output. */
rq_status rq_file_write(const char *path, const void *data, size_t size, rq_error *err);
/* Fails, with both figures, unless the disk that would hold `path` has `bytes` free. */
rq_status rq_check_free_space(const char *path, uint64_t bytes, rq_error *err);

#endif
