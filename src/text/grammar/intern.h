/* Numbering lists of integers, so that equal lists get equal numbers. */
#ifndef RQ_TEXT_GRAMMAR_INTERN_H
#define RQ_TEXT_GRAMMAR_INTERN_H

#include "base/buffer.h"

typedef struct {
    uint32_t hash;
    int32_t successor; /* the number plus one; 0 in an empty slot */
} rq_intern_slot;

/* Zero it to start. */
typedef struct {
    rq_buffer values; /* int32_t: the lists, end to end */
    rq_buffer ends;   /* size_t, by number */
    rq_intern_slot *slots;
    size_t slot_count;
    int32_t count;
} rq_intern;

/* Numbers rise from 0 in order of first sight. -1 if memory runs out. */
int32_t rq_intern_number(rq_intern *table, const int32_t *list, size_t length);
bool rq_intern_has(const rq_intern *table, const int32_t *list, size_t length);
/* Valid until the next list is numbered. `length` may be NULL. */
const int32_t *rq_intern_list(size_t *length, const rq_intern *table, int32_t number);
void rq_intern_free(rq_intern *table);

/* A number remembered for each list; 0 until it is set. Zero it to start. */
typedef struct {
    rq_intern keys;
    rq_buffer values; /* int32_t, by slot */
} rq_memo;

/* -1 if memory runs out. */
int32_t rq_memo_slot(rq_memo *memo, const int32_t *key, size_t length);
/* Valid until the next slot is asked for. */
int32_t *rq_memo_value(const rq_memo *memo, int32_t slot);
void rq_memo_free(rq_memo *memo);

#endif
