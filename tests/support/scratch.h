/* Files that a test makes, in a folder that goes when the program ends. */
#ifndef RQ_TESTS_SCRATCH_H
#define RQ_TESTS_SCRATCH_H

#include "base/file.h"

rq_path scratch_path(const char *name);
rq_path scratch_file(const char *name, const void *data, size_t size);

/* Fails the test unless `status` is `expected` and the message holds `words`. */
void assert_refused(rq_status status, const rq_error *err, rq_status expected, const char *words);

#endif
