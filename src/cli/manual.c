#include "cli/manual.h"

#include <stdio.h>

#include "cli/options.h"

static const char HEAD[] =
    ".nh\n"
    ".ad l\n"
    ".SH NAME\n"
    "rorqual \\- run DeepSeek\\-V4 on a GPU or a CPU\n"
    ".SH SYNOPSIS\n"
    ".B rorqual\n"
    "COMMAND [MODEL] [OPTIONS]\n"
    ".SH DESCRIPTION\n"
    "Rorqual answers prompts in a terminal, serves coding agents and other clients over HTTP,\n"
    "and downloads, converts and measures models.\n"
    ".PP\n"
    "MODEL is a GGUF file, a checkpoint folder, OWNER/REPO:QUANT on Hugging Face,\n"
    "or the address of a repository or a file there.\n"
    "With none, a small demo model answers,\n"
    "and Rorqual says which published file suits this machine.\n"
    ".PP\n"
    "Results go to standard output, and notices and progress to standard error.\n"
    "A count may end in k or M, and a size in K, M, G or T; all are powers of 1,024.\n"
    ".SH COMMANDS\n";

static const char TAIL[] =
    ".SH ENVIRONMENT\n"
    ".TP\n.B RORQUAL_API_KEY\n"
    "The server's API key, if no option gives one.\n"
    ".TP\n.B HF_TOKEN\n"
    "The token for gated and private repositories.\n"
    ".TP\n.B HF_ENDPOINT\n"
    "A mirror of Hugging Face.\n"
    ".TP\n.BR HF_HUB_CACHE \", \" HF_HOME\n"
    "Where models are downloaded to; by default \\(ti/.cache/huggingface/hub.\n"
    ".SH EXIT STATUS\n"
    "0, or 1 for a failure, 2 for wrong usage, and 130 after Ctrl\\-C.\n"
    ".SH SEE ALSO\n"
    "The full manual is installed in share/doc/rorqual/docs; start with getting\\-started.md.\n";

/* On one line. roff would turn these characters into others that a shell does not take. */
static void print_text(const char *text)
{
    for (; *text; text++) {
        const char *escape = *text == '-'    ? "\\-"
                             : *text == '\\' ? "\\e"
                             : *text == '\'' ? "\\(aq"
                             : *text == '`'  ? "\\(ga"
                             : *text == '\n' ? " "
                                             : (char[]){*text, 0};
        fputs(escape, stdout);
    }
}

/* The mark of no width keeps a leading dot from being a request. */
static void print_line(const char *text)
{
    fputs("\\&", stdout);
    print_text(text);
    putchar('\n');
}

static void print_option(const cli_option *option)
{
    puts(".TP");
    if (option->letter)
        printf("\\fB\\-%c\\fR, ", option->letter);
    fputs("\\fB\\-\\-", stdout);
    print_text(option->name);
    fputs(option->hint ? "\\fR \\fI" : "", stdout);
    print_text(option->hint ? option->hint : "");
    puts("\\fR");
    print_line(option->help);
}

static void print_command(const cli_parser *parser, const char *command)
{
    printf(".SS rorqual %s%s", command, parser->usage[0] ? " " : "");
    print_text(cli_synopsis_of(parser).text);
    putchar('\n');
    print_line(parser->about);
    for (int i = 0; i < parser->count; i++)
        print_option(&parser->options[i]);
}

void cli_print_manual(const cli_command_entry *commands, size_t count)
{
    printf(".TH RORQUAL 1 \"\" \"rorqual %s\" \"User Commands\"\n%s", rq_version(), HEAD);
    for (size_t i = 0; i < count; i++) {
        printf(".TP\n.B %s\n", commands[i].name);
        print_line(commands[i].summary);
    }
    puts(".SH OPTIONS\nEvery command takes \\fB\\-h\\fR or \\fB\\-\\-help\\fR.");
    for (size_t i = 0; i < count; i++)
        cli_inspect(commands[i].run, commands[i].name, print_command);
    fputs(TAIL, stdout);
}
