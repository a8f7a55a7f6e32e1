/* The IQ code books in the forms that vector kernels look up quickly. An entry holds no values but
 * their *levels*, which count the book's magnitudes from the least, in two bytes. Each byte of all
 * the entries is a *plane*. */
#ifndef RQ_BACKEND_CPU_BOOKS_H
#define RQ_BACKEND_CPU_BOOKS_H

#include <stdalign.h>

#include "backend/cpu/kernels.h"

enum {
    RQ_LARGEST_BOOK = 2048,
    RQ_SMALL_BOOK = 512, /* the largest whose planes every target looks up by shuffles */
    RQ_BOOK_PART = 128,  /* entries that seven bits index */
    RQ_BOOK_STEP = 16,   /* entries that one shuffle reaches */
};

typedef struct {
    /* Eight values have two bits each, from the low bits of plane 0 up. Four have a nibble each:
     * values 0 and 2 in plane 0, and 1 and 3 in plane 1. */
    alignas(RQ_LINE) uint8_t planes[2][RQ_LARGEST_BOOK];
    uint32_t words[RQ_LARGEST_BOOK]; /* plane 0 in byte 0, and plane 1 in byte 2 */
    /* The bits in which an entry differs from the one a step before, if that is in its part. */
    uint8_t changes[2][RQ_SMALL_BOOK];
    /* Of each step: both planes of its first entry, and plane 1 of its last. */
    uint8_t first[2][RQ_LARGEST_BOOK / RQ_BOOK_STEP], last[RQ_LARGEST_BOOK / RQ_BOOK_STEP];
} rq_book;

typedef struct {
    rq_book iq1, iq2_xxs, iq2_xs, iq2_s, iq3_xxs, iq3_s;
} rq_books;

/* Filled by the first call of rq_make_books(), from any thread, and never changed after. */
extern rq_books rq_cpu_books __attribute__((visibility("hidden")));
void rq_make_books(void);

#endif
