/* What a synthetic model is, before any of its bytes exist. */
#ifndef RQ_SYNTH_PRESETS_H
#define RQ_SYNTH_PRESETS_H

#include "model/contents.h"
#include "synth/spec.h"

/* Fills a zeroed model with settings, a vocabulary and tensors that have a type but no data. Its
 * naming tells whether it belongs in a checkpoint or a GGUF. */
rq_status rq_preset_describe(rq_model *model, const rq_synthetic_spec *spec, rq_error *err);

typedef struct {
    float mean, deviation;
} rq_spread;

/* How a weight's random values are spread. */
rq_spread rq_preset_spread(const rq_weight *weight, const rq_shape *shape, bool skewed);

#endif
