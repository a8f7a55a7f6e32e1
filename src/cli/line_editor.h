/* Reading lines from standard input, with editing and history where there is a terminal for it. */
#ifndef RQ_CLI_LINE_EDITOR_H
#define RQ_CLI_LINE_EDITOR_H

#include "base/buffer.h"

#define CLI_GOING_ON ". " /* the prompt of a message's later lines */

/* Zero it to start. */
typedef struct {
    struct editline *editor; /* libedit's */
    struct history *history;
    const char *prompt;
    char *line;
    size_t capacity;
    rq_buffer text;
    bool past_first_line, ended;
} cli_line_editor;

/* Returns the next line without its ending, valid until the next call. At a terminal, lines that
 * were pasted together are one. NULL at the end of input, or with errno EINTR after Ctrl-C. The
 * prompt shows only on a terminal. */
const char *cli_read_line(cli_line_editor *editor, const char *prompt);
void cli_line_editor_close(cli_line_editor *editor);

#endif
