#include "server/problem.h"

#include <stdio.h>

#include "server/json_writer.h"

void api_fail(api_problem *problem, int status, const char *field, const char *format, ...)
{
    if (problem->status)
        return;
    problem->status = status;
    problem->field = field;
    va_list values;
    va_start(values, format);
    vsnprintf(problem->message, sizeof problem->message, format, values);
    va_end(values);
}

bool api_check(api_problem *problem, rq_status status, const rq_error *err)
{
    const bool clients_fault = status == RQ_ERR_ARGUMENT || status == RQ_ERR_FORMAT ||
                               status == RQ_ERR_UNSUPPORTED || status == RQ_ERR_CONTEXT;
    if (status != RQ_OK)
        api_fail(problem, clients_fault ? HTTP_BAD_REQUEST : HTTP_FAILED, NULL, "%s", err->message);
    return !problem->status;
}

void api_fail_memory(api_problem *problem)
{
    api_fail(problem, HTTP_FAILED, NULL, "the server is out of memory");
}

static const char *error_type(int status)
{
    switch (status) {
    case HTTP_UNAUTHORIZED:
        return "authentication_error";
    case HTTP_FORBIDDEN:
        return "permission_error";
    case HTTP_NOT_FOUND:
        return "not_found_error";
    case HTTP_TOO_LARGE:
        return "request_too_large";
    case HTTP_TOO_MANY:
        return "rate_limit_error";
    default:
        return status < HTTP_FAILED ? "invalid_request_error" : "api_error";
    }
}

/* Agents shorten their history when they see these very words, and give up on any others. */
void api_write_problem(rq_buffer *out, const api_problem *problem, api_family family)
{
    const char *type = error_type(problem->status);
    const uint64_t tokens = problem->tokens, context = problem->context;
    if (family == API_OLLAMA && tokens)
        api_write(out,
                  "{'error':'the input length exceeds the context length: the prompt has %u "
                  "tokens, and the most is %u'}",
                  tokens, context - 1);
    else if (family == API_OLLAMA)
        api_write(out, "{'error':%s}", problem->message);
    else if (family == API_ANTHROPIC && tokens)
        api_write(out,
                  "{'type':'error','error':{'type':%s,'message':'prompt is too long: %u tokens > "
                  "%u maximum'}}",
                  type, tokens, context - (tokens == context));
    else if (family == API_ANTHROPIC)
        api_write(out, "{'type':'error','error':{'type':%s,'message':%s}}", type, problem->message);
    else if (tokens)
        api_write(out,
                  "{'error':{'message':'This model%rs maximum context length is %u tokens. "
                  "However, you requested %u tokens.',"
                  "'type':%s,'param':'messages','code':'context_length_exceeded'}}",
                  "'", context, tokens + (tokens == context), type);
    else
        api_write(out, "{'error':{'message':%s,'type':%s,'param':%s,'code':%s}}", problem->message,
                  type, problem->field, problem->code);
}
