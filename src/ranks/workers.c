#include "ranks/workers.h"

#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include "base/clock.h"
#include "base/process.h"
#include "format/catalog.h"
#include "ranks/channel.h"

/* In seconds: the silence after which a worker counts as lost, and the time that one has to exit.
 */
static const double PATIENCE = 6, EXIT_SECONDS = 2;

typedef struct {
    rq_workers *all;
    int rank;
    bool started;
    rq_process process;
    rq_channel *channel;
} worker_handle;

struct rq_workers {
    const rq_rank_plans *plans;
    rq_path program;
    rq_buffer answer;

    pthread_mutex_t lock; /* over the processes, and changes to what follows */
    worker_handle of[RQ_MAX_RANKS];
    rq_link *link;
    bool closing;
    rq_error failure; /* set once, before `failed` */
    atomic_bool failed;
};

/* ---- Failing ---- */

/* Shutting a socket down ends its channel here, and the worker at its other end. */
static void hang_up(rq_workers *w)
{
    if (w->link)
        w->link->ops->abort(w->link);
    w->link = NULL;
    for (int rank = 0; rank < RQ_MAX_RANKS; rank++)
        if (w->of[rank].started)
            shutdown(w->of[rank].process.socket, SHUT_RDWR);
}

static void fail_locked(rq_workers *w, int rank, const char *what)
{
    if (w->failed || w->closing)
        return;
    rq_error_set(&w->failure, RQ_ERR_DEVICE, "rank %d (%s) %s", rank, w->plans->of[rank].host,
                 what);
    w->failed = true;
    hang_up(w);
    for (int each = 0; each < RQ_MAX_RANKS; each++)
        rq_process_kill(&w->of[each].process);
}

