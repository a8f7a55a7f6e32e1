#include "cli/options.h"

#include <assert.h>
#include <ctype.h>
#include <errno.h>
#include <getopt.h>
#include <limits.h>
#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/os.h"
#include "cli/hints.h"
#include "cli/terminal.h"

enum { HELP_COLUMN = 28, HELP_WIDTH = 100, FIRST_LONG_CODE = 256, KIBI = 1024 };

void cli_add_options(cli_parser *parser, const cli_option *options, size_t count)
{
    assert(parser->count + count <= CLI_MAX_OPTIONS);
    memcpy(parser->options + parser->count, options, count * sizeof *options);
    parser->count += (int)count;
}

/* -1 if the command has no such option. */
static int index_of_name(const cli_parser *parser, const char *name)
{
    int index = parser->count - 1;
    while (index >= 0 && strcmp(parser->options[index].name, name) != 0)
        index--;
    return index;
}

const char *cli_operand_name(const cli_parser *parser)
{
    return parser->operand                       ? parser->operand_name
           : index_of_name(parser, "model") >= 0 ? "MODEL"
                                                 : NULL;
}

cli_synopsis cli_synopsis_of(const cli_parser *parser)
{
    cli_synopsis synopsis;
    snprintf(synopsis.text, sizeof synopsis.text, "%s%s",
             !parser->operand && cli_operand_name(parser) ? "[MODEL] " : "", parser->usage);
    return synopsis;
}

/* Prints `text` from `column` on, breaking it between words and indenting to that column. */
static void print_wrapped(const char *text, int column)
{
    const size_t room = HELP_WIDTH - column;
    const char *space;
    while (strlen(text) > room && (space = rq_find_last(text, ' ', room + 1))) {
        printf("%.*s\n%*s", (int)(space - text), text, column, "");
        text = space + 1;
    }
    puts(text);
}

static void print_option(const cli_option *option)
{
    int used = option->letter ? printf("  -%c, ", option->letter) : printf("      ");
    used += printf("--%s", option->name);
    if (option->hint)
        used += printf(" %s", option->hint);
    if (used >= HELP_COLUMN - 1) {
        putchar('\n');
        used = 0;
    }
    printf("%*s", HELP_COLUMN - used, "");
    print_wrapped(option->help, HELP_COLUMN);
}

static _Noreturn void show_help(const cli_parser *parser, const char *command)
{
    printf("Usage: rorqual %s %s\n\n", command, cli_synopsis_of(parser).text);
    print_wrapped(parser->about, 0);
    puts("\nOptions:");
    for (int i = 0; i < parser->count; i++)
        print_option(&parser->options[i]);
    print_option(&(cli_option){.name = "help", .letter = 'h', .help = "Show this help"});
    exit(CLI_EXIT_OK);
}

static _Noreturn __attribute__((format(printf, 2, 3))) void refuse(const char *command,
                                                                   const char *format, ...)
{
    char message[sizeof((rq_error){0}.message)];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    cli_notice("%s; see 'rorqual %s --help'", message, command);
    exit(CLI_EXIT_USAGE);
}

/* Reads a number that may end in K, M, G or T, and returns where it ends: at `text` if none. */
static const char *read_scaled(double *out, const char *text)
{
    static const char SUFFIXES[] = "KMGT";
    char *end;
    *out = strtod(text, &end);
    const char *suffix = end > text && *end ? strchr(SUFFIXES, toupper((uint8_t)*end)) : NULL;
    if (!suffix)
        return end;
    for (const char *step = SUFFIXES; step <= suffix; step++)
        *out *= KIBI;
    return end + 1;
}

static double upper_limit(const cli_option *option)
{
    return option->max != 0 ? option->max : INT_MAX;
}

/* Phrased so that a NaN is out of range. */
static bool in_range(const cli_option *option, double value)
{
    return value >= option->min && value <= upper_limit(option);
}

static bool read_integers(int *out, int *count, int capacity, const cli_option *option,
                          const char *text)
{
    for (*count = 0; *count < capacity; text++) {
        double value;
        const char *end = read_scaled(&value, text);
        if (end == text || !in_range(option, value) || value != (int)value)
            return false;
        out[(*count)++] = (int)value;
        if (*end != ',')
            return !*end;
        text = end;
    }
    return false;
}

static bool read_number(const cli_option *option, const char *text)
{
    char *end;
    *option->number = strtof(text, &end);
    return end > text && !*end && in_range(option, *option->number);
}

/* A bare 32 or 8192 is meant as gigabytes or megabytes, and only the user knows which. */
static bool read_bytes(size_t *out, const char *text)
{
    double value;
    const char *end = read_scaled(&value, text);
    if (end == text || !(value >= 0 && value < 0x1p62))
        return false;
    *out = (size_t)value;
    if (isalpha((uint8_t)end[-1]))
        return !*end || strcasecmp(end, "B") == 0 || strcasecmp(end, "iB") == 0;
    return *end ? strcasecmp(end, "B") == 0 : value == 0 || value >= KIBI * KIBI;
}

