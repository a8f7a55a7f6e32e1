/* `rorqual worker`: one rank of a model that another process leads. */
#include "ranks/worker.h"

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/commands.h"
#include "cli/options.h"
#include "cli/terminal.h"
#include "synth/synthetic.h"

static void quit(const rq_error *failure)
{
    if (failure)
        cli_notice("%s", failure->message);
    _exit(failure ? CLI_EXIT_FAILURE : CLI_EXIT_OK);
}

rq_status cli_worker(int argc, char **argv, rq_error *err)
{
    bool remote = false;
    const cli_option option = {"remote", 0, NULL, "The leader has come through SSH", .on = &remote};
    cli_parser parser = {
        .usage = "[OPTIONS]",
        .about = "Runs one rank of a model, as its standard input commands. A command with several "
                 "ranks starts its workers itself.",
    };
    cli_add_options(&parser, &option, 1);
    cli_parse(&parser, argc, argv);
    if (isatty(STDIN_FILENO) || isatty(STDOUT_FILENO))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "a worker is not started by hand; give --hosts to a command such as serve");

    char program[PATH_MAX];
    const char *connection = remote ? getenv("SSH_CONNECTION") : NULL;
    if (!rq_program_path(program))
        return rq_fail(err, RQ_ERR_IO, "cannot find this program's own file");
    if (remote && !connection)
        return rq_fail(err, RQ_ERR_ARGUMENT, "--remote needs SSH_CONNECTION, which sshd sets");
    rq_worker_serve(&(rq_worker_options){program, connection, rq_synthetic_open_origin, quit});
    return RQ_OK;
}
