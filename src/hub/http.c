#include "hub/http.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "format/catalog.h"

enum {
    MAX_REDIRECTS = 10,
    MAX_FRUITLESS_TRIES = 6, /* in a row; a try that brings new bytes starts the count again */
    FIRST_WAIT_MS = 125,     /* it doubles with each fruitless try */
    MAX_WAIT_SECONDS = 300,
    RECEIVE_BYTES = 1 << 19,
    RANGE_BYTES = 1 << 30,       /* the Hub does not serve a file of over 50 GB in one piece */
    MAX_SKIPPED_BYTES = 1 << 20, /* of the body of a redirect or an error */
};
enum { HTTP_OK = 200, HTTP_PARTIAL = 206, HTTP_REDIRECT = 300, HTTP_UNAUTHORISED = 401 };
enum { HTTP_FORBIDDEN = 403, HTTP_NOT_FOUND = 404, HTTP_TIMEOUT = 408, HTTP_BUSY = 429 };
enum { HTTP_SERVER_ERROR = 500 };

struct hub_client {
    const hub_request *request;
    CURL *curl;

    /* Of the exchange in hand. */
    hub_transfer *transfer;
    uint64_t at; /* where in the file the reply's next byte lies */
    bool body_started, worth_retrying;
    enum { BODY_SOUND, BODY_FOREIGN, BODY_TOO_LONG } body;
    size_t skipped;
    long quota_wait; /* seconds until the server's rate limit is lifted */
    double last_heard;
    char error_code[64];
    rq_status received;
    rq_error *err;
};

static long reply_status(const hub_client *client)
{
    long status = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RESPONSE_CODE, &status);
    return status;
}

/* `links` reads: <address>; rel="next", <address>; rel="last" */
static void find_next_page(rq_path *out, const char *links)
{
    for (const char *open = strchr(links, '<'); open; open = strchr(open + 1, '<')) {
        const int size = (int)strcspn(open + 1, ">");
        const char *relation = strstr(open + size, "rel=\"next\"");
        if (relation && !memchr(open + size, '<', (size_t)(relation - open - size)))
            *out = rq_path_format("%.*s", size, open + 1);
    }
}

/* `limit` reads: "api";r=REQUESTS_LEFT;t=SECONDS */
static long read_quota_wait(const char *limit)
{
    const char *left = strstr(limit, "r=");
    const char *seconds = left ? strstr(left, "t=") : NULL;
    return seconds && strtol(left + 2, NULL, 10) == 0 ? strtol(seconds + 2, NULL, 10) : 0;
}

static size_t on_header(char *data, size_t one, size_t size, void *user)
{
    static const char error_code[] = "X-Error-Code: ";
    static const char range[] = "Content-Range: bytes ";
    hub_client *client = user;
    rq_path line = rq_path_format("%.*s", (int)size, data);
    line.text[strcspn(line.text, "\r\n")] = '\0';
    if (strncasecmp(line.text, "Link:", strlen("Link:")) == 0)
        find_next_page(&client->transfer->next_page, line.text);
    if (strncasecmp(line.text, "RateLimit:", strlen("RateLimit:")) == 0)
        client->quota_wait = read_quota_wait(line.text);
    if (strncasecmp(line.text, range, strlen(range)) == 0)
        client->at = strtoull(line.text + strlen(range), NULL, 10);
    if (strncasecmp(line.text, error_code, strlen(error_code)) == 0)
        rq_copy_printable(client->error_code, sizeof client->error_code,
                          line.text + strlen(error_code), strlen(line.text) - strlen(error_code));
    client->last_heard = rq_seconds();
    return one * size;
}

static uint64_t end_of(const hub_transfer *transfer)
{
    return transfer->stop ? transfer->stop : transfer->size;
}

