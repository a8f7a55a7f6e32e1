/* The leader's hold on its workers' processes: starting them, talking to them, and ending them all
 * as soon as one fails. */
#ifndef RQ_RANKS_WORKERS_H
#define RQ_RANKS_WORKERS_H

#include "model/memory/plan.h"
#include "ranks/commands.h"
#include "ranks/link.h"

#define RQ_LOCAL_HOST "localhost"

typedef struct rq_workers rq_workers;

/* Starts none yet. `plans` must outlast them. */
rq_status rq_workers_open(rq_workers **out, const rq_rank_plans *plans, rq_error *err);
/* Tells them to end, and aborts the guarded link. No failure counts after it. Accepts NULL. */
void rq_workers_dismiss(rq_workers *workers);
/* Accepts NULL. No process is left. */
void rq_workers_close(rq_workers *workers);
/* The program that they run on this machine. */
const char *rq_workers_program(const rq_workers *workers);

/* A call below that fails does so for good, and from then on all do nothing. */

void rq_workers_start(rq_workers *workers, int rank);
/* Waits for the first thing that a worker says. */
rq_machine rq_workers_greet(rq_workers *workers, int rank);
void rq_workers_send(rq_workers *workers, int rank, rq_message_kind kind, const rq_buffer *body);
/* Waits for its next answer, which lasts until the next call. Read it, and then pass it to
 * rq_workers_check(). */
rq_fields rq_workers_receive(rq_workers *workers, int rank);
void rq_workers_check(rq_workers *workers, int rank, const rq_fields *answer);

/* The text continues "rank 2 (its host)". Only the first failure is kept. */
void rq_workers_fail(rq_workers *workers, int rank, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
/* Any thread may call. */
rq_status rq_workers_failure(const rq_workers *workers, rq_error *err);
/* Has a failure abort this link, which must last until the workers are dismissed. */
void rq_workers_guard(rq_workers *workers, rq_link *link);

#endif
