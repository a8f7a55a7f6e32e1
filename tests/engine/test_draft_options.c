/* Which drafter a model gets, on made-up devices. */
#include <string.h>

#include "engine/draft/draft_options.h"
#include "support/scratch.h"
#include "support/testing.h"

#define GIB ((size_t)1 << 30)

/* The model takes 10 GiB and its drafter 2, of which a routed expert is a quarter of a GiB. */
static rq_footprint footprint(const rq_network *network, const rq_backend_options *options)
{
    const size_t on_host = options->experts.on_host * GIB / 4;
    return (rq_footprint){(network->draft.kind ? 12 : 10) * GIB - on_host, 0, on_host};
}

static rq_footprint mapped(const rq_network *network, const rq_backend_options *options)
{
    (void)network;
    (void)options;
    return (rq_footprint){0};
}

static const rq_device GPU = {"cuda", .footprint = footprint};
static const rq_device SHARING_GPU = {"cuda", .footprint = footprint, .shares_experts = true};
static const rq_device HOST = {"cpu", .footprint = mapped, .is_host = true};

typedef struct {
    rq_status status;
    rq_error err, left_out;
    rq_drafter_kind kind;
} outcome;

static outcome plan_with_host(const rq_device *device, size_t free_bytes, size_t host_bytes,
                              int context, const char *draft)
{
    const rq_device_info info = {"Some device", free_bytes, RQ_DECODE_ROWS,
                                 .host_bytes = host_bytes, .bandwidth = 1e12};
    const rq_plan_request request = {.context = context};
    rq_draft_options options;
    rq_model *model;
    rq_plan plan;
    outcome o;
    assert_ok(rq_draft_parse(&options, draft, &o.err), o.err);
    assert_ok(rq_model_open(&model, DEMO_DSPARK, &o.err), o.err);
    assert_ok(rq_plan_for_device(&plan, device, &info, rq_model_network(model), &request, &o.err),
              o.err);
    o.status = rq_draft_plan(&plan, &o.left_out, model, &request, &options, &o.err);
    const rq_network *network = rq_model_network(model);
    o.kind = network->draft.kind;
    assert_int_equal(plan.sizes.tail_bytes, rq_cache_layout(NULL, network, false).tail_bytes);
    assert_int_equal(plan.footprint.weights, device->footprint(network, &plan.options).weights);
    rq_model_close(model);
    return o;
}

static outcome plan_for(const rq_device *device, size_t free_bytes, int context, const char *draft)
{
    return plan_with_host(device, free_bytes, 100 * GIB, context, draft);
}

static void assert_takes(outcome o, rq_drafter_kind kind)
{
    assert_ok(o.status, o.err);
    assert_ok(o.left_out.status, o.left_out);
    assert_int_equal(o.kind, kind);
}

static void assert_left_out(outcome o, rq_status why, const char *words)
{
    assert_ok(o.status, o.err);
    assert_int_equal(o.kind, RQ_DRAFTER_NONE);
    assert_refused(o.left_out.status, &o.left_out, why, words);
}

static void test_only_auto_and_model_load_it(void **state)
{
    (void)state;
    assert_takes(plan_for(&GPU, 13 * GIB, 0, NULL), RQ_DRAFTER_DSPARK);
    assert_takes(plan_for(&GPU, 13 * GIB, 0, "Model"), RQ_DRAFTER_DSPARK);
    assert_takes(plan_for(&GPU, 13 * GIB, 0, DEMO_MODEL), RQ_DRAFTER_MTP);
    assert_takes(plan_for(&GPU, 13 * GIB, 0, "lookup"), RQ_DRAFTER_NONE);
    assert_takes(plan_for(&GPU, 13 * GIB, 0, "none"), RQ_DRAFTER_NONE);
}

static void test_one_that_does_not_fit_is_left_out(void **state)
{
    (void)state;
    assert_left_out(plan_for(&GPU, 11 * GIB, 0, "auto"), RQ_ERR_MEMORY, "does not fit");
    const outcome o = plan_for(&GPU, 11 * GIB, 0, "model");
    assert_refused(o.status, &o.err, RQ_ERR_MEMORY, "does not fit in memory; with it, ");
}

/* It would leave a short context, or have the CPU read weights from disk. */
static void test_one_that_only_just_fits_must_be_asked_for(void **state)
{
    (void)state;
    const size_t tight = 12 * GIB + (4 << 20), small_host = 18 << 20;
    assert_left_out(plan_for(&GPU, tight, 0, "auto"), RQ_ERR_MEMORY, "does not fit");
    assert_takes(plan_for(&GPU, tight, 0, "model"), RQ_DRAFTER_DSPARK);
    assert_takes(plan_for(&GPU, tight, 1000, "auto"), RQ_DRAFTER_DSPARK);
    assert_left_out(plan_for(&HOST, small_host, 1000, "auto"), RQ_ERR_MEMORY,
                    "more speed than it gains");
    assert_takes(plan_for(&HOST, small_host, 1000, "model"), RQ_DRAFTER_DSPARK);
}

/* The idlest experts cost little in RAM, and much on disk. */
static void test_one_that_displaces_experts_is_taken_if_it_should_pay(void **state)
{
    (void)state;
    assert_takes(plan_for(&SHARING_GPU, 11 * GIB, 0, "auto"), RQ_DRAFTER_DSPARK);
    assert_left_out(plan_with_host(&SHARING_GPU, 11 * GIB, GIB / 8, 0, "auto"), RQ_ERR_MEMORY,
                    "more speed than it gains");
    assert_takes(plan_with_host(&SHARING_GPU, 11 * GIB, GIB / 8, 0, "model"), RQ_DRAFTER_DSPARK);
}

static void test_only_weights_in_a_file_are_said_to_come_from_disk(void **state)
{
    (void)state;
    const rq_device_info info = {"Some host", 4 << 20, .preferred_rows = RQ_DECODE_ROWS};
    rq_plan_request request = {.context = 100};
    rq_model *model;
    rq_plan plan;
    rq_error err;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    const rq_network *network = rq_model_network(model);
    assert_ok(rq_plan_for_device(&plan, &HOST, &info, network, &request, &err), err);
    assert_non_null(strstr(plan.notice, "read from disk"));
    request.synthetic = true;
    assert_ok(rq_plan_for_device(&plan, &HOST, &info, network, &request, &err), err);
    assert_string_equal(plan.notice, "");
    rq_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_only_auto_and_model_load_it),
        cmocka_unit_test(test_one_that_does_not_fit_is_left_out),
        cmocka_unit_test(test_one_that_only_just_fits_must_be_asked_for),
        cmocka_unit_test(test_one_that_displaces_experts_is_taken_if_it_should_pay),
        cmocka_unit_test(test_only_weights_in_a_file_are_said_to_come_from_disk),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
