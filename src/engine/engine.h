/* A loaded model that serves requests from any number of threads, on a thread of its own.
 * rorqual.h declares the rest: rq_engine_context(), and rq_engine_close(), which saves the prefix
 * cache and needs every job closed first. */
#ifndef RQ_ENGINE_ENGINE_H
#define RQ_ENGINE_ENGINE_H

#include "engine/request.h"
#include "model/memory/plan.h"
#include "model/model.h"
#include "text/tokenizer/tokenizer.h"

typedef struct {
    rq_draft_mode draft; /* a drafter is used if the model has been given one */
    int draft_tokens;    /* the most in a draft; 0 takes the mode's own */
    rq_spill_options spill;
    /* Hears why the disk cache cannot be written, on the engine's thread or in rq_engine_close().
     * Every sequence waits while it does. */
    rq_notices notices;
} rq_engine_config;

/* Loads `model` onto the device as planned. The engine owns the model from here on, and closes it
 * if this fails. */
rq_status rq_engine_start(rq_engine **out, rq_model *model, const rq_plan *plan,
                          const rq_engine_config *config, rq_error *err);

/* None of these waits for a step. */
const rq_model *rq_engine_model(const rq_engine *engine);
const rq_tokenizer *rq_engine_tokenizer(const rq_engine *engine);
const rq_plan *rq_engine_plan(const rq_engine *engine);
rq_statistics rq_engine_statistics(rq_engine *engine);
/* RQ_OK, or the failure that has stopped the engine for good: that of the device or a rank, or a
 * change to a model file. It is known here before any listener hears of it. Every job ends with it,
 * later ones are refused with it, and nothing more is saved. */
rq_status rq_engine_failure(rq_engine *engine, rq_error *err);

/* Checks a request and queues it, without waiting for a step; the queue has no limit of its own.
 * Fails with RQ_ERR_CONTEXT if the prompt is too long, RQ_ERR_ARGUMENT for a setting or an id out
 * of range, or as rq_engine_failure() does: the listener then hears nothing. Otherwise it may hear
 * before this returns. */
rq_status rq_engine_submit(rq_job **out, rq_engine *engine, const rq_request *request,
                           rq_error *err);

#endif
