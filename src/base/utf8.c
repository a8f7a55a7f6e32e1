#include "base/utf8.h"

#define REPLACEMENT "\xEF\xBF\xBD"

/* Whether `byte` can be the next of a character. `lead` is given for the second byte, whose range
 * rules out overlong forms, surrogates and code points past U+10FFFF, and is 0 for later ones. */
static bool follows(uint8_t byte, uint8_t lead)
{
    const uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    const uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    return byte >= least && byte <= most;
}

size_t rq_utf8_read(int32_t *code, const char *text, size_t size)
{
    const uint8_t *bytes = (const uint8_t *)text;
    const uint8_t lead = bytes[0];
    *code = lead < 0x80 ? lead : RQ_UTF8_INVALID;
    const size_t length = rq_utf8_length(lead);
    if (length <= 1)
        return 1;
    int32_t value = lead & (0x7F >> length);
    for (size_t i = 1; i < length; i++) {
        if (i == size)
            *code = RQ_UTF8_UNFINISHED;
        if (i == size || !follows(bytes[i], i == 1 ? lead : 0))
            return i;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code = value;
    return length;
}

size_t rq_utf8_write(uint8_t out[RQ_UTF8_MAX], int32_t code)
{
    static const uint8_t LEADS[RQ_UTF8_MAX] = {0, 0xC0, 0xE0, 0xF0};
    const size_t last = (size_t)(code >= 0x80) + (code >= 0x800) + (code >= 0x10000);
    for (size_t i = last; i; i--, code >>= 6)
        out[i] = 0x80 | (code & 0x3F);
    out[0] = (uint8_t)(LEADS[last] | code);
    return last + 1;
}

size_t rq_utf8_valid(const char *text, size_t size)
{
    size_t at = 0;
    while (at < size) {
        int32_t code = 0;
        const size_t length =
            (uint8_t)text[at] < 0x80 ? 1 : rq_utf8_read(&code, text + at, size - at);
        if (code < 0)
            break;
        at += length;
    }
    return at;
}

rq_status rq_utf8_require(const char *text, size_t size, const char *what, rq_error *err)
{
    const size_t valid = rq_utf8_valid(text, size);
    if (valid == size)
        return RQ_OK;
    return rq_fail(err, RQ_ERR_ARGUMENT,
                   "%s is not UTF-8 (byte 0x%02X at offset %zu); convert it first, as with iconv",
                   what, (uint8_t)text[valid], valid);
}

size_t rq_utf8_repair(rq_buffer *out, const char *text, size_t size, bool more)
{
    size_t at = 0;
    while (at < size) {
        const size_t valid = rq_utf8_valid(text + at, size - at);
        rq_buffer_append(out, text + at, valid);
        at += valid;
        if (at == size)
            break;
        int32_t code;
        const size_t length = rq_utf8_read(&code, text + at, size - at);
        if (code == RQ_UTF8_UNFINISHED && more)
            break;
        rq_buffer_puts(out, REPLACEMENT);
        at += length;
    }
    return at;
}
