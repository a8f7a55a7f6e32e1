#include "model/load/problems.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

/* What an rq_error has room for, beside a path and the remedy. */
enum { MAX_LIST_BYTES = 680 };

void rq_problems_add(rq_problems *problems, const char *kind, const char *format, ...)
{
    int at = 0;
    while (at < problems->kinds && strcmp(problems->found[at].kind, kind) != 0)
        at++;
    if (at == RQ_MAX_PROBLEM_KINDS || problems->found[at].count++ > 0)
        return;
    problems->kinds++;
    snprintf(problems->found[at].kind, RQ_MAX_PROBLEM_TEXT, "%s", kind);
    va_list args;
    va_start(args, format);
    vsnprintf(problems->found[at].example, RQ_MAX_PROBLEM_TEXT, format, args);
    va_end(args);
}

rq_status rq_problems_report(const rq_problems *problems, const char *path, rq_error *err)
{
    if (!problems->kinds)
        return RQ_OK;
    rq_buffer list = {0};
    int shown = 0;
    for (; shown < problems->kinds; shown++) {
        if (list.size + strlen(problems->found[shown].example) > MAX_LIST_BYTES)
            break;
        rq_buffer_printf(&list, "%s%s", shown ? "; " : "", problems->found[shown].example);
        if (problems->found[shown].count > 1)
            rq_buffer_printf(&list, " (and %d more like it)", problems->found[shown].count - 1);
    }
    if (shown < problems->kinds)
        rq_buffer_printf(&list, "; and %d other problems", problems->kinds - shown);
    rq_error_set(err, RQ_ERR_UNSUPPORTED,
                 "%s cannot be loaded: %s. Use an official DeepSeek-V4 checkpoint, or a GGUF made "
                 "from one by `rorqual convert` or llama.cpp",
                 path, list.failed ? "out of memory" : list.data);
    rq_buffer_free(&list);
    return RQ_ERR_UNSUPPORTED;
}
