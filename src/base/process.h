/* Child processes, and writing to those that may have gone. */
#ifndef RQ_BASE_PROCESS_H
#define RQ_BASE_PROCESS_H

#include <signal.h>
#include <sys/types.h>

#include "base/file.h"

typedef struct {
    pid_t pid;  /* 0 once it has been waited for */
    int status; /* then, as waitpid() gave it */
    int socket; /* its standard input and output */
    int errors; /* its standard error */
} rq_process;

/* Starts argv[0], which is looked for on the PATH, with no other descriptors. It gets a process
 * group of its own, so the terminal's signals do not reach it. On failure nothing is left open. */
rq_status rq_process_start(rq_process *out, const char *const *argv, rq_error *err);
/* Whether it has ended, or does within that time. */
bool rq_process_wait(rq_process *process, double seconds);
/* Kills its group, unless it has ended, and waits for it. */
void rq_process_kill(rq_process *process);
/* The same, and closes its descriptors. */
void rq_process_close(rq_process *process);

/* The file that a shell would run for `name`, without links. False if there is none. */
bool rq_find_program(rq_path *out, const char *name);

/* Between these two, a write by this thread to a broken pipe only fails. A thread that is started
 * in between stays that way. */
void rq_hold_pipe_signal(sigset_t *before);
void rq_drop_pipe_signal(const sigset_t *before);

#endif
