/* Reading lines from standard input, with editing and history where there is a terminal for it. */
#ifndef RQ_CLI_LINE_EDITOR_H
#define RQ_CLI_LINE_EDITOR_H

#include "base/common.h"

/* Zero it to start. */
typedef struct {
    struct editline *editor; /* libedit's */
    struct history *history;
    const char *prompt;
    char *line;
    size_t capacity;
    bool past_first_line;
} cli_line_editor;

/* Returns the next line without its ending, valid until the next call. NULL at the end of input, or
 * with errno EINTR after Ctrl-C. The prompt shows only on a terminal. */
const char *cli_read_line(cli_line_editor *editor, const char *prompt);
void cli_line_editor_close(cli_line_editor *editor);

#endif