static bool read_seed(uint64_t *out, const char *text)
{
    char *end;
    errno = 0;
    *out = strtoull(text, &end, 10);
    return isdigit((uint8_t)*text) && !*end && errno == 0;
}

static bool read_choice(int *out, const char *choices, const char *text)
{
    for (*out = 0; *choices; ++*out) {
        const size_t size = strcspn(choices, "|");
        if (size == strlen(text) && strncasecmp(choices, text, size) == 0)
            return true;
        choices += size + (choices[size] == '|');
    }
    return false;
}

/* Stores a value. If it is wrong, returns what the option takes instead. */
static const char *store(const cli_option *option, const char *text)
{
    int count;
    if (option->on || option->off)
        *(option->on ? option->on : option->off) = option->on != NULL;
    else if (option->text)
        *option->text = text;
    else if (option->texts && option->texts->count == CLI_MAX_ITEMS)
        return "fewer uses";
    else if (option->texts)
        option->texts->values[option->texts->count++] = text;
    else if (option->choice && !read_choice(option->choice, option->hint, text))
        return option->hint;
    else if (option->integer && !strcmp(option->hint, "SECONDS") && strpbrk(text, "kKmMgGtT"))
        return "a whole number of seconds"; /* 5m is no five million */
    else if (option->integer && !read_integers(option->integer, &count, 1, option, text))
        return "a whole number";
    else if (option->integers && !read_integers(option->integers->values, &option->integers->count,
                                                CLI_MAX_ITEMS, option, text))
        return "a short list, with commas, of whole numbers";
    else if (option->number && !read_number(option, text))
        return "a number";
    else if (option->bytes && !read_bytes(option->bytes, text))
        return "a size such as 512M or 24G, with its unit";
    else if (option->seed && !read_seed(option->seed, text))
        return "a whole number from 0 to 2^64-1";
    return NULL;
}

static void apply(const cli_option *option, const char *text, const char *command)
{
    const char *wanted = store(option, text);
    if (!wanted)
        return;
    /* Other programs ask for the default, or for no limit, with these. */
    const bool means_default = !strcmp(text, "0") || !strcmp(text, "-1");
    const char *advice = means_default ? "; for the default, leave it out" : "";
    if (!option->integer && !option->integers && !option->number)
        refuse(command, "--%s takes %s, not '%s'%s", option->name, wanted, text, advice);
    refuse(command, "--%s takes %s from %.10g to %.10g, not '%s'%s", option->name, wanted,
           option->min, upper_limit(option), text, advice);
}

/* What getopt_long() returns for an option. */
static int code_of(const cli_parser *parser, int index)
{
    return parser->options[index].letter ? parser->options[index].letter : FIRST_LONG_CODE + index;
}

static int index_of_code(const cli_parser *parser, int code)
{
    int index = parser->count - 1;
    while (index >= 0 && code_of(parser, index) != code)
        index--;
    return index;
}

/* Whether `word` is --NAME or --NAME=VALUE. */
static bool spells(const char *word, const char *name)
{
    const size_t size = strlen(name);
    return !strncmp(word, "--", 2) && !strncmp(word + 2, name, size) && strchr("=", word[2 + size]);
}

/* getopt_long() would take --keep for --keep-alive, -fa for -f a, and -hf for -h -f. Each is an
 * option of some other program, which must not pass for one of ours. */
static bool is_spelled_out(const char *word, const cli_option *option)
{
    if (word[1] == '-')
        return spells(word, option->name);
    const char *rest = word + 2;
    if (!*rest || !islower((uint8_t)*rest))
        return !*rest || option->hint;
    const size_t letters = strspn(rest, "abcdefghijklmnopqrstuvwxyz-_");
    return (option->text || option->texts) && !strchr("=", rest[letters]);
}

static bool has_hint(const cli_option *option, const char *hints)
{
    return option->hint && read_choice(&(int){0}, hints, option->hint);
}

/* As when a variable that should have held the value is empty. Text can be anything. */
static bool swallows_an_option(const cli_parser *parser, const cli_option *option,
                               const char *value)
{
    for (int i = 0; i < parser->count && !has_hint(option, "TEXT"); i++)
        if (spells(value, parser->options[i].name))
            return true;
    return false;
}

