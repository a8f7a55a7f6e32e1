/* The demo model's expected outputs, and how far from them a result may be: tests/golden. */
#ifndef RQ_TESTS_GOLDEN_H
#define RQ_TESTS_GOLDEN_H

#include "format/catalog.h"

enum {
    GOLDEN_PROMPTS = 8,
    GOLDEN_PROSE = 5,        /* the prompt of 260 tokens */
    GOLDEN_POSITIONS = 2725, /* in all prompts */
    GOLDEN_LONGEST = 1500,
    GOLDEN_TOP = 16,
    GOLDEN_GREEDY = 48,
    GOLDEN_VOCAB = 1536,
};

typedef struct {
    int length;
    int first;                                   /* of its positions, among those of all prompts */
    int32_t ids[GOLDEN_LONGEST + GOLDEN_GREEDY]; /* the prompt, then its greedy continuation */
    int32_t top_ids[GOLDEN_LONGEST][GOLDEN_TOP];
    float top_logprobs[GOLDEN_LONGEST][GOLDEN_TOP];
    float greedy_margin[GOLDEN_GREEDY];
} golden;

/* Fills in `g`, whose length is set, from tests/golden/STEM-LENGTH.json. */
void golden_read(golden *g, const char *stem);
/* A safetensors file of goldens, which the caller frees. */
rq_catalog golden_open(const char *path);
/* Copies a tensor of 32-bit values that has at most `capacity` bytes, and returns its count. */
int golden_tensor(void *out, size_t capacity, const rq_catalog *catalog, const char *name);

enum { GOLDEN_ANCHORS = 259, GOLDEN_BLOCK = 5, GOLDEN_MOST_IN_FULL = 12 };

/* DSpark's greedy drafts, each after the model's own token. Only some have their logits kept. */
typedef struct {
    int32_t text[1 + GOLDEN_ANCHORS], ids[GOLDEN_ANCHORS][1 + GOLDEN_BLOCK];
    float confidence[GOLDEN_ANCHORS][GOLDEN_BLOCK], margin[GOLDEN_ANCHORS][GOLDEN_BLOCK];
    int in_full;
    int32_t positions[GOLDEN_MOST_IN_FULL];
    float logits[GOLDEN_MOST_IN_FULL * GOLDEN_BLOCK * GOLDEN_VOCAB]; /* [in_full][block][vocab] */
} golden_drafts;

/* Valid until the next call. */
const golden_drafts *golden_read_drafts(const char *path);

int likeliest(const float *logits, int vocab);

/* The prompts, shortest first. */
const golden *golden_prompts(void);

typedef struct {
    double median_error, mean_error, mean_kl, top1;
    double greedy_margin; /* a continuation may part from the golden one where its margin is less */
} golden_limits;

golden_limits golden_limits_for(bool exact);

/* `logits` has a row for every position of the first `prompts` prompts. Prints the figures, and
 * fails the test unless they are within the limits. */
void assert_golden(const float *logits, int prompts, golden_limits limits);
/* The same for other goldens, from `g` on. */
void assert_predictions(const float *logits, const golden *g, int prompts, golden_limits limits);
/* The same for a model whose vocabulary is not GOLDEN_VOCAB. */
void assert_predictions_among(int vocab, const float *logits, const golden *g, int prompts,
                              golden_limits limits);
/* The same for the mean over the rows of KL(reference || logits). */
void assert_divergence(const float *logits, const float *reference, int rows, double limit);

#endif
