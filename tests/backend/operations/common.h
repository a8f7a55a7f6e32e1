/* What the files of test_operations share. */
#ifndef RQ_TESTS_OPERATIONS_COMMON_H
#define RQ_TESTS_OPERATIONS_COMMON_H

#include "support/lockstep.h"
#include "synth/synthetic.h"

typedef struct {
    const rq_device *device;
    rq_device_info info;
    bool real, time;
    int processors, shared_memory;
    int faults; /* of the running test */
} operation_settings;

extern operation_settings settings;

/* These skip the test otherwise. */
void needs_real(void);
void needs_cuda(void);

rq_model *synthetic(const char *name, int layers, int experts);
rq_backend_options options_for(bool exact, int context, int tails);
void open_twins(twins *t, const rq_network *network, bool exact, int context, int tails);
/* Also closes them. */
void report(twins *t, const char *name);

/* One layer of a network, with every matrix in one type. */
typedef struct {
    rq_network network;
    rq_layer layer;
    rq_expert experts[RQ_MAX_EXPERTS_USED];
    void *storage[64];
    int stored;
} retyped;

void retype_layer(retyped *r, const rq_network *from, rq_type type);
void free_retyped(retyped *r);

/* block_types.c */
void test_block_types(void **state);
void test_block_types_in_bundles_of_every_length(void **state);
void test_block_types_at_real_size(void **state);
void test_same_bits_in_any_batch(void **state);
void test_same_bits_at_real_size(void **state);

/* fp8.c */
void test_products_in_fp8(void **state);
void test_fp8_refuses_a_huge_block(void **state);
void test_products_in_fp8_at_real_size(void **state);

/* draws.c */
void test_draws(void **state);
void test_draws_at_real_size(void **state);

#endif
