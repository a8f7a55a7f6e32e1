#include "base/process.h"

#include <errno.h>
#include <pthread.h>
#include <spawn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/os.h"

extern char **environ; // NOLINT(readability-redundant-declaration): only glibc declares it

static int spawn(pid_t *out, const char *const *argv, int socket, int errors)
{
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    posix_spawn_file_actions_adddup2(&actions, socket, STDIN_FILENO);
    posix_spawn_file_actions_adddup2(&actions, socket, STDOUT_FILENO);
    posix_spawn_file_actions_adddup2(&actions, errors, STDERR_FILENO);

    sigset_t none;
    sigemptyset(&none);
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, &none);
    const short flags = POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGMASK;
    posix_spawnattr_setflags(&attributes, flags | rq_spawn_close_others(&actions));

    const int failure =
        posix_spawnp(out, argv[0], &actions, &attributes, (char *const *)argv, environ);
    posix_spawnattr_destroy(&attributes);
    posix_spawn_file_actions_destroy(&actions);
    return failure;
}

rq_status rq_process_start(rq_process *out, const char *const *argv, rq_error *err)
{
    int talk[2] = {-1, -1}, errors[2] = {-1, -1};
    pid_t pid = 0;
    const bool paired = rq_socket_pair_open(talk) && rq_socket_pair_open(errors);
    const int failure = paired ? spawn(&pid, argv, talk[1], errors[1]) : errno;
    close(talk[1]);
    close(errors[1]);
    *out = (rq_process){.pid = failure ? 0 : pid, .socket = talk[0], .errors = errors[0]};
    if (!failure)
        return RQ_OK;
    rq_process_close(out);
    return rq_fail(err, RQ_ERR_IO, "cannot start %s: %s", argv[0], strerror(failure));
}

/* In a program that ignores SIGCHLD, waitpid() fails once the child has ended. */
static void reap(rq_process *process, int flags)
{
    const pid_t found = waitpid(process->pid, &process->status, flags);
    if (found > 0 || (found < 0 && errno != EINTR))
        process->pid = 0;
}

bool rq_process_wait(rq_process *process, double seconds)
{
    static const struct timespec PAUSE = {.tv_nsec = 1000000};
    for (const double end = rq_seconds() + seconds; process->pid; nanosleep(&PAUSE, NULL)) {
        reap(process, WNOHANG);
        if (!process->pid || rq_seconds() >= end)
            break;
    }
    return !process->pid;
}

void rq_process_kill(rq_process *process)
{
    if (!rq_process_wait(process, 0))
        kill(-process->pid, SIGKILL);
    while (process->pid)
        reap(process, 0);
}

void rq_process_close(rq_process *process)
{
    rq_process_kill(process);
    close(process->socket);
    close(process->errors);
    process->socket = process->errors = -1;
}

static bool is_program(rq_path *out, const char *path)
{
    return rq_is_file(path) && access(path, X_OK) == 0 && realpath(path, out->text);
}

bool rq_find_program(rq_path *out, const char *name)
{
    if (strchr(name, '/'))
        return is_program(out, name);
    for (const char *folder = getenv("PATH"); folder && *folder;) {
        const int length = (int)strcspn(folder, ":");
        if (length && is_program(out, rq_path_format("%.*s/%s", length, folder, name).text))
            return true;
        folder += length + (folder[length] == ':');
    }
    return false;
}

static sigset_t pipe_signal(void)
{
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

void rq_hold_pipe_signal(sigset_t *before)
{
    const sigset_t set = pipe_signal();
    pthread_sigmask(SIG_BLOCK, &set, before);
}

void rq_drop_pipe_signal(const sigset_t *before)
{
    const sigset_t set = pipe_signal();
    if (sigismember(before, SIGPIPE))
        return;
    rq_signal_discard(&set);
    pthread_sigmask(SIG_UNBLOCK, &set, NULL);
}
