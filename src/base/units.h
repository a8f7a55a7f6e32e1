/* Sizes as people read them. */
#ifndef RQ_BASE_UNITS_H
#define RQ_BASE_UNITS_H

#include <stdio.h>

/* Returned by value, so that a call can stand in an argument list: rq_size(n).text. */
typedef struct {
    char text[24];
} rq_size_text;

/* In powers of 1,024, as options take them. */
static inline rq_size_text rq_size(double bytes)
{
    static const char *const UNITS[] = {"KiB", "MiB", "GiB"};
    int unit = 0;
    for (bytes /= 1024; unit < 2 && bytes >= 1024; unit++)
        bytes /= 1024;
    rq_size_text size;
    snprintf(size.text, sizeof size.text, "%.1f %s", bytes, UNITS[unit]);
    return size;
}

#endif