/* Status 200 means the whole file, from a server that ignores ranges, or else a proxy's page. */
static void start_body(hub_client *client, long status)
{
    const hub_transfer *transfer = client->transfer;
    curl_off_t length = -1;
    curl_easy_getinfo(client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    client->body_started = true;
    if (status == HTTP_OK)
        client->at = 0;
    if (status == HTTP_OK && transfer->size && length >= 0 && (uint64_t)length != transfer->size)
        client->body = (uint64_t)length < transfer->size ? BODY_FOREIGN : BODY_TOO_LONG;
    if (client->at > transfer->held)
        client->body = BODY_FOREIGN;
}

/* Bytes that the caller holds are never written again, so no reply can spoil them. */
static size_t on_body(char *data, size_t one, size_t size, void *user)
{
    hub_client *client = user;
    hub_transfer *transfer = client->transfer;
    const long status = reply_status(client);
    if (status != HTTP_OK && status != HTTP_PARTIAL)
        return (client->skipped += size) <= MAX_SKIPPED_BYTES ? one * size : 0;
    if (!client->body_started)
        start_body(client, status);
    if (client->body == BODY_SOUND && transfer->size && client->at + size > transfer->size)
        client->body = BODY_TOO_LONG;
    if (client->body != BODY_SOUND)
        return 0;

    const uint64_t first = client->at;
    client->at += size;
    const uint64_t end = transfer->stop ? RQ_MIN(client->at, transfer->stop) : client->at;
    if (end > transfer->held) {
        client->received =
            transfer->receive(transfer->user, transfer->held, data + (transfer->held - first),
                              end - transfer->held, client->err);
        transfer->held = end;
    }
    client->last_heard = rq_seconds();
    return client->received == RQ_OK && end == client->at ? one * size : 0;
}

/* Called about once a second, even in silence. */
static int on_tick(void *user, curl_off_t a, curl_off_t b, curl_off_t c, curl_off_t d)
{
    (void)a, (void)b, (void)c, (void)d;
    const hub_client *client = user;
    return rq_seconds() - client->last_heard > client->request->patience;
}

rq_status hub_client_open(hub_client **out, const hub_request *request, rq_error *err)
{
    hub_client *client = *out = calloc(1, sizeof *client);
    CURL *curl = client ? client->curl = curl_easy_init() : NULL;
    if (!curl)
        return rq_fail_memory(err);
    client->request = request;
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "rorqual/" RQ_VERSION);
    curl_easy_setopt(curl, CURLOPT_BUFFERSIZE, (long)RECEIVE_BYTES);
    curl_easy_setopt(curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(curl, CURLOPT_HEADERDATA, client);
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_body);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, client);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_tick);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, client);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, 0L);
    return RQ_OK;
}

void hub_client_close(hub_client *client)
{
    if (client)
        curl_easy_cleanup(client->curl);
    free(client);
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncmp(text, prefix, strlen(prefix)) == 0;
}

