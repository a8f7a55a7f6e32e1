/* For timing a model while its Engram tables are on a disk, and not in the system's file cache. */
#ifndef RQ_MEASURE_COLD_TABLES_H
#define RQ_MEASURE_COLD_TABLES_H

#include "backend/backend.h"

/* A network whose tables are all in files. */
typedef struct {
    rq_network network;
    rq_mapping copy;
} rq_filed_tables;

/* Borrows from `network`. Tables that are in no file are copied to one in the current folder, which
 * has no name. Sees to it that `options` do not keep them in RAM. `out` is to be closed even if
 * this fails. */
rq_status rq_filed_tables_open(rq_filed_tables *out, rq_backend_options *options,
                               const rq_network *network, rq_error *err);
void rq_filed_tables_close(rq_filed_tables *filed);

/* Asks the system to drop the tables from its cache. Some sandboxes and file systems do not. */
void rq_evict_tables(const rq_network *network);

/* Of rows at random, with no cache of ours. */
typedef struct {
    double row_seconds;     /* alone */
    double rows_a_second;   /* with RQ_DISK_TEST_READS in flight */
    double tokens_a_second; /* that those would serve */
} rq_disk_speed;

enum { RQ_DISK_TEST_READS = 256 };

rq_status rq_measure_disk(rq_disk_speed *out, const rq_network *network, rq_error *err);

#endif
