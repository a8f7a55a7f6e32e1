/* The log that never keeps its writers waiting. */
#include "support/testing.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "server/log/log.h"

enum { STAMP = sizeof "2000-01-01 00:00:00" };

static server_log *open_on_pipe(int ends[2], int flags, server_log_format format)
{
    rq_error err;
    server_log *log;
    assert_int_equal(pipe(ends), 0);
    assert_int_equal(fcntl(ends[1], F_SETFL, flags), 0);
    assert_ok(server_log_open(&log, ends[1], format, &err), err);
    return log;
}

static void text_stays_on_its_line_and_out_of_the_terminals_hands(void **state)
{
    (void)state;
    int ends[2];
    server_log *log = open_on_pipe(ends, 0, SERVER_LOG_TEXT);
    server_log_line(log, "%s.", "a\033[2J\r\nb\xC2\x9B\xFF\x7F \xC3\xA9");
    server_log_close(log);
    char text[64] = "";
    assert_true(read(ends[0], text, sizeof text - 1) > 0);
    assert_string_equal(text + STAMP, "a?[2J??b???? \xC3\xA9.\n");
    close(ends[0]);
    close(ends[1]);
}

/* The thread may hold one backlog while another piles up. */
static void unread_lines_are_dropped_and_counted(void **state)
{
    (void)state;
    enum { WIDTH = 1000, LINES = 4 * SERVER_LOG_BACKLOG / WIDTH };
    for (int blocking = 0; blocking < 2; blocking++) {
        int ends[2];
        server_log *log = open_on_pipe(ends, blocking ? 0 : O_NONBLOCK, SERVER_LOG_TEXT);
        for (int i = 0; i < LINES; i++)
            server_log_line(log, "%0*d", WIDTH, i);
        FILE *lines = fdopen(ends[0], "r");
        long kept = 0, dropped = 0;
        for (char line[2 * WIDTH]; kept + dropped < LINES && fgets(line, sizeof line, lines);) {
            const long number = strtol(line + STAMP, NULL, 10);
            if (strstr(line, "lines were dropped"))
                dropped += number;
            else
                assert_int_equal(number, kept++ + dropped);
        }
        assert_true(dropped > 0);
        assert_int_equal(kept + dropped, LINES);
        server_log_close(log);
        fclose(lines);
        close(ends[1]);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(text_stays_on_its_line_and_out_of_the_terminals_hands),
        cmocka_unit_test(unread_lines_are_dropped_and_counted),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
