/* Each script has a table of the options with their hints, and one function that completes a value
 * by its hint. In "auto|fixed|FILE", lower-case words are offered, and capitals name a kind. */
#include "cli/completion.h"

#include <stdio.h>
#include <string.h>

#include "cli/options.h"

#define FILE_KINDS "FILE|PATH|DIR"
#define MODEL_KINDS "MODEL|SOURCE"
#define PULLED_KINDS "OWNER/*"

static const char BASH_HEAD[] =
    "# Completion for bash, printed by `rorqual completion bash`.\n"
    "\n"
    "# Offers its arguments that start with $word. Bash replaces only what follows a colon.\n"
    "_rorqual_offer() {\n"
    "    local each kept=${word%\"${word##*:}\"}\n"
    "    [[ $COMP_WORDBREAKS == *:* ]] || kept=\n"
    "    for each; do\n"
    "        [[ $each == \"$word\"* ]] && COMPREPLY+=(\"${each#\"$kept\"}\")\n"
    "    done\n"
    "}\n"
    "\n"
    "_rorqual_value() {\n"
    "    local kind kinds pulled\n"
    "    IFS='|' read -ra kinds <<<\"$1\"\n"
    "    for kind in \"${kinds[@]}\"; do\n"
    "        case $kind in " MODEL_KINDS "|" PULLED_KINDS ")\n"
    "            mapfile -t pulled < <(\"${COMP_WORDS[0]}\" list --names 2>/dev/null)\n"
    "            _rorqual_offer \"${pulled[@]}\" ;;\n"
    "        esac\n"
    "        case $kind in\n"
    "        " MODEL_KINDS "|" FILE_KINDS ") compopt -o default ;;\n"
    "        [[:lower:][:digit:]]*) _rorqual_offer \"$kind\" ;;\n"
    "        esac\n"
    "    done\n"
    "}\n"
    "\n"
    "_rorqual() {\n"
    "    local line=${COMP_LINE:0:COMP_POINT} operand='' word before\n"
    "    local -A options=()\n"
    "    word=${line##*[ =]}\n"
    "    read -ra before <<<\"${line%\"$word\"}\"\n"
    "    COMPREPLY=()\n"
    "    case ${before[1]-help} in\n";

static const char BASH_TAIL[] = "    esac\n"
                                "    local hint=${options[${before[-1]%=}]-}\n"
                                "    if [[ $hint ]]; then\n"
                                "        _rorqual_value \"$hint\"\n"
                                "    elif [[ $word == -* || ! $operand ]]; then\n"
                                "        _rorqual_offer \"${!options[@]}\" --help\n"
                                "    else\n"
                                "        _rorqual_value \"$operand\"\n"
                                "    fi\n"
                                "}\n"
                                "\n"
                                "complete -F _rorqual rorqual\n";

static void print_bash_case(const cli_parser *parser, const char *command)
{
    const char *operand = cli_operand_name(parser);
    printf("    %s)\n        operand='%s'\n        options=(\n", command, operand ? operand : "");
    for (const cli_option *o = parser->options; o < parser->options + parser->count; o++) {
        printf("            [--%s]='%s'", o->name, o->hint ? o->hint : "");
        if (o->letter)
            printf(" [-%c]='%s'", o->letter, o->hint ? o->hint : "");
        putchar('\n');
    }
    puts("        ) ;;");
}

void cli_print_bash_completion(const cli_command_entry *commands, size_t count)
{
    printf("%s    help) operand='", BASH_HEAD);
    for (size_t i = 0; i < count; i++)
        printf("%s%s", i ? "|" : "", commands[i].name);
    puts("' options=([--version]='') ;;");
    for (size_t i = 0; i < count; i++)
        cli_inspect(commands[i].run, commands[i].name, print_bash_case);
    fputs(BASH_TAIL, stdout);
}

static const char ZSH_HEAD[] =
    "#compdef rorqual\n"
    "# Completion for zsh, printed by `rorqual completion zsh`.\n"
    "\n"
    "_rorqual_value() {\n"
    "    local kind\n"
    "    for kind in ${(s:|:)@[-1]}; do\n"
    "        case $kind in " MODEL_KINDS "|" PULLED_KINDS ")\n"
    "            compadd -- ${(f)\"$(${~program} list --names 2>/dev/null)\"} ;;\n"
    "        esac\n"
    "        case $kind in\n"
    "        " MODEL_KINDS "|" FILE_KINDS ") _files ;;\n"
    "        [[:lower:][:digit:]]*) compadd -- $kind ;;\n"
    "        esac\n"
    "    done\n"
    "}\n"
    "\n"
    "_rorqual() {\n"
    "    local program=$words[1]\n"
    "    local -a commands=(\n";

static const char ZSH_MIDDLE[] = "    )\n"
                                 "    if (( CURRENT == 2 )) || [[ $words[2] == help ]]; then\n"
                                 "        _describe command commands\n"
                                 "        return\n"
                                 "    fi\n"
                                 "    shift words\n"
                                 "    (( CURRENT-- ))\n"
                                 "    case $words[1] in\n";

/* The file is run as the function's body if it was found in $fpath, and may be sourced too. */
static const char ZSH_TAIL[] = "    esac\n"
                               "}\n"
                               "\n"
                               "if [[ $funcstack[1] == _rorqual ]]; then\n"
                               "    _rorqual \"$@\"\n"
                               "else\n"
                               "    compdef _rorqual rorqual\n"
                               "fi\n";

/* For the inside of single quotes, in a specification of _arguments or _describe. */
static void print_zsh_text(const char *text)
{
    for (; *text; text++) {
        if (*text == '\'')
            fputs("'\\''", stdout);
        else
            printf("%s%c", strchr("[]:\\", *text) ? "\\" : "", *text);
    }
}

static void print_zsh_value(const char *hint)
{
    putchar(':');
    print_zsh_text(hint);
    fputs(":_rorqual_value \"", stdout);
    printf("%.*s\"", (int)strcspn(hint, "[:"), hint);
}

static void print_zsh_case(const cli_parser *parser, const char *command)
{
    printf("    %s) _arguments -S", command);
    for (const cli_option *o = parser->options; o < parser->options + parser->count; o++) {
        printf(" \\\n        %s", o->texts ? "'*'" : "");
        if (o->letter)
            printf("{-%c,--%s%s}'[", o->letter, o->name, o->hint ? "=" : "");
        else
            printf("'--%s%s[", o->name, o->hint ? "=" : "");
        print_zsh_text(o->help);
        putchar(']');
        if (o->hint)
            print_zsh_value(o->hint);
        putchar('\'');
    }
    if (cli_operand_name(parser)) {
        fputs(" \\\n        ':", stdout);
        print_zsh_value(cli_operand_name(parser));
        putchar('\'');
    }
    puts(" \\\n        '--help[Show the help]' ;;");
}

void cli_print_zsh_completion(const cli_command_entry *commands, size_t count)
{
    fputs(ZSH_HEAD, stdout);
    for (size_t i = 0; i < count; i++) {
        printf("        '%s:", commands[i].name);
        print_zsh_text(commands[i].summary);
        puts("'");
    }
    fputs(ZSH_MIDDLE, stdout);
    for (size_t i = 0; i < count; i++)
        cli_inspect(commands[i].run, commands[i].name, print_zsh_case);
    fputs(ZSH_TAIL, stdout);
}
