/* Running a batch through a pair of twins, and comparing them after every operation. */
#ifndef RQ_TESTS_LOCKSTEP_H
#define RQ_TESTS_LOCKSTEP_H

#include "support/twins.h"

enum { MAX_SPANS = 40, MAX_ROWS = 1024 };

typedef struct {
    int position, rows;
} stretch;

typedef struct {
    rq_batch batch;
    rq_span spans[MAX_SPANS];
    int32_t tokens[MAX_ROWS];
    int32_t *pages;
} made_batch;

typedef struct {
    int first_layer; /* which reads the embedding */
    bool ties, head;
    /* Products that follow one another, and a sum of experts with its `mix`, are compared only when
     * all are done. A GPU may then fuse them, as it does in real steps. */
    bool fused;
} scope;

int pages_each(const twins *t);

/* Stretch i is of the sequence with tail i, whose pages run backwards. */
void make_batch(made_batch *out, const twins *t, const stretch *stretches, int count);

void check_batch(twins *t, const stretch *stretches, int count, scope scope);

/* A block of the drafter's own, for each sequence at its position. */
void check_draft(twins *t, const int *positions, int count);

#define CHECK(t, scope, ...)                                                                       \
    do {                                                                                           \
        const stretch stretches_[] = {__VA_ARGS__};                                                \
        check_batch(t, stretches_, RQ_COUNT(stretches_), scope);                                   \
    } while (0)

/* A decode step of many sequences at different depths, with spans of one to `longest` rows. */
void check_crowd(twins *t, int count, int longest, scope scope);

#endif
