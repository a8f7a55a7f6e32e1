/* One table of options gives a command its parsing, its --help, its part of the man page and its
 * completions. */
#ifndef RQ_CLI_OPTIONS_H
#define RQ_CLI_OPTIONS_H

#include "base/common.h"
#include "base/error.h"

enum { CLI_MAX_OPTIONS = 64, CLI_MAX_ITEMS = 64 };

typedef struct {
    int values[CLI_MAX_ITEMS];
    int count;
} cli_integers;

typedef struct {
    const char *values[CLI_MAX_ITEMS];
    int count;
} cli_texts;

typedef struct {
    const char *name; /* without the dashes */
    char letter;      /* 0 for none */
    /* Stands for the value in the help; NULL for a switch. The last use of an option counts, but
     * a second TEXT, FILE, LIST or HOST is refused, since the user meant both. */
    const char *hint;
    const char *help;

    /* Exactly one of these receives the value. It is left alone if the option is absent. */
    bool *on, *off;         /* a switch that sets it, or clears it */
    const char **text;      /* points into argv */
    cli_texts *texts;       /* one for each use of the option */
    int *choice;            /* the value's place in the hint, which reads "a|b|c" */
    int *integer;           /* 32k is 32,768, and 1M is 1,048,576 */
    cli_integers *integers; /* separated by commas */
    float *number;
    size_t *bytes; /* 24G, 1.5GiB, 512M: powers of 1,024. Under 1M it needs a unit */
    uint64_t *seed;

    double min, max; /* of an integer or a number; a `max` of 0 sets no upper limit */
} cli_option;

/* Fill the first group of members and zero the rest. A command that has no operand, but has the
 * option "model", takes the model as a plain argument too. */
typedef struct {
    const char *usage; /* what follows "rorqual COMMAND" */
    const char *about;
    const char *operand_name; /* of the one argument that is not an option, or NULL */
    const char **operand;
    bool operand_is_optional;

    cli_option options[CLI_MAX_OPTIONS];
    bool given[CLI_MAX_OPTIONS];
    int count;
    bool model_is_operand;
} cli_parser;

/* Copies the options, so a table may be local to a function that adds a shared group. */
void cli_add_options(cli_parser *parser, const cli_option *options, size_t count);

/* Returns only if the command should go on. After --help it exits with 0; after wrong usage, with
 * a message and 2. */
void cli_parse(cli_parser *parser, int argc, char **argv);
/* Whether the command line had the option of that name. */
bool cli_was_given(const cli_parser *parser, const char *name);

/* What a plain argument stands for; NULL if the command takes none. */
const char *cli_operand_name(const cli_parser *parser);

typedef struct {
    char text[128];
} cli_synopsis;

/* What follows "rorqual COMMAND". */
cli_synopsis cli_synopsis_of(const cli_parser *parser);

typedef void cli_inspector(const cli_parser *parser, const char *command);
/* Runs a command as far as its cli_parse(), and shows `inspect` its options. So a command must do
 * nothing before that call but fill its tables. */
void cli_inspect(rq_status (*command)(int, char **, rq_error *), const char *name,
                 cli_inspector *inspect);

#endif
