/* A loaded model that serves requests from any number of threads, on a thread of its own.
 * rorqual.h declares the rest: rq_engine_context(), and rq_engine_close(), which saves the prefix
 * cache and needs every job closed first. */
#ifndef RQ_ENGINE_ENGINE_H
#define RQ_ENGINE_ENGINE_H

#include "engine/request.h"
#include "model/model.h"
#include "model/plan.h"
#include "text/tokenizer.h"

typedef struct rq_job rq_job;

typedef struct {
    rq_draft_mode draft; /* a drafter is used if the model has been given one */
    int draft_tokens;    /* the most in a draft; 0 takes the mode's own */
    rq_spill_options spill;
} rq_engine_config;

/* Loads `model` onto the device as planned. The engine owns the model from here on, and closes it
 * if this fails. */
rq_status rq_engine_start(rq_engine **out, rq_model *model, const rq_plan *plan,
                          const rq_engine_config *config, rq_error *err);

/* None of these waits for a step. */
const rq_model *rq_engine_model(const rq_engine *engine);
const rq_tokenizer *rq_engine_tokenizer(const rq_engine *engine);
rq_statistics rq_engine_statistics(rq_engine *engine);

/* Checks a request and queues it, without waiting for a step; the queue has no limit of its own.
 * Fails with RQ_ERR_CONTEXT if the prompt is too long, and RQ_ERR_ARGUMENT for a setting or an id
 * out of range: the listener then hears nothing. Otherwise it may hear before this returns. */
rq_status rq_engine_submit(rq_job **out, rq_engine *engine, const rq_request *request,
                           rq_error *err);
/* Ends the job within one step. Safe from any thread, a listener or a signal handler. */
void rq_job_cancel(rq_job *job);
/* Returns once the listener has returned from RQ_EVENT_DONE. */
void rq_job_wait(rq_job *job);
/* Cancels the job, waits for it and frees it. Accepts NULL. */
void rq_job_close(rq_job *job);

#endif