static _Noreturn void refuse_unknown(const cli_parser *parser, const char *word,
                                     const char *command)
{
    const rq_path flag =
        rq_path_format("%.*s", (int)strcspn(word, "="), word); /* a key may follow */
    const cli_foreign_flag *foreign = cli_find_foreign_flag(flag.text, command);
    if (foreign && !foreign->option)
        refuse(command, "unknown option '%s'; none is needed, since %s", flag.text, foreign->note);
    if (foreign && index_of_name(parser, foreign->option) >= 0)
        refuse(command, "unknown option '%s'; here it is --%s%s%s", flag.text, foreign->option,
               foreign->note ? ", " : "", foreign->note ? foreign->note : "");
    cli_guess guess = {.word = flag.text + strspn(flag.text, "-")};
    cli_guess_consider(&guess, "help");
    for (int i = 0; i < parser->count; i++)
        cli_guess_consider(&guess, parser->options[i].name);
    if (guess.name)
        refuse(command, "unknown option '%s'; perhaps you meant --%s", flag.text, guess.name);
    refuse(command, "unknown option '%s'", flag.text);
}

/* `word` is what getopt_long() has just read. */
static void take_option(cli_parser *parser, int code, const char *word, char **argv)
{
    const int index = index_of_code(parser, code == ':' || code == '?' ? optopt : code);
    const cli_option *option = index < 0 ? NULL : &parser->options[index];
    if (!option || !is_spelled_out(word, option))
        refuse_unknown(parser, word, argv[0]);
    if (code == '?')
        refuse(argv[0], "--%s takes no value", option->name);
    if (code == ':' || (optarg == argv[optind - 1] && swallows_an_option(parser, option, optarg)))
        refuse(argv[0], "%s needs a value", word);
    if (parser->given[index] && !option->texts && has_hint(option, "TEXT|FILE|LIST|HOST"))
        refuse(argv[0], "--%s is given twice, but takes one value", option->name);
    if (parser->model_is_operand && !strcmp(option->name, "model"))
        refuse(argv[0], "the model is given twice, with and without -m");
    parser->given[index] = true;
    apply(option, optarg, argv[0]);
}

/* A stray word is more often a prompt, or a value for a switch, than a model. */
static bool may_name_a_model(const char *word, bool first)
{
    return access(word, F_OK) == 0 || strstr(word, ".gguf") ||
           (!strpbrk(word, " \n") && (first || strchr(word, '/')));
}

/* `place` counts the operands before this one. */
static void take_operand(cli_parser *parser, int place, const char *word, char **argv)
{
    const int model = parser->operand ? -1 : index_of_name(parser, "model");
    if (parser->operand && !place) {
        *parser->operand = word;
    } else if (model >= 0 && !parser->given[model] && may_name_a_model(word, word == argv[1])) {
        *parser->options[model].text = word;
        parser->given[model] = parser->model_is_operand = true;
    } else {
        refuse(argv[0], "unexpected argument '%s'%s", word,
               index_of_name(parser, "prompt") >= 0 ? "; text goes after -p" : "");
    }
}

/* Set while cli_inspect() runs a command. */
static struct {
    cli_inspector *inspect;
    jmp_buf done;
} inspection;

void cli_inspect(rq_status (*command)(int, char **, rq_error *), const char *name,
                 cli_inspector *inspect)
{
    inspection.inspect = inspect;
    if (!setjmp(inspection.done))
        command(1, (char *[]){(char *)name, NULL}, NULL);
    inspection.inspect = NULL;
}

void cli_parse(cli_parser *parser, int argc, char **argv)
{
    if (inspection.inspect) {
        inspection.inspect(parser, argv[0]);
        longjmp(inspection.done, 1);
    }
    enum { OPERAND = 1 }; /* the "-" has getopt_long() return these, and keep the words in order */
    struct option names[CLI_MAX_OPTIONS + 2] = {{"help", no_argument, NULL, 'h'}};
    char letters[2 * CLI_MAX_OPTIONS + 4] = "-:h";
    char *letter = letters + strlen(letters);
    for (int i = 0; i < parser->count; i++) {
        const cli_option *option = &parser->options[i];
        names[i + 1] =
            (struct option){option->name, option->hint != NULL, NULL, code_of(parser, i)};
        if (option->letter)
            *letter++ = option->letter;
        if (option->letter && option->hint)
            *letter++ = ':';
    }

    bool help = false;
    int operands = 0;
    while (optind < argc) {
        const char *word = argv[optind];
        const int code = getopt_long(argc, argv, letters, names, NULL);
        if (code == -1)
            break;
        if (code == OPERAND)
            take_operand(parser, operands++, word, argv);
        else if (!strcmp(word, "-h") || !strcmp(word, "--help"))
            help = true; /* shown last, so that "-h HOST" is wrong usage and no success */
        else
            take_option(parser, code, word, argv);
    }
    while (optind < argc) /* after "--" */
        take_operand(parser, operands++, argv[optind++], argv);
    if (help)
        show_help(parser, argv[0]);
    if (parser->operand && !operands && !parser->operand_is_optional)
        refuse(argv[0], "%s is missing", parser->operand_name);
}

bool cli_was_given(const cli_parser *parser, const char *name)
{
    const int index = index_of_name(parser, name);
    return index >= 0 && parser->given[index];
}
