#include "cli/line_editor.h"

#include <errno.h>
#include <poll.h>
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
#include <wchar.h>

enum { HISTORY_LINES = 1000, CTRL_C = 3 };

/* Between the first two, a terminal puts the next two around whatever is pasted. */
#define MARK_PASTES "\033[?2004h"
#define STOP_MARKING_PASTES "\033[?2004l"
#define PASTE_START "\033[200~"
#define PASTE_END L"\033[201~"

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

static bool take_paste_end(EditLine *editor)
{
    const LineInfoW *line = el_wline(editor);
    const int length = (int)wcslen(PASTE_END);
    const bool ended = line->cursor - line->buffer >= length &&
                       wmemcmp(line->cursor - length, PASTE_END, length) == 0;
    if (ended)
        el_deletestr(editor, length);
    return ended;
}

/* Pasted text is no keys: its tabs and line breaks go into the line. */
static unsigned char insert_paste(EditLine *editor, wint_t key)
{
    (void)key;
    wchar_t half_of_crlf = 0; /* libedit has the terminal swap the two */
    for (wchar_t c; el_wgetc(editor, &c) == 1;) {
        const bool breaks = c == L'\r' || c == L'\n';
        const bool completes = breaks && half_of_crlf && c != half_of_crlf;
        half_of_crlf = breaks && !completes ? c : 0;
        if (!completes && c != CTRL_C)
            el_winsertstr(editor, (wchar_t[]){breaks ? L'\n' : c, 0});
        if (take_paste_end(editor))
            break;
    }
    return CC_REFRESH;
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
    el_wset(e->editor, EL_ADDFN, L"paste", L"Insert pasted text", insert_paste);
    el_set(e->editor, EL_BIND, PASTE_START, "paste", NULL);
    el_set(e->editor, EL_BIND, "^I", "ed-insert", NULL);
    read_ctrl_c_as_a_key(e->editor);
    return true;
}

static bool read_edited(cli_line_editor *e)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDERR_FILENO) || (!e->editor && !start_editor(e)))
        return read_plain(e);
    int count;
    fputs(MARK_PASTES, stderr);
    const char *line = el_gets(e->editor, &count);
    const int cause = errno;
    fputs(STOP_MARKING_PASTES, stderr);
    if (!line) {
        errno = count < 0 ? cause : 0;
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

static bool append_line(cli_line_editor *e, const char *prompt)
{
    static const char BOM[] = "\xEF\xBB\xBF";
    e->prompt = prompt;
    if (!read_edited(e))
        return false;
    const char *line = e->line;
    if (!e->past_first_line && strncmp(line, BOM, strlen(BOM)) == 0)
        line += strlen(BOM);
    e->past_first_line = true;
    size_t size = strlen(line);
    size -= size > 0 && line[size - 1] == '\n';
    size -= size > 0 && line[size - 1] == '\r';
    rq_buffer_append(&e->text, line, size);
    return true;
}

/* No one types that fast. It tells a paste that the terminal has not marked, as during a reply. */
static bool more_has_come(void)
{
    return isatty(STDIN_FILENO) && poll(&(struct pollfd){STDIN_FILENO, POLLIN, 0}, 1, 0) == 1;
}

const char *cli_read_line(cli_line_editor *editor, const char *prompt)
{
    rq_buffer *text = &editor->text;
    rq_buffer_truncate(text, 0);
    errno = 0;
    if (editor->ended || !append_line(editor, prompt))
        return NULL;
    while (!editor->ended && more_has_come()) {
        const size_t size = text->size;
        rq_buffer_puts(text, "\n");
        if (append_line(editor, CLI_GOING_ON))
            continue;
        if (errno == EINTR)
            return NULL;
        rq_buffer_truncate(text, size);
        editor->ended = true;
    }
    errno = text->failed ? ENOMEM : 0;
    return text->failed ? NULL : text->size ? text->data : "";
}

void cli_line_editor_close(cli_line_editor *editor)
{
    end_editor(editor);
    rq_buffer_free(&editor->text);
    free(editor->line);
}
