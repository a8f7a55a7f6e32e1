/* Points each weight at its tensor in the files, having checked its type and shape. */
#ifndef RQ_MODEL_LOAD_BIND_H
#define RQ_MODEL_LOAD_BIND_H

#include "model/load/layout.h"

typedef enum { RQ_NAMING_GGUF, RQ_NAMING_OFFICIAL } rq_naming;

/* Finishes `catalog`, with other tools' names for the tensors turned into the standard ones. */
rq_status rq_standardise_names(rq_catalog *catalog, rq_naming naming, const char *path,
                               rq_error *err);

/* Its tensors that are Engram's tables, under any kind of file's names. */
size_t rq_count_tables(const rq_catalog *catalog);
/* Binds those among `weights`, under whichever names the catalog has. */
rq_status rq_bind_tables(const rq_weights *weights, const rq_catalog *catalog, const char *path,
                         rq_error *err);

/* Binds all the others. One that a file may lack, and does, leaves the list. One message lists
 * every kind of problem. Of the data, only the hash tables and the norms are read. */
rq_status rq_bind_weights(rq_weights *weights, const rq_shape *shape, const rq_catalog *catalog,
                          rq_naming naming, const char *path, rq_error *err);

#endif
