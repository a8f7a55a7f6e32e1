/* A back end whose model is a script, for testing the scheduler quickly and strictly.
 *
 * Its pages hold a term for each token, and its tails their running sum, in a ring with no more
 * than the spare slots that the seam promises. A span whose pages and tail disagree fails the test,
 * and every prediction depends on all the tokens before it.
 *
 * A model that skips also fails the test if a state that skipping has spoilt is copied, or if
 * logits are taken from one. */
#ifndef RQ_TESTS_SCRIPTED_H
#define RQ_TESTS_SCRIPTED_H

#include "backend/backend.h"

enum { SCRIPT_VOCAB = 1000, SCRIPT_EOS = 1, SCRIPT_MAX_ROWS = 8192, SCRIPT_MAX_LAYERS = 20 };

typedef struct {
    /* With a period, the model counts round it, but slips about once in `slip_every` tokens. */
    int period, slip_every;
    int eos_at; /* the position of an EOS, or 0 */
    /* It is right `skill` times in a hundred, but never before `skilled_from`, and always sure. */
    rq_drafter_kind drafter;
    int skill, skilled_from;
    int stall_every; /* about one batch in this many takes several times as long */
    bool rounds; /* outside a decode step, a row's term depends on its place in the batch, and on
                    the batch's size */
    int late_layers; /* after its KV source; it skips unless there are none */
} script;

typedef struct {
    rq_backend base;
    rq_network network;
    rq_layer layers[SCRIPT_MAX_LAYERS];
    script model;
    double batch_seconds, row_seconds; /* what a batch adds to `now` */
    double draft_share;                /* of that, for a batch of the drafter's */
    double now;
    uint64_t clock_readings;
    rq_status failure; /* what every call that waits returns */

    int batches, prefill_batches, most_spans;
    long rows, skipped_rows;
    long announced_rows;        /* through rq_announce() */
    int furthest;               /* the end of any span, the drafter's included */
    int single_rows_in_prefill; /* spans of one row, in batches that are no decode step */

    uint8_t *memory[2]; /* by rq_cache_part */
    int slots[2];
    int drafted_rows;
    bool spoilt[SCRIPT_MAX_ROWS];
    int32_t predictions[SCRIPT_MAX_ROWS], logit_rows[RQ_MAX_LOGIT_ROWS];
} scripted_backend;

extern const rq_cache_sizes SCRIPT_SIZES;

scripted_backend *scripted_open(script model, int pages, int tails);
void scripted_close(scripted_backend *be);

/* What the model writes after `tokens`, computed afresh: `count` more are appended to them. */
void script_continue(script model, int32_t *tokens, int length, int count);

#endif
