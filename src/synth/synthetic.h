/* Models of real shape with random weights, for timing and for testing. */
#ifndef RQ_SYNTH_SYNTHETIC_H
#define RQ_SYNTH_SYNTHETIC_H

#include "model/model.h"
#include "synth/spec.h"

/* Makes the model in memory; rq_model_close frees it. A name or a count that is not known or not
 * possible is RQ_ERR_ARGUMENT. */
rq_status rq_synthetic_open(rq_model **out, const rq_synthetic_spec *spec, rq_error *err);
/* Makes one again from its rq_model_origin(). */
rq_status rq_synthetic_open_origin(rq_model **out, const rq_origin *origin, rq_error *err);

/* Writes the same model as a checkpoint folder (the quant `official`) or else as a GGUF. */
rq_status rq_synthetic_write(const char *path, const rq_synthetic_spec *spec, rq_progress progress,
                             rq_error *err);

#endif
