#include "backend/cpu/books.h"

#include <pthread.h>

#include "format/codebooks.h"

rq_books rq_cpu_books;

static void set_entry(rq_book *book, int index, unsigned entry)
{
    const int step = index / RQ_BOOK_STEP;
    for (int p = 0; p < 2; p++) {
        const uint8_t byte = book->planes[p][index] = entry >> 8 * p;
        book->words[index] |= (uint32_t)byte << 16 * p;
        if (index % RQ_BOOK_STEP == 0)
            book->first[p][step] = byte;
        if (index < RQ_SMALL_BOOK)
            book->changes[p][index] = index % RQ_BOOK_PART < RQ_BOOK_STEP
                                          ? byte
                                          : byte ^ book->planes[p][index - RQ_BOOK_STEP];
    }
    book->last[step] = entry >> 8;
}

/* A value's level is how many times `spacing` goes into its distance from `least`. */
static void pack_eights(rq_book *book, const void *entries, size_t size, int least, int spacing)
{
    const int8_t(*values)[8] = entries;
    for (size_t i = 0; i < size / sizeof *values; i++) {
        unsigned entry = 0;
        for (int j = 0; j < 8; j++)
            entry |= (values[i][j] - least) / spacing << 2 * j;
        set_entry(book, (int)i, entry);
    }
}

static void pack_fours(rq_book *book, const uint8_t (*values)[4], size_t count, int spacing)
{
    for (size_t i = 0; i < count; i++) {
        unsigned entry = 0;
        for (int j = 0; j < 4; j++)
            entry |= values[i][j] / spacing << (j % 2 * 8 + j / 2 * 4);
        set_entry(book, (int)i, entry);
    }
}

static void make_books(void)
{
    const rq_codebooks *from = &rq_codebook_tables;
    pack_eights(&rq_cpu_books.iq1, from->iq1_s, sizeof from->iq1_s, -1, 1);
    pack_eights(&rq_cpu_books.iq2_xxs, from->iq2_xxs, sizeof from->iq2_xxs, 8, 17);
    pack_eights(&rq_cpu_books.iq2_xs, from->iq2_xs, sizeof from->iq2_xs, 8, 17);
    pack_eights(&rq_cpu_books.iq2_s, from->iq2_s, sizeof from->iq2_s, 8, 17);
    pack_fours(&rq_cpu_books.iq3_xxs, from->iq3_xxs, RQ_COUNT(from->iq3_xxs), 8);
    pack_fours(&rq_cpu_books.iq3_s, from->iq3_s, RQ_COUNT(from->iq3_s), 2);
}

void rq_make_books(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_books);
}
