#include "format/byte_alphabet.h"

#include "base/utf8.h"

int rq_alphabet_byte(int32_t code)
{
    enum { BYTES = 256, SOFT_HYPHEN = 173, LOW_CONTROLS = 33, HIGH_CONTROLS = 34, DELETE = 127 };
    if (code < BYTES) {
        const bool prints = code >= LOW_CONTROLS && code != SOFT_HYPHEN &&
                            (code < DELETE || code >= DELETE + HIGH_CONTROLS);
        return prints ? code : -1;
    }
    const int place = code - BYTES;
    if (place < LOW_CONTROLS)
        return place;
    if (place < LOW_CONTROLS + HIGH_CONTROLS)
        return DELETE + place - LOW_CONTROLS;
    return place == LOW_CONTROLS + HIGH_CONTROLS ? SOFT_HYPHEN : -1;
}

bool rq_unspell(rq_buffer *out, rq_string spelling)
{
    for (size_t at = 0; at < spelling.size;) {
        int32_t code;
        at += rq_utf8_read(&code, spelling.data + at, spelling.size - at);
        const int byte = rq_alphabet_byte(code);
        if (byte < 0)
            return false;
        rq_buffer_append(out, &(uint8_t){byte}, 1);
    }
    return true;
}
