#include "cli/input.h"

#include <string.h>

#include "base/file.h"
#include "base/utf8.h"

rq_status cli_read_text(rq_buffer *out, const char *literal, const char *path, rq_error *err)
{
    if (literal && path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "give the text with -p or with -f, not both");
    if (path && strcmp(path, "-") == 0)
        path = NULL;
    if (literal)
        rq_buffer_puts(out, literal);
    else
        RQ_TRY(rq_file_read_text(out, path, err));
    if (out->failed)
        return rq_fail_memory(err);

    /* UTF-16 without a BOM would pass for UTF-8, but for its zero bytes. */
    const size_t valid = out->size ? rq_utf8_valid(out->data, strlen(out->data)) : 0;
    if (valid == out->size)
        return RQ_OK;
    const char *name = literal ? "the prompt" : "standard input";
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is not UTF-8 text (0x%02X at byte %zu); save it as UTF-8",
                   path ? path : name, (uint8_t)out->data[valid], valid);
}
