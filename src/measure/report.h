/* A check's results as text for a bug report. It holds no path, nor a name from the user's files.
 */
#ifndef RQ_MEASURE_REPORT_H
#define RQ_MEASURE_REPORT_H

#include "base/buffer.h"
#include "measure/check.h"

/* The release, the device and the host. */
void rq_report_machine(rq_buffer *out, const rq_plan *plan);
/* One model's shape, types and plan. `title` says which it is. */
void rq_report_model(rq_buffer *out, const char *title, const rq_model *model, const rq_plan *plan);
/* The errors and speed of each way that was finished, and why any failed. */
void rq_report_result(rq_buffer *out, const rq_check_result *result);

#endif
