/* What long jobs share in order to carry on after a stop. */
#ifndef RQ_CONVERT_RESUME_H
#define RQ_CONVERT_RESUME_H

#include "convert/calibrate/observe.h"

/* Stands for the model's files as they are now, and for the corpus, which may be NULL. */
uint64_t rq_fingerprint(const rq_model *model, const rq_corpus *corpus);

/* Given when the saving that has just ended began, in rq_seconds, says when to save next. Saving
 * then takes at most a twentieth of the time. */
double rq_next_save(double began);

#endif
