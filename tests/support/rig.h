/* A scheduler on the scripted back end, and clients that check every reply against a cold run. */
#ifndef RQ_TESTS_RIG_H
#define RQ_TESTS_RIG_H

#include "engine/engine.h"
#include "engine/scheduler.h"
#include "support/scripted.h"
#include "support/testing.h"

/* Zero takes a roomy default. */
typedef struct {
    script model;
    int sequences, max_rows, least_rows, context, pages, saved_tails;
    bool drafts;
    rq_draft_mode draft; /* with `drafts` */
    int draft_tokens;
    rq_spill_options spill;
    uint64_t key;
} rig_options;

typedef struct {
    rig_options options;
    scripted_backend *be;
    rq_scheduler *scheduler;
    rq_job_rules rules;
    int notice_count;
    char notice[512]; /* the last */
} rig;

/* A conversation. Zero it, and append to its tokens; each reply is appended too. */
typedef struct {
    rq_tokens tokens;
    rq_request request; /* its prompt, limit, sampling and listener are filled in for it */
    int stop_after;     /* the listener returns false at this many tokens, unless 0 */

    rig *rig;
    rq_job *job;
    rq_usage usage;
    rq_finish finish;
    int prompt_scores; /* prompt tokens heard of */
    double last_token_at, longest_pause;
} client;

void rig_open(rig *r, rig_options options);
/* Checks that every page has come back. */
void rig_close(rig *r);
bool rig_step(rig *r);
/* Steps until there is nothing left to do, writing to disk included. */
void rig_drain(rig *r);
rq_statistics rig_statistics(const rig *r);

/* Appends `count` tokens that depend on `seed` alone. */
void client_add(client *c, uint64_t seed, int count);
void client_submit(client *c, rig *r, int max_tokens);
/* For a job that is done: frees it, and checks the reply unless a guide or rounding bent it. */
void client_collect(client *c);
/* Submits, drains and collects. Returns how many tokens of the prompt were computed. */
int client_ask(client *c, rig *r, int max_tokens);
void client_free(client *c);

#endif
