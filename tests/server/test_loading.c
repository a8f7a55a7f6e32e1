/* A server that has no model yet. */
#include "support/testing.h"

#include <arpa/inet.h>
#include <stdlib.h>
#include <unistd.h>

#include "server/server.h"

static void health_is_503_while_the_model_loads(void **state)
{
    (void)state;
    static const char REQUEST[] = "GET /health HTTP/1.0\r\n\r\n";
    rq_error err;
    server *s;
    server_options options = {.host = "127.0.0.1", .timeout_seconds = 60};
    assert_ok(server_log_open(&options.log, -1, SERVER_LOG_TEXT, &err), err);
    assert_ok(server_open(&s, &options, &err), err);
    const struct sockaddr_in address = {
        .sin_family = AF_INET,
        .sin_addr.s_addr = htonl(INADDR_LOOPBACK),
        .sin_port = htons((uint16_t)strtol(strrchr(server_url(s), ':') + 1, NULL, 10))};
    const int client = socket(AF_INET, SOCK_STREAM, 0);
    assert_int_equal(connect(client, (const struct sockaddr *)&address, sizeof address), 0);
    assert_int_equal(write(client, REQUEST, strlen(REQUEST)), strlen(REQUEST));
    char response[1024] = "";
    assert_true(recv(client, response, sizeof response - 1, MSG_WAITALL) > 0);
    assert_non_null(strstr(response, " 503 "));
    assert_non_null(strstr(response, "Retry-After: 1"));
    assert_non_null(strstr(response, "the model is loading"));
    close(client);
    server_close(s);
    server_log_close(options.log);
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(health_is_503_while_the_model_loads)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
