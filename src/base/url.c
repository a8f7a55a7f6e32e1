#include "base/url.h"

#include <ctype.h>
#include <stdlib.h>

rq_path rq_url_decode(const char *text, size_t size)
{
    rq_path out = {""};
    for (size_t at = 0, used = 0; at < size && used < RQ_PATH_MAX; used++) {
        const bool escaped = text[at] == '%' && at + 2 < size && isxdigit((uint8_t)text[at + 1]) &&
                             isxdigit((uint8_t)text[at + 2]);
        const long byte = escaped ? strtol((char[]){text[at + 1], text[at + 2], 0}, NULL, 16) : 0;
        out.text[used] = (char)(byte ? byte : text[at]);
        at += byte ? 3 : 1;
    }
    return out;
}
