/* Why a request failed, and how each family of clients expects to hear it. */
#ifndef RQ_SERVER_PROBLEM_H
#define RQ_SERVER_PROBLEM_H

#include "base/buffer.h"
#include "base/error.h"

enum {
    HTTP_OK = 200,
    HTTP_NO_CONTENT = 204,
    HTTP_NOT_MODIFIED = 304,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_BAD_METHOD = 405,
    HTTP_TOO_LARGE = 413,
    HTTP_TOO_MANY = 429,
    HTTP_CLIENT_LEFT = 499, /* only logged */
    HTTP_FAILED = 500,
    HTTP_UNAVAILABLE = 503,
};

typedef enum { API_OPENAI, API_ANTHROPIC, API_OLLAMA } api_family;

/* Zero it. It keeps the first failure, so that code may go on and check once, at its end. */
typedef struct {
    int status;             /* 0 while there is no problem */
    const char *field;      /* of the request, or NULL; a string that lasts */
    const char *code;       /* OpenAI's word for it, or NULL */
    size_t tokens, context; /* of a prompt that is too long */
    char message[sizeof((rq_error){0}.message)];
} api_problem;

void api_fail(api_problem *problem, int status, const char *field, const char *format, ...)
    __attribute__((format(printf, 4, 5)));
/* Notes `err` unless `status` is RQ_OK. Returns whether there is still no problem. */
bool api_check(api_problem *problem, rq_status status, const rq_error *err);
void api_fail_memory(api_problem *problem);

void api_write_problem(rq_buffer *out, const api_problem *problem, api_family family);

#endif
