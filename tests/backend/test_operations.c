/* Holds each operation of a back end to its plain C twin, on identical inputs.
 *
 *     test_operations [--device NAME] [--real] [--time] [--processors N] [--shared-memory BYTES]
 *                     [FILTER]
 *
 * The device is the one that `auto` takes. Without --real only the demo model's shape is tried;
 * with it, Flash's too. --time also prints the time of each stage, for each block type.
 */
#include "backend/operations/common.h"

#include <getopt.h>
#include <stdlib.h>

/* Ends each test, so that one run shows everything that is wrong. */
static int count_faults(void **state)
{
    (void)state;
    const int faults = settings.faults;
    settings.faults = 0;
    return faults;
}

/* ---- Shapes of batches ---- */

static void test_ragged_batches_from_an_empty_cache(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:q2", 0, 7);
    const scope all = {0, .head = true}, fused = {0, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 512, 3);
        CHECK(&t, all, {0, 1});
        CHECK(&t, all, {1, 2}, {0, 5});
        CHECK(&t, all, {3, 123}, {5, 1}, {0, 9});
        CHECK(&t, all, {126, 8}, {6, 7}, {9, 3});
        CHECK(&t, all, {134, 141}, {13, 33});
        CHECK(&t, all, {275, 1});
        CHECK(&t, fused, {276, 1});
        CHECK(&t, fused, {277, 5}, {46, 1});
        report(&t, "tiny:q2");
    }
    rq_model_close(model);
}

static void test_crowded_decode_steps(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:official", 0, 0);
    const scope all = {0, .ties = true, .head = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 1024, MAX_SPANS);
        twins_fill_cache(&t, pages_each(&t));
        check_crowd(&t, MAX_SPANS, 2, all);
        check_crowd(&t, 9, RQ_DECODE_SPAN, all);
        report(&t, "tiny:official");
    }
    rq_model_close(model);
}

static void check_long_caches(const char *name, int layers, int experts, scope scope, int prefill)
{
    rq_model *model = synthetic(name, layers, experts);
    twins t;
    open_twins(&t, rq_model_network(model), false, RQ_MAX_CONTEXT, 1);
    twins_fill_cache(&t, pages_each(&t));
    const int depths[] = {33000, 66000, RQ_MAX_CONTEXT - prefill - 2};
    for (size_t i = 0; i < RQ_COUNT(depths); i++) {
        CHECK(&t, scope, {depths[i], prefill});
        CHECK(&t, scope, {depths[i] + prefill, 2});
    }
    report(&t, name);
    rq_model_close(model);
}

static void test_long_caches(void **state)
{
    (void)state;
    check_long_caches("tiny:q2", 3, 0, (scope){1, .ties = true}, 9);
}

static void test_long_caches_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_long_caches("flash:q2", 4, 8, (scope){2, .ties = true}, 9);
}

static void check_real_size(const char *name, int experts, int first_choice, int first_layer)
{
    rq_model *model = synthetic(name, 4, experts);
    const scope apart = {first_layer, .head = true}, fused = {first_layer, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 2 * first_choice, 11);
        twins_fill_cache(&t, pages_each(&t));
        CHECK(&t, apart, {first_choice - 6, 11});
        CHECK(&t, apart, {first_choice + 124, 1});
        CHECK(&t, fused, {first_choice + 125, 1});
        CHECK(&t, fused, {first_choice + 126, 6});
        if (!exact) {
            CHECK(&t, apart, {first_choice + 132, RQ_DECODE_ROWS + 6});
            check_crowd(&t, 11, 1, apart);
        }
        report(&t, name);
    }
    rq_model_close(model);
}

static void test_flash_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("flash:q2", 0, 2051, 2);
}

static void test_pro_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("pro:official", 8, 4099, 2);
}

/* ---- V4.1 ---- */

/* Its candidates prune from token 128 on. */
static void test_v41(void **state)
{
    (void)state;
    rq_model *model;
    rq_error err;
    const rq_synthetic_spec spec = {"tiny-v41:q2", .drafter = RQ_DRAFTER_DSPARK};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    const scope all = {0, .ties = true, .head = true}, fused = {0, .fused = true};
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, rq_model_network(model), exact, 512, 9);
        CHECK(&t, all, {0, 1}, {0, 2});
        CHECK(&t, all, {1, 140}, {2, 31});
        CHECK(&t, all, {141, 3}, {33, 8});
        CHECK(&t, fused, {144, 1});
        check_draft(&t, (int[]){145, 41}, 2);
        twins_fill_cache(&t, pages_each(&t));
        check_crowd(&t, 9, 2, all);
        report(&t, spec.name);
    }
    rq_model_close(model);
}

