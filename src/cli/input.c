#include "cli/input.h"

#include <string.h>

#include "base/file.h"
#include "base/utf8.h"

/* UTF-16 without a BOM would pass for UTF-8, but for its zero bytes. */
static rq_status check_text(const rq_buffer *text, const char *name, rq_error *err)
{
    if (text->failed)
        return rq_fail_memory(err);
    const size_t valid = text->size ? rq_utf8_valid(text->data, strlen(text->data)) : 0;
    if (valid == text->size)
        return RQ_OK;
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s is not UTF-8 text (0x%02X at byte %zu); save it as UTF-8", name,
                   (uint8_t)text->data[valid], valid);
}

static rq_status read_file(rq_buffer *out, const char *path, rq_error *err)
{
    const bool piped = !path || strcmp(path, "-") == 0;
    RQ_TRY(rq_file_read_text(out, piped ? NULL : path, err));
    return check_text(out, piped ? "standard input" : path, err);
}

rq_status cli_read_text(rq_buffer *out, const char *literal, const char *path, rq_error *err)
{
    if (!literal)
        return read_file(out, path, err);
    rq_buffer_puts(out, literal);
    RQ_TRY(check_text(out, "the prompt", err));
    rq_buffer file = {0};
    const rq_status status = path ? read_file(&file, path, err) : RQ_OK;
    rq_buffer_puts(out, out->size && file.size ? "\n\n" : "");
    rq_buffer_append(out, file.data, file.size);
    rq_buffer_free(&file);
    return status == RQ_OK && out->failed ? rq_fail_memory(err) : status;
}
