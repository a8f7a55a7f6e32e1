#include "backend/backend.h"

rq_status rq_fail_not_finite(rq_error *err)
{
    return rq_fail(err, RQ_ERR_FORMAT,
                   "the model computed a value that is not finite; if it does so with --exact too, "
                   "its weights are damaged, and otherwise please report it");
}