static void test_v41_long_caches_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_long_caches("v41:q2", 4, 8, (scope){0, .ties = true}, 9);
}

static void test_v41_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_real_size("v41:q2", 0, 16384, 0);
    check_real_size("v41:official", 8, 1025, 0);
}

/* ---- Plans ---- */

/* Not V4's: the last layer reads the rows and the selection of the one before, and no layer
 * normalises its queries. */
static void test_layers_that_share_rows_and_a_selection(void **state)
{
    (void)state;
    rq_model *model = synthetic("tiny:q2", 3, 0);
    rq_layer layers[3];
    const rq_network network = rq_network_slice(layers, rq_model_network(model), 0, 3);
    layers[2].plan = layers[1].plan;
    layers[2].plan.layer = 2;
    for (size_t i = 0; i < RQ_COUNT(layers); i++)
        layers[i].plan.normalises_queries = false;
    for (int exact = 0; exact < 2; exact++) {
        twins t;
        open_twins(&t, &network, exact, 512, 1);
        CHECK(&t, (scope){0}, {0, 270});
        CHECK(&t, (scope){0}, {270, 2});
        report(&t, "shared rows");
    }
    rq_model_close(model);
}

/* ---- Drafters ---- */

static void test_drafters(void **state)
{
    (void)state;
    for (rq_drafter_kind kind = RQ_DRAFTER_MTP; kind <= RQ_DRAFTER_DSPARK; kind++) {
        rq_model *model;
        rq_error err;
        const rq_synthetic_spec spec = {"tiny:official", 3, .drafter = kind};
        assert_ok(rq_synthetic_open(&model, &spec, &err), err);
        for (int exact = 0; exact < 2; exact++) {
            twins t;
            open_twins(&t, rq_model_network(model), exact, 256, 2);
            CHECK(&t, (scope){0}, {0, 140}, {0, 3});
            CHECK(&t, (scope){0}, {140, 2}, {3, 1});
            check_draft(&t, (int[]){142, 4}, 2);
            report(&t, kind == RQ_DRAFTER_MTP ? "MTP" : "DSpark");
        }
        rq_model_close(model);
    }
}

static bool read_arguments(int argc, char **argv)
{
    const struct option options[] = {{"device", required_argument, NULL, 'd'},
                                     {"real", no_argument, NULL, 'r'},
                                     {"time", no_argument, NULL, 't'},
                                     {"processors", required_argument, NULL, 'p'},
                                     {"shared-memory", required_argument, NULL, 's'},
                                     {0}};
    const char *device = "auto";
    for (int option; (option = getopt_long(argc, argv, "", options, NULL)) != -1;) {
        if (option == '?')
            return false;
        device = option == 'd' ? optarg : device;
        settings.real |= option == 'r';
        settings.time |= option == 't';
        if (option == 'p' || option == 's')
            *(option == 'p' ? &settings.processors : &settings.shared_memory) =
                (int)strtol(optarg, NULL, 10);
    }
    if (optind < argc)
        cmocka_set_test_filter(argv[optind]);
    rq_error err;
    if (rq_device_find(&settings.device, &settings.info, device, &err) != RQ_OK) {
        print_error("%s\n", err.message);
        return false;
    }
    print_message("device: %s\n", settings.info.name);
    return true;
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(test_ragged_batches_from_an_empty_cache, count_faults),
        cmocka_unit_test_teardown(test_crowded_decode_steps, count_faults),
        cmocka_unit_test_teardown(test_long_caches, count_faults),
        cmocka_unit_test_teardown(test_layers_that_share_rows_and_a_selection, count_faults),
        cmocka_unit_test_teardown(test_v41, count_faults),
        cmocka_unit_test_teardown(test_drafters, count_faults),
        cmocka_unit_test_teardown(test_block_types, count_faults),
        cmocka_unit_test_teardown(test_block_types_in_bundles_of_every_length, count_faults),
        cmocka_unit_test_teardown(test_same_bits_in_any_batch, count_faults),
        cmocka_unit_test_teardown(test_products_in_fp8, count_faults),
        cmocka_unit_test_teardown(test_fp8_refuses_a_huge_block, count_faults),
        cmocka_unit_test_teardown(test_draws, count_faults),
        cmocka_unit_test_teardown(test_flash_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_pro_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_long_caches_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_v41_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_v41_long_caches_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_block_types_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_same_bits_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_products_in_fp8_at_real_size, count_faults),
        cmocka_unit_test_teardown(test_draws_at_real_size, count_faults),
    };
    return read_arguments(argc, argv) ? cmocka_run_group_tests(tests, NULL, NULL) : 2;
}
