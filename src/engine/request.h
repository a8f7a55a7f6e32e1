/* What a front end asks of the engine, and the events that answer it. */
#ifndef RQ_ENGINE_REQUEST_H
#define RQ_ENGINE_REQUEST_H

#include "base/error.h"
#include "text/guide.h"

enum { RQ_MAX_TOP_LOGPROBS = 32 };

typedef struct {
    int32_t token;
    float bias; /* added to the token's logit */
} rq_bias;

/* Start from RQ_SAMPLING_DEFAULTS. backend/draw.h gives the order in which these apply. */
typedef struct {
    float temperature; /* 0 takes the likeliest token */
    int top_k;         /* 0 keeps all */
    float top_p;       /* 1 keeps all */
    float min_p;       /* 0 keeps all */
    /* Divides the logit of each token that the prompt or the reply holds. 1 is none. */
    float repetition_penalty;
    /* Taken from the logit of each token that the reply holds: once, and once for each use. */
    float presence_penalty, frequency_penalty;
    const rq_bias *biases;
    size_t bias_count;
    uint64_t seed; /* rq_random_seed() gives one where the user does not */
} rq_sampling;

#define RQ_SAMPLING_DEFAULTS ((rq_sampling){.temperature = 1, .top_p = 1, .repetition_penalty = 1})

/* From the model's own distribution, before any sampling setting. Always finite. */
typedef struct {
    int32_t token;
    float logprob;
} rq_scored_token;

typedef enum {
    RQ_FINISH_NONE,
    RQ_FINISH_STOP,    /* EOS was drawn, or the listener returned false */
    RQ_FINISH_LENGTH,  /* max_tokens */
    RQ_FINISH_CONTEXT, /* the context is full, short of max_tokens */
    RQ_FINISH_CANCELLED,
    RQ_FINISH_ERROR,
} rq_finish;

typedef struct {
    int prompt_tokens;
    int cached_tokens;    /* of the prompt, those that were not computed */
    int matched_tokens;   /* those that the cache knew, with or without a state to resume from */
    int read_tokens;      /* of the prompt, those done so far, the cached included */
    int generated_tokens; /* EOS counts */
    int drafted_tokens, accepted_tokens;
    int draft_rounds; /* the steps that checked a draft */
    /* From submission to the start; from then to the first token; from then to the last. */
    double queue_seconds, prefill_seconds, decode_seconds;
} rq_usage;

typedef enum {
    RQ_EVENT_PROGRESS,     /* the request has started, or more of its prompt has been read */
    RQ_EVENT_PROMPT_TOKEN, /* with `prompt_logprobs`: each token of the prompt but the first */
    RQ_EVENT_TOKEN,        /* a generated token, EOS included */
    RQ_EVENT_DONE,         /* always the last, and exactly once */
} rq_event_kind;

/* What it points to lasts until the listener returns. */
typedef struct {
    rq_event_kind kind;
    const rq_usage *usage; /* so far */

    rq_scored_token chosen;     /* for a token; its `logprob` only if that was asked for */
    const rq_scored_token *top; /* the likeliest at that position, best first */
    int top_count;

    rq_finish finish;      /* for RQ_EVENT_DONE */
    const rq_error *error; /* for RQ_FINISH_ERROR */
} rq_event;

/* Runs on the engine's thread, between steps, so every sequence waits while it does: it must not
 * block, nor call the engine. Returning false ends the request; RQ_EVENT_DONE still follows. */
typedef bool (*rq_listener)(void *user, const rq_event *event);

/* The prompt and the biases are copied at submission. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_length;
    /* How many tokens open the prompt and are likely to open others, as rq_prompt gives it, or 0.
     * The state after them is saved, so that they are computed once. */
    size_t preamble;
    /* From rq_cache_salt(), or 0. Only requests of one salt share anything that is cached. */
    uint64_t cache_salt;
    int max_tokens; /* lowered to the room left. 0 only reads the prompt; INT_MAX sets no limit */
    bool ignore_eos;
    rq_sampling sampling;
    rq_guide guide; /* called on the engine's thread; it accepts a token before the listener does */

    bool logprobs;        /* for generated tokens */
    bool prompt_logprobs; /* the whole prompt is then computed, cached or not */
    int top_logprobs;     /* at most RQ_MAX_TOP_LOGPROBS */

    rq_listener listener;
    void *user;
} rq_request;

/* A request that has been submitted. */
typedef struct rq_job rq_job;

/* Ends the job within one step. Safe from any thread, a listener or a signal handler. */
void rq_job_cancel(rq_job *job);
/* Returns once the listener has returned from RQ_EVENT_DONE. */
void rq_job_wait(rq_job *job);
/* Cancels the job, waits for it and frees it. Accepts NULL. */
void rq_job_close(rq_job *job);

typedef enum { RQ_DRAFT_AUTO, RQ_DRAFT_NONE, RQ_DRAFT_LOOKUP, RQ_DRAFT_MODEL } rq_draft_mode;

/* Where the prefix cache keeps what the device has no room for. Zero it for nowhere. */
typedef struct {
    size_t ram_bytes;
    const char *directory;
    size_t disk_bytes;
} rq_spill_options;

/* For `ram_bytes`: a share of the free memory beside a GPU, and none on the CPU or where the
 * two have one memory. */
#define RQ_DEFAULT_RAM SIZE_MAX
#define RQ_DEFAULT_DISK_BYTES ((size_t)32 << 30)
#define RQ_SPILL_DEFAULTS ((rq_spill_options){RQ_DEFAULT_RAM, NULL, RQ_DEFAULT_DISK_BYTES})

/* Totals since the start, but for the two counts of requests and those of pages. */
typedef struct {
    int running, waiting;
    int used_pages, cached_pages, free_pages; /* they sum to the pool */
    uint64_t ram_bytes, disk_bytes;           /* what the prefix cache holds there now */
    uint64_t prompt_tokens, cached_tokens, generated_tokens;
    uint64_t drafted_tokens, accepted_tokens, draft_rounds, drafter_passes;
    uint64_t set_aside; /* times that a request gave up its pages to older ones */
    uint64_t disk_written_bytes, disk_failures;
} rq_statistics;

/* A client's text as a salt: never 0, and the same in every run. */
uint64_t rq_cache_salt(const char *text, size_t size);
rq_status rq_check_prompt_length(size_t length, int context, rq_error *err);

#endif