void rq_workers_fail(rq_workers *workers, int rank, const char *format, ...)
{
    char what[sizeof workers->failure.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(what, sizeof what, format, arguments);
    va_end(arguments);
    pthread_mutex_lock(&workers->lock);
    fail_locked(workers, rank, what);
    pthread_mutex_unlock(&workers->lock);
}

/* The last line on its standard error, which may be from `ssh` or a shell too. */
static void read_last_words(char *out, size_t capacity, const rq_process *process)
{
    static const char PREFIX[] = "rorqual: ";
    char text[1 << 14];
    const ssize_t got = recv(process->errors, text, sizeof text - 1, MSG_DONTWAIT);
    size_t size = RQ_MAX(got, 0);
    while (size && (text[size - 1] == '\n' || text[size - 1] == '\r'))
        size--;
    text[size] = '\0';
    const char *line = strrchr(text, '\n') ? strrchr(text, '\n') + 1 : text;
    line += strncmp(line, PREFIX, strlen(PREFIX)) ? 0 : strlen(PREFIX);
    rq_copy_printable(out, capacity, line, strlen(line));
}

static void describe_end(rq_buffer *out, rq_process *process)
{
    char words[800];
    const bool ended = rq_process_wait(process, EXIT_SECONDS);
    read_last_words(words, sizeof words, process);
    if (ended && WIFSIGNALED(process->status))
        rq_buffer_printf(out, "was ended by signal %d (%s)", WTERMSIG(process->status),
                         strsignal(WTERMSIG(process->status)));
    else
        rq_buffer_puts(out, words[0] ? "failed" : "has ended, or its connection has");
    rq_buffer_printf(out, words[0] ? ": %s" : "%s", words);
}

static void note_break(void *user, rq_channel_fault fault, const char *reason)
{
    worker_handle *worker = user;
    rq_workers *w = worker->all;
    rq_buffer what = {0};
    pthread_mutex_lock(&w->lock);
    if (fault == RQ_CHANNEL_ENDED && !w->failed && !w->closing)
        describe_end(&what, &worker->process);
    if (fault == RQ_CHANNEL_SILENT)
        rq_buffer_printf(&what, "%s: it has been stopped, or its link is down", reason);
    fail_locked(w, worker->rank, what.size ? what.data : reason);
    pthread_mutex_unlock(&w->lock);
    rq_buffer_free(&what);
}

rq_status rq_workers_failure(const rq_workers *workers, rq_error *err)
{
    return workers->failed ? rq_fail(err, RQ_ERR_DEVICE, "%s", workers->failure.message) : RQ_OK;
}

void rq_workers_guard(rq_workers *workers, rq_link *link)
{
    pthread_mutex_lock(&workers->lock);
    workers->link = link;
    if (workers->failed)
        hang_up(workers);
    pthread_mutex_unlock(&workers->lock);
}

/* ---- Starting and ending ---- */

rq_status rq_workers_open(rq_workers **out, const rq_rank_plans *plans, rq_error *err)
{
    const char *name = plans->options.program ? plans->options.program : "rorqual";
    rq_path program;
    *out = NULL;
    if (!rq_find_program(&program, name))
        return rq_fail(err, RQ_ERR_IO, "workers need the program %s, which was not found", name);
    *out = malloc(sizeof **out);
    if (!*out)
        return rq_fail_memory(err);
    **out = (rq_workers){.plans = plans, .program = program, .lock = PTHREAD_MUTEX_INITIALIZER};
    return RQ_OK;
}

const char *rq_workers_program(const rq_workers *workers)
{
    return workers->program.text;
}

/* The other machine's shell reads the command, so the program's path is quoted. */
static rq_status start_by_ssh(rq_process *out, const char *host, const char *program, rq_error *err)
{
    rq_buffer command = {0};
    rq_buffer_puts(&command, "exec '");
    for (const char *at = program; *at; at++)
        rq_buffer_printf(&command, *at == '\'' ? "'\\%c'" : "%c", *at);
    rq_buffer_puts(&command, "' worker --remote");
    const char *const argv[] = {"ssh", "-T", "-oBatchMode=yes", "-oConnectTimeout=8",
                                "--",  host, command.data,      NULL};
    const rq_status status =
        command.failed ? rq_fail_memory(err) : rq_process_start(out, argv, err);
    rq_buffer_free(&command);
    return status;
}

static rq_status start_locked(worker_handle *worker, rq_error *err)
{
    const rq_workers *w = worker->all;
    const char *host = w->plans->of[worker->rank].host, *remote = w->plans->options.remote_program;
    if (strcmp(host, RQ_LOCAL_HOST) == 0)
        RQ_TRY(rq_process_start(&worker->process, (const char *[]){w->program.text, "worker", NULL},
                                err));
    else
        RQ_TRY(start_by_ssh(&worker->process, host, remote ? remote : w->program.text, err));
    worker->started = true;
    const int socket = worker->process.socket;
    return rq_channel_open(
        &worker->channel, &(rq_channel_options){socket, socket, PATIENCE, note_break, worker}, err);
}

void rq_workers_start(rq_workers *workers, int rank)
{
    rq_error why;
    pthread_mutex_lock(&workers->lock);
    workers->of[rank] = (worker_handle){.all = workers, .rank = rank};
    const rq_status status = workers->failed ? RQ_OK : start_locked(&workers->of[rank], &why);
    pthread_mutex_unlock(&workers->lock);
    if (status != RQ_OK)
        rq_workers_fail(workers, rank, "failed: %s", why.message);
}

void rq_workers_dismiss(rq_workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    hang_up(workers);
    pthread_mutex_unlock(&workers->lock);
}

void rq_workers_close(rq_workers *workers)
{
    if (!workers)
        return;
    rq_workers_dismiss(workers);
    const double end = rq_seconds() + EXIT_SECONDS;
    for (worker_handle *worker = workers->of; worker < workers->of + RQ_MAX_RANKS; worker++) {
        rq_channel_close(worker->channel);
        rq_process_wait(&worker->process, end - rq_seconds());
        if (worker->started)
            rq_process_close(&worker->process);
    }
    rq_buffer_free(&workers->answer);
    free(workers);
}

/* ---- Talking ---- */

void rq_workers_send(rq_workers *workers, int rank, rq_message_kind kind, const rq_buffer *body)
{
    if (body->failed)
        rq_workers_fail(workers, 0, "is out of memory");
    if (!workers->failed)
        rq_channel_send(workers->of[rank].channel, kind, body);
}

rq_fields rq_workers_receive(rq_workers *workers, int rank)
{
    int kind = 0;
    const bool received =
        !workers->failed && rq_channel_receive(workers->of[rank].channel, &kind, &workers->answer);
    rq_fields answer = rq_fields_of(&workers->answer);
    rq_fields_expect(&answer, "kind", received && kind == RQ_ANSWER);
    return answer;
}

void rq_workers_check(rq_workers *workers, int rank, const rq_fields *answer)
{
    rq_error why;
    if (rq_fields_end(answer, &why) != RQ_OK)
        rq_workers_fail(workers, rank, "failed: %s", why.message);
}

rq_machine rq_workers_greet(rq_workers *workers, int rank)
{
    rq_machine machine;
    rq_fields answer = rq_workers_receive(workers, rank);
    rq_take_machine(&machine, &answer);
    rq_workers_check(workers, rank, &answer);
    return machine;
}
