/* One reply as text, on the caller's thread: a slow reader holds up no other sequence. */
#ifndef RQ_ENGINE_GENERATE_H
#define RQ_ENGINE_GENERATE_H

#include "engine/engine.h"
#include "text/chat/chat.h"

/* Any callback may be NULL. One that returns false cancels the reply. */
typedef struct {
    /* With no tools, and in the model's own format unless it has a `revision`. NULL continues
     * `text` with no chat format. */
    const rq_chat *chat;
    rq_string text;
    int max_tokens; /* 0 sets no limit */
    bool ignore_eos;
    rq_sampling sampling; /* any setting may be RQ_MODEL_DEFAULT */

    rq_text_callback on_answer, on_reasoning;
    /* Called whenever there is news, or a signal has interrupted the wait for it. */
    bool (*on_progress)(void *user, const rq_usage *usage);
    void *user;
} rq_generation;

typedef struct {
    rq_finish finish;
    rq_usage usage;
} rq_outcome;

/* Gives each setting that is RQ_MODEL_DEFAULT the model's own value. */
rq_sampling rq_sampling_settle(rq_sampling s, const rq_engine *engine);

/* Tells, with no weights read, whether the prompt will fit in `context`. */
rq_status rq_generation_check(const rq_generation *generation, const rq_model *model, int context,
                              rq_error *err);

/* Returns when the reply has ended. A cancelled one is no failure. */
rq_status rq_generate(rq_outcome *out, rq_engine *engine, const rq_generation *generation,
                      rq_error *err);

#endif
