/* The way from a user's settings to an engine, for the commands and the library alike. */
#ifndef RQ_ENGINE_STARTUP_H
#define RQ_ENGINE_STARTUP_H

#include "engine/draft/draft_options.h"
#include "engine/engine.h"

typedef struct {
    rq_plan_request plan; /* but for `model_context` */
    const char *draft;    /* as for rq_draft_parse() */
    int draft_tokens;
    rq_spill_options spill; /* start from RQ_SPILL_DEFAULTS */
    rq_notices notices;
    const char *engram; /* as in rq_open_options */
} rq_engine_settings;

/* What rq_engine_start() takes. */
typedef struct {
    rq_model *model;
    rq_plan plan;
    rq_engine_config config;
    rq_error left_out; /* as in rq_draft_plan() */
} rq_startup;

/* Opens the model and its drafter and plans their memory, with no weights read. On failure no model
 * is left open, and the plan's notice may still be worth telling. */
rq_status rq_startup_prepare(rq_startup *out, const char *path, const rq_engine_settings *settings,
                             rq_error *err);

#endif
