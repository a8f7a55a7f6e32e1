/* What commands tell the user beside their results: all of it goes to standard error. */
#ifndef RQ_CLI_TERMINAL_H
#define RQ_CLI_TERMINAL_H

#include "base/common.h"

enum { CLI_EXIT_OK = 0, CLI_EXIT_FAILURE = 1, CLI_EXIT_USAGE = 2, CLI_EXIT_INTERRUPTED = 130 };

/* One line, after the program's name. */
void cli_notice(const char *format, ...) __attribute__((format(printf, 1, 2)));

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
