/* Quantising with error feedback from each matrix's inputs on some text, a layer at a time. */
#ifndef RQ_CONVERT_CALIBRATE_CALIBRATE_H
#define RQ_CONVERT_CALIBRATE_CALIBRATE_H

#include "convert/calibrate/observe.h"
#include "convert/writer.h"

/* Writes every weight of `model` that `writer` lacks. The corpus must be within
 * rq_observe_capacity. Counts the experts that no token reached. */
rq_status rq_calibrate(int *unreached, rq_writer *writer, const rq_model *model,
                       const rq_corpus *corpus, rq_progress progress, rq_error *err);

#endif
