/* The `rorqual` program: picks a subcommand and turns its result into an exit status. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/advice.h"
#include "cli/completion.h"
#include "cli/hints.h"
#include "cli/manual.h"
#include "cli/options.h"
#include "cli/terminal.h"

static cli_command print_manual, print_completion;

static const cli_command_entry COMMANDS[] = {
    {"run", cli_run, "Answer one prompt"},
    {"chat", cli_chat, "Hold a conversation in the terminal"},
    {"serve", cli_serve, "Serve coding agents and other clients over HTTP"},
    {"score", cli_score, "Measure perplexity, or agreement with another model"},
    {"bench", cli_bench, "Measure speed"},
    {"check", cli_check, "Check that this machine computes the right results"},
    {"info", cli_info, "Describe a model and its memory plan"},
    {"tokenize", cli_tokenize, "Turn text into token ids"},
    {"pull", cli_pull, "Download a model from Hugging Face"},
    {"list", cli_list, "List the models that have been downloaded"},
    {"rm", cli_rm, "Remove a model that has been downloaded"},
    {"convert", cli_convert, "Convert a checkpoint or a GGUF to a smaller GGUF"},
    {"imatrix", cli_imatrix, "Measure an importance matrix on a text"},
    {"synth", cli_synth, "Write a model of real shape with random weights"},
    {"worker", cli_worker, "Run one rank of a model, for a command with --hosts"},
    {"completion", print_completion, "Print a script that completes commands in bash or zsh"},
    {"manual", print_manual, "Print the man page"},
};

static rq_status print_manual(int argc, char **argv, rq_error *err)
{
    (void)err;
    cli_parser parser = {.usage = "",
                         .about =
                             "Prints the man page, as roff. To read it: rorqual manual | man -l -"};
    cli_parse(&parser, argc, argv);
    cli_print_manual(COMMANDS, RQ_COUNT(COMMANDS));
    return RQ_OK;
}

static rq_status print_completion(int argc, char **argv, rq_error *err)
{
    const char *shell = NULL;
    cli_parser parser = {
        .usage = "bash|zsh",
        .about =
            "Prints a script that completes commands, options and pulled models in that shell. "
            "An installation has both. To try one: source <(rorqual completion bash)",
        .operand_name = "bash|zsh",
        .operand = &shell,
    };
    cli_parse(&parser, argc, argv);
    if (!strcmp(shell, "bash"))
        cli_print_bash_completion(COMMANDS, RQ_COUNT(COMMANDS));
    else if (!strcmp(shell, "zsh"))
        cli_print_zsh_completion(COMMANDS, RQ_COUNT(COMMANDS));
    else
        return rq_fail(err, RQ_ERR_ARGUMENT, "there are completions for bash and zsh, not '%s'",
                       shell);
    return RQ_OK;
}

static void print_usage(FILE *to)
{
    fputs("Usage: rorqual COMMAND [OPTIONS]\n\nRuns DeepSeek-V4 on a GPU or a CPU.\n\nCommands:\n",
          to);
    for (size_t i = 0; i < RQ_COUNT(COMMANDS); i++)
        fprintf(to, "  %-10s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\n'rorqual COMMAND --help' lists a command's options; --version names this release.\n",
          to);
}

static rq_status refuse_command(const char *name, rq_error *err)
{
    static const char *const SYNONYMS[][2] = {{"ls", "list"},          {"show", "info"},
                                              {"remove", "rm"},        {"delete", "rm"},
                                              {"download", "pull"},    {"quantize", "convert"},
                                              {"perplexity", "score"}, {"version", "--version"},
                                              {"-v", "--version"},     {"-V", "--version"}};
    cli_guess guess = {.word = name};
    for (size_t i = 0; i < RQ_COUNT(SYNONYMS); i++)
        guess.name = strcmp(name, SYNONYMS[i][0]) ? guess.name : SYNONYMS[i][1];
    if (name[0] == '-' && !guess.name)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "unknown command '%.*s'; options follow a command, such as chat or serve; "
                       "see 'rorqual --help'",
                       (int)strcspn(name, "="), name);
    if (strpbrk(name, "/."))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "unknown command '%s'; a model follows a command, such as chat or serve; "
                       "see 'rorqual --help'",
                       name);
    for (size_t i = 0; i < RQ_COUNT(COMMANDS); i++)
        cli_guess_consider(&guess, COMMANDS[i].name); /* none beats a synonym, which has no slips */
    return rq_fail(err, RQ_ERR_ARGUMENT, "unknown command '%s'%s%s; see 'rorqual --help'", name,
                   guess.name ? "; perhaps you meant " : "", guess.name ? guess.name : "");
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
    return refuse_command(name, err);
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        fputc('\n', stderr);
        cli_advise(&(rq_plan_request){0}, NULL);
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