/* One request and its reply. */
static CURLcode exchange(hub_client *client, const char *url)
{
    const hub_request *request = client->request;
    hub_transfer *transfer = client->transfer;
    if (!starts_with(url, "https://") && !starts_with(url, "http://"))
        return CURLE_UNSUPPORTED_PROTOCOL;
    struct curl_slist *headers = NULL;
    if (request->token && starts_with(url, rq_path_format("%s/", request->endpoint).text))
        headers = curl_slist_append(
            NULL, rq_path_format("Authorization: Bearer %s", request->token).text);
    if (!transfer->size)
        transfer->held = 0;
    const uint64_t end = RQ_MIN(end_of(transfer), transfer->held + RANGE_BYTES);
    const bool in_pieces = end < transfer->size;
    const rq_path range = in_pieces
                              ? rq_path_format("%" PRIu64 "-%" PRIu64, transfer->held, end - 1)
                              : rq_path_format("%" PRIu64 "-", transfer->held);
    curl_easy_setopt(client->curl, CURLOPT_URL, url);
    curl_easy_setopt(client->curl, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(client->curl, CURLOPT_RANGE, transfer->held || in_pieces ? range.text : NULL);
    transfer->next_page.text[0] = client->error_code[0] = '\0';
    client->at = transfer->held;
    client->body_started = false;
    client->body = BODY_SOUND;
    client->skipped = 0;
    client->quota_wait = 0;
    client->last_heard = rq_seconds();
    const CURLcode result = curl_easy_perform(client->curl);
    curl_slist_free_all(headers);
    return result == CURLE_WRITE_ERROR ? CURLE_OK : result; /* on_body stopped it on purpose */
}

static const char *remedy_for(const hub_client *client, long status)
{
    if (strcmp(client->error_code, "GatedRepo") == 0)
        return "it is gated: accept its terms on its page, and set HF_TOKEN";
    if (strcmp(client->error_code, "RevisionNotFound") == 0)
        return "it has no such revision";
    if (status == HTTP_UNAUTHORISED || status == HTTP_FORBIDDEN || status == HTTP_NOT_FOUND)
        return "check its name and, if it is private, HF_TOKEN";
    return "run the command again later, and it will carry on";
}

/* A page that states no length shows itself only by ending early. What it added is taken back. */
static rq_status judge_body(hub_client *client, uint64_t held_before, rq_error *err)
{
    hub_transfer *transfer = client->transfer;
    if (!transfer->size)
        return RQ_OK;
    const bool page = reply_status(client) == HTTP_OK && client->at < end_of(transfer) &&
                      client->at <= MAX_SKIPPED_BYTES;
    if (client->body == BODY_SOUND && !page && transfer->held > held_before)
        return RQ_OK;
    transfer->held = held_before;
    RQ_TRY(transfer->receive(transfer->user, held_before, "", 0, err));
    if (client->body == BODY_TOO_LONG)
        return rq_fail(err, RQ_ERR_IO, "the server sent more of %s than it listed; try again",
                       transfer->name);
    client->worth_retrying = true;
    return rq_fail(err, RQ_ERR_IO,
                   "the server sent something else for %s, such as an error page; check the "
                   "network and run the command again, and it will carry on",
                   transfer->name);
}

static rq_status judge(hub_client *client, CURLcode result, uint64_t held_before, rq_error *err)
{
    const char *name = client->request->name;
    const long status = reply_status(client);
    RQ_TRY(client->received);
    if (result != CURLE_OK) {
        client->worth_retrying = result != CURLE_UNSUPPORTED_PROTOCOL &&
                                 result != CURLE_PEER_FAILED_VERIFICATION &&
                                 result != CURLE_TOO_MANY_REDIRECTS;
        return rq_fail(err, RQ_ERR_IO,
                       "cannot download %s from %s: %s; check the network and run the command "
                       "again, and it will carry on",
                       name, client->request->endpoint,
                       result == CURLE_ABORTED_BY_CALLBACK ? "the server fell silent"
                                                           : curl_easy_strerror(result));
    }
    if (status == HTTP_OK || status == HTTP_PARTIAL)
        return judge_body(client, held_before, err);
    client->worth_retrying =
        status == HTTP_TIMEOUT || status == HTTP_BUSY || status >= HTTP_SERVER_ERROR;
    return rq_fail(err, RQ_ERR_IO, "cannot download %s (HTTP %ld): %s", name, status,
                   remedy_for(client, status));
}

/* Redirects are followed here and not by libcurl, so that one rule says who sees the token. */
static rq_status try_once(hub_client *client, const char *url, rq_error *err)
{
    const uint64_t held_before = client->transfer->held;
    CURLcode result = exchange(client, url);
    for (int hops = 0; result == CURLE_OK && reply_status(client) / 100 == HTTP_REDIRECT / 100;
         hops++) {
        const char *location = NULL;
        curl_easy_getinfo(client->curl, CURLINFO_REDIRECT_URL, &location);
        char *copy = location && hops < MAX_REDIRECTS ? strdup(location) : NULL;
        result = copy ? exchange(client, copy) : CURLE_TOO_MANY_REDIRECTS;
        free(copy);
    }
    client->worth_retrying = false;
    return judge(client, result, held_before, err);
}

static void wait_to_retry(const hub_client *client, int fruitless)
{
    curl_off_t asked = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &asked);
    const unsigned seconds =
        (unsigned)RQ_MIN(RQ_MAX(RQ_MAX(asked, client->quota_wait), 0), MAX_WAIT_SECONDS);
    const unsigned backoff_ms = (unsigned)FIRST_WAIT_MS << fruitless;
    const bool limited = reply_status(client) == HTTP_BUSY || client->quota_wait > 0;
    if (limited || seconds)
        hub_notice(client->request, "%s: waiting %u s%s",
                   limited ? "the server's rate limit is reached" : "the server is busy",
                   seconds ? seconds : RQ_CEIL_DIV(backoff_ms, 1000),
                   limited && !client->request->token ? "; the limit is higher with HF_TOKEN" : "");
    sleep(seconds);
    usleep(1000 * backoff_ms);
}

rq_status hub_get(hub_client *client, const char *url, hub_transfer *transfer, rq_error *err)
{
    client->transfer = transfer;
    client->received = RQ_OK;
    client->err = err;
    uint64_t furthest = transfer->held;
    for (int fruitless = 1;; fruitless++) {
        const rq_status status = try_once(client, url, err);
        const bool advanced = transfer->held > furthest;
        fruitless = advanced ? 0 : fruitless;
        furthest = RQ_MAX(furthest, transfer->held);
        if (status == RQ_OK && advanced && transfer->held < end_of(transfer))
            continue;
        if (!client->worth_retrying || fruitless == MAX_FRUITLESS_TRIES)
            return status;
        wait_to_retry(client, fruitless);
    }
}

rq_status hub_collect(void *user, uint64_t at, const void *data, size_t size, rq_error *err)
{
    rq_buffer *body = user;
    rq_buffer_truncate(body, at);
    rq_buffer_append(body, data, size);
    return body->failed ? rq_fail_memory(err) : RQ_OK;
}

void hub_notice(const hub_request *request, const char *format, ...)
{
    char text[2 * sizeof(rq_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    request->listener.notice(request->listener.user, text);
}

rq_path hub_escape(const char *text, const char *kept)
{
    rq_buffer escaped = {0};
    for (; *text; text++) {
        const unsigned char byte = (unsigned char)*text;
        if ((isascii(byte) && isalnum(byte)) || strchr("-._~", byte) || strchr(kept, byte))
            rq_buffer_append(&escaped, text, 1);
        else
            rq_buffer_printf(&escaped, "%%%02X", byte);
    }
    const rq_path result = rq_path_format("%s", escaped.data ? escaped.data : "");
    rq_buffer_free(&escaped);
    return result;
}
