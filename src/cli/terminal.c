#include "cli/terminal.h"

#include <stdarg.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"

enum { BAR_CELLS = 30 };
static const double BAR_DELAY = 0.3, BAR_PERIOD = 0.1; /* seconds */

#define WIPE_LINE "\r\033[K"

void cli_notice(const char *format, ...)
{
    va_list args;
    va_start(args, format);
    flockfile(stderr);
    fputs("rorqual: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    funlockfile(stderr);
    va_end(args);
}

static void draw_bar(void *user, uint64_t done, uint64_t total)
{
    cli_bar *bar = user;
    const double now = rq_seconds();
    if (!done || done > total || now < bar->started + BAR_DELAY || now < bar->drawn + BAR_PERIOD)
        return;
    bar->drawn = now;

    const double share = (double)done / (double)total;
    char cells[BAR_CELLS + 1] = "";
    for (int i = 0; i < BAR_CELLS; i++)
        cells[i] = i < share * BAR_CELLS ? '#' : '-';
    const long left = (long)((now - bar->started) * (1 - share) / share);
    fprintf(stderr, WIPE_LINE "%s [%s] %3.0f%%  %ld:%02ld left", bar->label, cells, 100 * share,
            left / 60, left % 60);
}

rq_progress cli_bar_start(cli_bar *bar, const char *label)
{
    *bar = (cli_bar){.label = label, .started = rq_seconds()};
    return (rq_progress){isatty(STDERR_FILENO) ? draw_bar : NULL, bar};
}

void cli_bar_end(cli_bar *bar)
{
    if (bar->drawn > 0)
        fputs(WIPE_LINE, stderr);
    bar->drawn = 0;
}
