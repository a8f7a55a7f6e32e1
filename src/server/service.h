/* What all requests share once the model is loaded. */
#ifndef RQ_SERVER_SERVICE_H
#define RQ_SERVER_SERVICE_H

#include <stdatomic.h>

#include "engine/engine.h"
#include "server/api/request.h"
#include "server/log/activity.h"
#include "server/metrics.h"
#include "server/model_card.h"
#include "server/weights.h"

typedef struct {
    rq_engine *engine;
    const rq_tokenizer *tokenizer;
    const rq_lexicon *lexicon;
    const char *name;
    const char *const *aliases; /* further names to list it under */
    size_t alias_count;
    api_model_card card;
    size_t context;
    uint64_t started; /* Unix time */
    double ready_at;  /* the same moment, by rq_seconds() */
    server_weights weights;
    bool needs_key, shows_misses;
    api_defaults defaults;
    api_store *store;

    double beat_seconds; /* the longest that a stream stays silent */
    int abort_fd;        /* becomes readable when every request must end; -1 for never */
    int max_jobs;        /* running and waiting */
    size_t max_answer;   /* the bytes past which an unstreamed answer takes no more prompts */
    atomic_int jobs;
    api_metrics metrics;
    server_activity *activity;
} api_service;

#endif
