/* Every weight type against the twin, and against itself in other batches. */
#include "backend/operations/common.h"

#include <stdlib.h>
#include <string.h>

#include "format/blocks.h"
#include "model/forward.h"
#include "support/driver.h"

enum { MAX_STAGES = 32 };

#define TYPE_OF(type, decode, values, bytes) type,
static const rq_type TYPES[] = {RQ_F32, RQ_F16, RQ_BF16, RQ_FP8, RQ_FP4, RQ_BLOCK_TYPES(TYPE_OF)};

static void print_times(twins *t, int rows)
{
    made_batch made;
    make_batch(&made, t, &(stretch){0, rows}, 1);
    for (int run = 0; run < 3; run++)
        rq_forward(t->tested, t->network, &made.batch, NULL);
    rq_stage_time stages[MAX_STAGES];
    const int count = t->tested->ops->profile(t->tested, stages, MAX_STAGES);
    print_message("  %4d rows, us:", rows);
    for (int i = 0; i < count; i++)
        print_message("%s %s %.1f", i ? ";" : "", stages[i].name, 1e6 * stages[i].seconds);
    print_message("\n");
    test_free(made.pages);
}

static void check_types(const char *name, int prefill_rows, int modes)
{
    rq_model *model = synthetic(name, 1, 7);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        for (int exact = 0; exact < modes; exact++) {
            twins t;
            open_twins(&t, &r.network, exact, MAX_ROWS, 2);
            CHECK(&t, (scope){0}, {0, prefill_rows});
            CHECK(&t, (scope){0}, {prefill_rows, 1});
            CHECK(&t, (scope){0}, {prefill_rows + 1, 8}, {0, 1});
            CHECK(&t, (scope){.fused = true}, {prefill_rows + 9, 1});
            if (settings.time && !exact) {
                print_times(&t, 1);
                print_times(&t, MAX_ROWS);
            }
            report(&t, rq_type_describe(TYPES[i])->name);
        }
        free_retyped(&r);
    }
    rq_model_close(model);
}

void test_block_types(void **state)
{
    (void)state;
    check_types("tiny:q2", 37, 2);
}

/* CUDA has a loop for each of several lengths. These prompts leave 6, 16 and 26 rows after whole
 * bundles of 32, and each expert gets about six rows in seven. */
void test_block_types_in_bundles_of_every_length(void **state)
{
    (void)state;
    needs_cuda();
    const int rows[] = {70, 80, 106, 122, 145};
    rq_model *model = synthetic("tiny:q2", 1, 7);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        twins t;
        open_twins(&t, &r.network, false, 256, 1);
        for (size_t j = 0; j < RQ_COUNT(rows); j++)
            CHECK(&t, (scope){0}, {0, rows[j]});
        report(&t, rq_type_describe(TYPES[i])->name);
        free_retyped(&r);
    }
    rq_model_close(model);
}

void test_block_types_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_types("flash:q2", 9, 1);
}

/* Feeds each sequence `span` tokens of its own from the start, and returns the first one's logits.
 */
static const float *decode_together(const driver *d, float *logits, int sequences, int span)
{
    int32_t tokens[RQ_DECODE_ROWS];
    feed feeds[RQ_DECODE_ROWS];
    for (int i = 0; i < RQ_DECODE_ROWS; i++)
        tokens[i] = (int32_t)(rq_mix64(i) % d->network->shape.vocab);
    for (int i = 0; i < sequences; i++)
        feeds[sequences - 1 - i] = (feed){i, tokens + i * span, 0, span};
    driver_step(d, logits, feeds, sequences);
    return logits + (size_t)(sequences - 1) * span * d->network->shape.vocab;
}

/* CUDA chooses among its kernels by type and by the number of rows, and the goldens have few types.
 */
static void check_same_bits(const char *name)
{
    static const int batches[][2] = {{1, 2}, {1, 8}, {9, 1}, {7, 3}, {37, 1}, {8, 8}};
    needs_cuda();
    const rq_backend_options options = {.max_rows = RQ_DECODE_ROWS,
                                        .context = RQ_PAGE_TOKENS,
                                        .tails = RQ_DECODE_ROWS,
                                        .processors = settings.processors,
                                        .shared_memory = settings.shared_memory};
    rq_model *model = synthetic(name, 1, RQ_MAX_EXPERTS_USED);
    const size_t row_bytes = rq_model_network(model)->shape.vocab * sizeof(float);
    float *alone = malloc(row_bytes), *logits = malloc(RQ_DECODE_ROWS * row_bytes);
    for (size_t i = 0; i < RQ_COUNT(TYPES); i++) {
        retyped r;
        retype_layer(&r, rq_model_network(model), TYPES[i]);
        driver d = driver_open("cuda", &r.network, options);
        decode_together(&d, alone, 1, 1);
        for (size_t j = 0; j < RQ_COUNT(batches); j++) {
            const float *crowded = decode_together(&d, logits, batches[j][0], batches[j][1]);
            if (memcmp((const void *)alone, (const void *)crowded, row_bytes) != 0) {
                print_error("%s differs in %d sequences of %d rows\n",
                            rq_type_describe(TYPES[i])->name, batches[j][0], batches[j][1]);
                settings.faults++;
            }
        }
        driver_close(&d);
        free_retyped(&r);
    }
    free(alone);
    free(logits);
    rq_model_close(model);
}

void test_same_bits_in_any_batch(void **state)
{
    (void)state;
    check_same_bits("tiny:q2");
}

void test_same_bits_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_same_bits("flash:q2");
}
