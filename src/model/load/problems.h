/* Gathers all that is wrong with a model's files, so that one message can list it. */
#ifndef RQ_MODEL_LOAD_PROBLEMS_H
#define RQ_MODEL_LOAD_PROBLEMS_H

#include "base/buffer.h"
#include "base/error.h"

enum { RQ_MAX_PROBLEM_KINDS = 48, RQ_MAX_PROBLEM_TEXT = 200 };

/* Zero it to start. */
typedef struct {
    struct {
        char kind[RQ_MAX_PROBLEM_TEXT], example[RQ_MAX_PROBLEM_TEXT];
        int count;
    } found[RQ_MAX_PROBLEM_KINDS];
    int kinds;
} rq_problems;

/* Problems of the same `kind` are counted, and the first one's text stands for them all. */
void rq_problems_add(rq_problems *problems, const char *kind, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* RQ_OK if there are none. */
rq_status rq_problems_report(const rq_problems *problems, const char *path, rq_error *err);

#endif
