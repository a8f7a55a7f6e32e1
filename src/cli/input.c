#include "cli/input.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "text/utf8.h"

enum { MAX_TEXT_MIB = 1024 };

static rq_status read_stream(rq_buffer *out, FILE *stream, const char *name, rq_error *err)
{
    char block[1 << 16];
    for (size_t size; (size = fread(block, 1, sizeof block, stream)) > 0;) {
        if (out->size + size > (size_t)MAX_TEXT_MIB << 20)
            return rq_fail(err, RQ_ERR_UNSUPPORTED, "%s holds over %d MiB of text; split it", name,
                           MAX_TEXT_MIB);
        rq_buffer_append(out, block, size);
        if (out->failed)
            return rq_fail_memory(err);
    }
    return ferror(stream) ? rq_fail(err, RQ_ERR_IO, "cannot read %s: %s", name, strerror(errno))
                          : RQ_OK;
}

static rq_status read_file(rq_buffer *out, const char *path, rq_error *err)
{
    FILE *file = fopen(path, "rb");
    if (!file)
        return rq_fail(err, RQ_ERR_IO, "cannot open %s: %s", path, strerror(errno));
    const rq_status status = read_stream(out, file, path, err);
    fclose(file);
    return status;
}

static void drop_bom_and_carriage_returns(rq_buffer *text)
{
    static const char BOM[] = "\xEF\xBB\xBF";
    size_t kept = 0;
    for (size_t i = strncmp(text->data, BOM, strlen(BOM)) ? 0 : strlen(BOM); i < text->size; i++)
        if (text->data[i] != '\r' || text->data[i + 1] != '\n')
            text->data[kept++] = text->data[i];
    rq_buffer_truncate(text, kept);
}

rq_status cli_read_text(rq_buffer *out, const char *literal, const char *path, rq_error *err)
{
    if (literal && path)
        return rq_fail(err, RQ_ERR_ARGUMENT, "give the text with -p or with -f, not both");
    const bool from_file = path && strcmp(path, "-") != 0;
    const char *name = from_file ? path : literal ? "the text" : "standard input";

    rq_buffer_puts(out, literal ? literal : "");
    if (out->failed)
        return rq_fail_memory(err);
    if (!literal)
        RQ_TRY(from_file ? read_file(out, path, err) : read_stream(out, stdin, name, err));

    /* UTF-16 without a BOM would pass for UTF-8, but for its zero bytes. */
    const size_t valid = rq_utf8_valid(out->data, strlen(out->data));
    if (valid < out->size)
        return rq_fail(err, RQ_ERR_FORMAT, "%s is not UTF-8 text (at byte %zu); save it as UTF-8",
                       name, valid);
    if (!literal)
        drop_bom_and_carriage_returns(out);
    return RQ_OK;
}
