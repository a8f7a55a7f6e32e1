/* Moves weights from a model into a target, a slice of rows at a time, changing their type. */
#ifndef RQ_CONVERT_WRITER_H
#define RQ_CONVERT_WRITER_H

#include "base/pool.h"
#include "convert/quantise/encode.h"
#include "convert/target.h"

enum { RQ_SLICE_ROWS = 64 }; /* divides an output group's rows */

typedef struct {
    const rq_weights *weights;
    const rq_type *types;
    rq_target *target;
    rq_pool *pool;
    const rq_catalog *files; /* pages that lie in these are dropped once read */
    rq_progress progress;

    int done; /* weights that are in the target, from the first */
    double next_mark;
    uint64_t values_done, values_total;
    size_t slice_values;
    float *scratch; /* for each thread, a slice's values and then its bytes */
} rq_writer;

/* Fill the members above `done` and zero the rest. Starts the target. */
rq_status rq_writer_start(rq_writer *writer, rq_error *err);
void rq_writer_free(rq_writer *writer);

/* Whether the weight's bytes depend on what is known of its inputs. */
bool rq_is_guided(const rq_writer *writer, int weight);

/* Writes one weight, on all threads. Its rows, over all its matrices, fall into `parts` equal
 * parts, each with its own guidance. */
rq_status rq_writer_weight(rq_writer *writer, int weight, const rq_guidance *guidance, int parts,
                           rq_error *err);
/* Writes one matrix of a weight, on the calling worker. */
rq_status rq_writer_matrix(const rq_writer *writer, int worker, int weight, int matrix,
                           rq_guidance guidance, rq_error *err);
/* Notes that the first `done` weights are written. Now and then, it makes that safe on disk. */
rq_status rq_writer_advance(rq_writer *writer, int done, rq_error *err);

/* The narrowest GGUF type that holds the weight's values exactly. */
rq_type rq_exact_type(const rq_weight *weight);
/* Decodes rows of a matrix, and refuses values that `type` cannot take, naming the tensor. */
rq_status rq_read_rows(float *out, const rq_weight *weight, int matrix, int first, int rows,
                       rq_type type, rq_error *err);
/* Once rows have been read, keeps them from counting as this process's memory. */
void rq_release_rows(const rq_catalog *files, const rq_tensor *source, int first, int rows);

#endif
