/* Wording a failure for the user. */
#ifndef RQ_BASE_ERROR_H
#define RQ_BASE_ERROR_H

#include "base/common.h"
#include "rorqual.h"

/* Fills *err, which may be NULL. */
void rq_error_set(rq_error *err, rq_status status, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Fills *err and yields `status`. A macro, so that analysers see that it is never RQ_OK. */
#define rq_fail(err, status, ...) (rq_error_set((err), (status), __VA_ARGS__), (status))

#define rq_fail_memory(err) rq_fail((err), RQ_ERR_MEMORY, "out of memory")

void rq_notify(rq_notices notices, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Returns from the calling function if `call` fails. For functions with nothing to release. */
#define RQ_TRY(call)                                                                               \
    do {                                                                                           \
        const rq_status try_status_ = (call);                                                      \
        if (try_status_ != RQ_OK)                                                                  \
            return try_status_;                                                                    \
    } while (0)

#endif
