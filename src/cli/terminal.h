/* Writing for the user. What commands tell beside their results goes to standard error. */
#ifndef RQ_CLI_TERMINAL_H
#define RQ_CLI_TERMINAL_H

#include <stdio.h>

#include "base/buffer.h"
#include "base/error.h"

enum { CLI_EXIT_OK = 0, CLI_EXIT_FAILURE = 1, CLI_EXIT_USAGE = 2, CLI_EXIT_INTERRUPTED = 130 };

/* For any text that is not the program's own. A terminal would obey control characters, so there
 * they are shown as \x1B is; tabs and line feeds pass, and carriage returns are left out. A pipe or
 * a file gets the bytes as they are. False if the write failed. */
bool cli_write(FILE *stream, const char *text, size_t size);
/* The same, for a format that gives under 16 KB. */
void cli_printf(FILE *stream, const char *format, ...) __attribute__((format(printf, 2, 3)));
/* Writes `text` to standard output as cli_write() does, unless it has failed, and frees it. */
rq_status cli_print_and_free(rq_buffer *text, rq_error *err);

/* One line, after the program's name, written as by cli_write(). */
void cli_notice(const char *format, ...) __attribute__((format(printf, 1, 2)));
/* From now on `compose` appends each notice's whole line. Call it before any thread starts. */
void cli_style_notices(void (*compose)(rq_buffer *out, const char *message));

/* A progress bar. It shows only on a terminal, and only once a job has proved slow. */
typedef struct {
    const char *label;
    double started, drawn; /* when; `drawn` is 0 while nothing is on the screen */
} cli_bar;

/* Returns the callback that draws `bar`. */
rq_progress cli_bar_start(cli_bar *bar, const char *label);
/* Wipes it off the screen. */
void cli_bar_end(cli_bar *bar);

#endif
