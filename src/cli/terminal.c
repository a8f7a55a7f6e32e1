#include "cli/terminal.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/utf8.h"

enum { BAR_CELLS = 30, LONGEST_TEXT = 1 << 14 /* of a format: several paths and a message */ };
static const double BAR_DELAY = 0.3, BAR_PERIOD = 0.1; /* seconds */

#define WIPE_LINE "\r\033[K"

static atomic_bool bar_shown; /* a notice, from any thread, must wipe it first */
static void (*compose_notice)(rq_buffer *out, const char *message);

static bool is_inert(int32_t code)
{
    enum { DELETE = 0x7F, LAST_CONTROL = 0x9F };
    return code == '\t' || code == '\n' || (code >= ' ' && code < DELETE) || code > LAST_CONTROL;
}

bool cli_write(FILE *stream, const char *text, size_t size)
{
    size_t written = 0;
    bool sound = true;
    for (size_t at = isatty(fileno(stream)) ? 0 : size, length; at < size; at += length) {
        int32_t code;
        length = rq_utf8_read(&code, text + at, size - at);
        if (is_inert(code))
            continue;
        sound &= fwrite(text + written, 1, at - written, stream) == at - written;
        for (written = at; written < at + length; written++)
            sound &= code == '\r' || fprintf(stream, "\\x%02X", (uint8_t)text[written]) > 0;
    }
    return fwrite(text + written, 1, size - written, stream) == size - written && sound;
}

void cli_printf(FILE *stream, const char *format, ...)
{
    char text[LONGEST_TEXT];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    cli_write(stream, text, strlen(text));
}

rq_status cli_print_and_free(rq_buffer *text, rq_error *err)
{
    const bool failed = text->failed;
    if (!failed && text->size)
        cli_write(stdout, text->data, text->size);
    rq_buffer_free(text);
    return failed ? rq_fail_memory(err) : RQ_OK;
}

void cli_notice(const char *format, ...)
{
    char message[LONGEST_TEXT];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    rq_buffer line = {0};
    if (compose_notice)
        compose_notice(&line, message);
    flockfile(stderr);
    fputs(atomic_exchange(&bar_shown, false) ? WIPE_LINE : "", stderr);
    if (line.size)
        cli_write(stderr, line.data, line.size);
    else
        cli_printf(stderr, "rorqual: %s\n", message);
    funlockfile(stderr);
    rq_buffer_free(&line);
}

void cli_style_notices(void (*compose)(rq_buffer *out, const char *message))
{
    compose_notice = compose;
}

static void draw_bar(void *user, uint64_t done, uint64_t total)
{
    cli_bar *bar = user;
    const double now = rq_seconds();
    if (!done || done > total || now < bar->started + BAR_DELAY || now < bar->drawn + BAR_PERIOD)
        return;
    bar->drawn = now;
    atomic_store(&bar_shown, true);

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
    if (bar->drawn > 0 && atomic_exchange(&bar_shown, false))
        fputs(WIPE_LINE, stderr);
    bar->drawn = 0;
}
