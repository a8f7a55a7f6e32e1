/* The `rorqual` program: picks a subcommand and turns its result into an exit status. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/commands.h"
#include "cli/terminal.h"

static const struct {
    const char *name;
    cli_command *run;
    const char *summary;
} COMMANDS[] = {
    {"run", cli_run, "Answer one prompt"},
    {"chat", cli_chat, "Hold a conversation in the terminal"},
    {"serve", cli_serve, "Serve coding agents and other clients over HTTP"},
    {"score", cli_score, "Measure perplexity, or agreement with another model"},
    {"bench", cli_bench, "Measure speed"},
    {"check", cli_check, "Check that this machine computes the right results"},
    {"info", cli_info, "Describe a model and its memory plan"},
    {"tokenize", cli_tokenize, "Turn text into token ids"},
    {"pull", cli_pull, "Download a model from Hugging Face"},
    {"convert", cli_convert, "Convert a checkpoint or a GGUF to a smaller GGUF"},
    {"imatrix", cli_imatrix, "Measure an importance matrix on a text"},
    {"synth", cli_synth, "Write a model of real shape with random weights"},
};

static void print_usage(FILE *to)
{
    fputs("Usage: rorqual COMMAND [OPTIONS]\n\nRuns DeepSeek-V4 on a GPU or a CPU.\n\nCommands:\n",
          to);
    for (size_t i = 0; i < RQ_COUNT(COMMANDS); i++)
        fprintf(to, "  %-10s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\n'rorqual COMMAND --help' lists a command's options; --version names this release.\n",
          to);
}

static rq_status dispatch(int argc, char **argv, rq_error *err)
{
    if (argc == 2 && strcmp(argv[0], "help") == 0)
        return dispatch(argc, (char *[]){argv[1], "--help", NULL}, err);
    const char *name = argv[0];
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0 || strcmp(name, "help") == 0) {
        print_usage(stdout);
        return RQ_OK;
    }
    if (strcmp(name, "--version") == 0) {
        printf("rorqual %s\n", rq_version());
        return RQ_OK;
    }
    for (size_t i = 0; i < RQ_COUNT(COMMANDS); i++)
        if (strcmp(name, COMMANDS[i].name) == 0)
            return COMMANDS[i].run(argc, argv, err);
    return rq_fail(err, RQ_ERR_ARGUMENT, "unknown command '%s'; see 'rorqual --help'", name);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return CLI_EXIT_USAGE;
    }
    rq_error err;
    rq_status status = dispatch(argc - 1, argv + 1, &err);
    if (status == RQ_OK && (fflush(stdout) != 0 || ferror(stdout)))
        status = rq_fail(&err, RQ_ERR_IO, "cannot write the output: %s", strerror(errno));
    if (status == RQ_OK)
        return CLI_EXIT_OK;

    cli_notice("%s", err.message);
    if (status == RQ_ERR_CANCELLED)
        return CLI_EXIT_INTERRUPTED;
    return status == RQ_ERR_ARGUMENT ? CLI_EXIT_USAGE : CLI_EXIT_FAILURE;
}
