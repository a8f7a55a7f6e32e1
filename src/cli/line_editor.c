#include "cli/line_editor.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Leaves the prompt's line when no line feed was typed, and keeps errno. */
static bool end_without_line(void)
{
    const int cause = errno;
    if (isatty(STDIN_FILENO))
        fputc('\n', stderr);
    errno = cause;
    return false;
}

static bool read_plain(cli_line_editor *e)
{
    if (isatty(STDIN_FILENO))
        fputs(e->prompt, stderr);
    clearerr(stdin);
    errno = 0;
    return getline(&e->line, &e->capacity, stdin) >= 0 || end_without_line();
}

#ifdef RQ_WITH_LIBEDIT
#include <histedit.h>
#include <locale.h>

enum { HISTORY_LINES = 1000, CTRL_C = 3 };

static const char *prompt_of(EditLine *editor)
{
    cli_line_editor *e;
    el_get(editor, EL_CLIENTDATA, &e);
    return e->prompt;
}

/* As a signal, Ctrl-C would be lost whenever it came between two of libedit's reads. As a key, it
 * puts itself at the end of the line and enters it. */
static void read_ctrl_c_as_a_key(EditLine *editor)
{
    el_set(editor, EL_SETTY, "-d", "intr=", "-intr", NULL); /* off now, and after a reset */
    el_set(editor, EL_BIND, "-s", "^C", "^E^V^C^J", NULL);
}

static bool start_editor(cli_line_editor *e)
{
    setlocale(LC_CTYPE, "C.UTF-8"); /* under another, libedit would drop what is not ASCII */
    e->history = history_init();
    e->editor = e->history ? el_init("rorqual", stdin, stderr, stderr) : NULL;
    if (!e->editor)
        return false;
    history(e->history, &(HistEvent){0}, H_SETSIZE, HISTORY_LINES);
    el_set(e->editor, EL_CLIENTDATA, e);
    el_set(e->editor, EL_PROMPT, prompt_of);
    el_set(e->editor, EL_EDITOR, "emacs");
    el_set(e->editor, EL_SIGNAL, 1);
    el_set(e->editor, EL_HIST, history, e->history);
    read_ctrl_c_as_a_key(e->editor);
    return true;
}

static bool read_edited(cli_line_editor *e)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO) || (!e->editor && !start_editor(e)))
        return read_plain(e);
    int count;
    const char *line = el_gets(e->editor, &count);
    if (!line) {
        errno = count < 0 ? errno : 0;
        return end_without_line();
    }
    if (strchr(line, CTRL_C)) {
        errno = EINTR;
        return false;
    }
    if (count > 1)
        history(e->history, &(HistEvent){0}, H_ENTER, line);
    free(e->line);
    e->line = strdup(line);
    return e->line != NULL;
}

static void end_editor(cli_line_editor *e)
{
    if (e->editor) {
        el_set(e->editor, EL_BIND, "-r", "^C", NULL); /* el_end would leak its text */
        el_end(e->editor);
    }
    if (e->history)
        history_end(e->history);
}
#else
static bool read_edited(cli_line_editor *e)
{
    return read_plain(e);
}

static void end_editor(cli_line_editor *e)
{
    (void)e;
}
#endif

const char *cli_read_line(cli_line_editor *editor, const char *prompt)
{
    static const char BOM[] = "\xEF\xBB\xBF";
    editor->prompt = prompt;
    if (!read_edited(editor))
        return NULL;
    char *line = editor->line;
    if (!editor->past_first_line && strncmp(line, BOM, strlen(BOM)) == 0)
        line += strlen(BOM);
    editor->past_first_line = true;
    size_t size = strcspn(line, "\n");
    size -= size > 0 && line[size - 1] == '\r';
    line[size] = '\0';
    return line;
}

void cli_line_editor_close(cli_line_editor *editor)
{
    end_editor(editor);
    free(editor->line);
}
