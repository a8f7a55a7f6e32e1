/* The rule of backend/draw.h on the host. */
#ifndef RQ_BACKEND_CPU_SAMPLE_H
#define RQ_BACKEND_CPU_SAMPLE_H

#include "backend/draw.h"

/* `scratch` holds 2 vocab floats. */
int32_t rq_sample(const float *logits, int vocab, const rq_draw *draw, float *scratch);

#endif
