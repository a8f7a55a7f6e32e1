/* Memory plans for a network with Flash's layers, on a made-up GPU. */
#include <stdlib.h>
#include <string.h>

#include "model/arch_v4.h"
#include "model/memory/costs.h"
#include "model/memory/pace.h"
#include "support/scratch.h"
#include "support/testing.h"

#define GIB ((size_t)1 << 30)

enum {
    LAYERS = 43,
    EXPERTS = 256,
    EXPERT_BYTES = 7 << 20,
    ROW_SCRATCH = 400 << 10,
    PREFERRED_ROWS = 8192
};

static rq_layer layers[LAYERS];
static rq_expert experts[EXPERTS];
static const rq_network NETWORK = {
    .shape = {.heads = 64, .index_heads = 64, .top_k = 512, .experts = EXPERTS, .experts_used = 6},
    .layers = layers,
    .layer_count = LAYERS};

static int set_ratios(void **state)
{
    (void)state;
    rq_config config = {.shape = NETWORK.shape};
    for (int i = 0; i < LAYERS; i++) {
        config.ratios[i] = i < 2 ? 0 : i % 2 ? RQ_V4_DENSE_RATIO : RQ_V4_SPARSE_RATIO;
        layers[i].plan = rq_v4_plan_layer(&config, i, i);
        layers[i].experts = experts;
    }
    for (int i = 0; i < EXPERTS; i++) /* one matrix stands for all three */
        experts[i].gate =
            (rq_tensor){RQ_F32, EXPERT_BYTES / 1024, 256, .data = (const uint8_t *)experts};
    return 0;
}

static rq_footprint footprint(const rq_network *network, const rq_backend_options *options)
{
    (void)network;
    const size_t on_host = (size_t)options->experts.on_host * EXPERT_BYTES;
    return (rq_footprint){80 * GIB - on_host,
                          (size_t)options->max_rows * ROW_SCRATCH + (size_t)options->context * 64 +
                              options->pages * 1000,
                          on_host};
}

/* With no `host_bytes`, the GPU must hold all the experts. */
static rq_status plan_with_host(rq_plan *plan, size_t free_bytes, size_t host_bytes,
                                rq_plan_request request, rq_error *err)
{
    static const rq_device GPUS[] = {
        {.name = "cuda", .footprint = footprint},
        {.name = "cuda", .footprint = footprint, .shares_experts = true}};
    const rq_device_info info = {"Some GPU", free_bytes, PREFERRED_ROWS, .host_bytes = host_bytes};
    const rq_status status =
        rq_plan_for_device(plan, &GPUS[host_bytes > 0], &info, &NETWORK, &request, err);
    if (status == RQ_OK) {
        const rq_footprint taken = footprint(&NETWORK, &plan->options);
        const int spare = request.pool == RQ_POOL_PRIVATE ? 0 : 2;
        assert_true(taken.weights + taken.scratch + rq_plan_cache_bytes(plan) <= plan->budget);
        assert_true(plan->options.pages >=
                    RQ_CEIL_DIV(plan->options.context, RQ_PAGE_TOKENS) + spare);
        assert_true(plan->options.tails >= plan->sequences + spare);
    }
    return status;
}

static rq_status plan_for(rq_plan *plan, size_t free_bytes, rq_plan_request request, rq_error *err)
{
    return plan_with_host(plan, free_bytes, 0, request, err);
}

static void test_a_large_card_gets_the_whole_context(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    assert_ok(plan_for(&plan, 139 * GIB, (rq_plan_request){.pool = RQ_POOL_SMALL}, &err), err);
    assert_int_equal(plan.options.context, RQ_MAX_CONTEXT);
    assert_int_equal(plan.options.max_rows, PREFERRED_ROWS);
    assert_true(plan.sizes.page_bytes <= 3600 * RQ_PAGE_TOKENS);
    assert_true(rq_plan_cache_bytes(&plan) < 4 * GIB);

    const rq_plan_request server = {.pool = RQ_POOL_LARGE, .sequences = 32};
    assert_ok(plan_for(&plan, 139 * GIB, server, &err), err);
    assert_true(rq_plan_cache_bytes(&plan) > 50 * GIB && plan.options.tails > 200);
}

static void test_a_tight_card_gets_what_fits(void **state)
{
    (void)state;
    for (size_t spare = GIB / 2; spare < 9 * GIB; spare += GIB / 3)
        for (rq_pool_size pool = RQ_POOL_PRIVATE; pool <= RQ_POOL_LARGE; pool++) {
            const rq_plan_request request = {
                .pool = pool, .sequences = 2, .gpu_memory = 80 * GIB + spare};
            rq_plan plan;
            rq_error err;
            assert_ok(plan_for(&plan, 139 * GIB, request, &err), err);
            assert_int_equal(plan.budget, request.gpu_memory);
            assert_true(plan.options.context >= 32768);
            if (pool != RQ_POOL_PRIVATE && spare > 5 * GIB)
                assert_true(plan.options.context > 100000 && plan.options.tails >= 2 + 8);
        }
}

static void test_a_refusal_names_a_context_that_fits(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    rq_plan_request request = {.pool = RQ_POOL_SMALL, .context = RQ_MAX_CONTEXT};
    assert_refused(plan_for(&plan, 82 * GIB, request, &err), &err, RQ_ERR_MEMORY, "-c ");
    request.context = (int)strtol(strstr(err.message, "-c ") + 3, NULL, 10);
    assert_ok(plan_for(&plan, 82 * GIB, request, &err), err);
    request.context += RQ_PAGE_TOKENS;
    assert_int_equal(plan_for(&plan, 82 * GIB, request, &err), RQ_ERR_MEMORY);
}

static void test_what_can_never_fit_is_refused_with_a_remedy(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    assert_refused(plan_for(&plan, 78 * GIB, (rq_plan_request){0}, &err), &err, RQ_ERR_MEMORY,
                   "Some GPU can give only 78.0 GiB; use a smaller quantisation");
    assert_refused(plan_for(&plan, 0, (rq_plan_request){0}, &err), &err, RQ_ERR_MEMORY,
                   "Some GPU can give only 0");
    assert_refused(plan_for(&plan, 139 * GIB, (rq_plan_request){.gpu_memory = 24 * GIB}, &err),
                   &err, RQ_ERR_MEMORY, "--gpu-memory allows only 24.0 GiB");
    assert_refused(plan_for(&plan, 139 * GIB, (rq_plan_request){.pool_tokens = 1 << 26}, &err),
                   &err, RQ_ERR_MEMORY, "lower --cache-tokens");
    assert_refused(plan_for(&plan, 82 * GIB, (rq_plan_request){.batch_rows = 1 << 16}, &err), &err,
                   RQ_ERR_MEMORY, "lower --batch");
    const rq_plan_request too_long = {.context = 5000, .model_context = 4096};
    assert_refused(plan_for(&plan, 139 * GIB, too_long, &err), &err, RQ_ERR_CONTEXT, "-c 4096");
}

static void test_a_small_card_gets_as_many_experts_as_fit(void **state)
{
    (void)state;
    for (size_t card = 12 * GIB; card <= 80 * GIB; card += 17 * GIB)
        for (rq_pool_size pool = RQ_POOL_PRIVATE; pool <= RQ_POOL_LARGE; pool++) {
            const rq_plan_request request = {.pool = pool, .gpu_memory = card};
            rq_plan plan;
            rq_error err;
            assert_ok(plan_with_host(&plan, 139 * GIB, 120 * GIB, request, &err), err);
            const size_t cache = rq_plan_cache_bytes(&plan);
            assert_true(plan.footprint.weights + plan.footprint.scratch + cache + EXPERT_BYTES >
                        card);
            assert_true(plan.options.experts.copied && !plan.options.experts.fixed);
            assert_int_equal(plan.options.max_rows, PREFERRED_ROWS);
            assert_true(plan.options.context >= (card > 24 * GIB ? 131072 : 32768) &&
                        cache < 2 * GIB);
        }
}

static void test_experts_leave_only_for_a_useful_batch_or_context(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    assert_ok(plan_with_host(&plan, 81 * GIB, 120 * GIB, (rq_plan_request){0}, &err), err);
    assert_int_equal(plan.options.experts.on_host, 0);
    assert_ok(plan_with_host(&plan, 80 * GIB + GIB / 4, 120 * GIB, (rq_plan_request){0}, &err),
              err);
    assert_true(plan.options.experts.on_host > 0);
    const rq_plan_request longest = {.context = RQ_MAX_CONTEXT};
    assert_ok(plan_with_host(&plan, 81 * GIB, 120 * GIB, longest, &err), err);
    assert_true(plan.options.experts.on_host > 0);
}

static void test_experts_that_the_host_cannot_hold_stay_on_disk(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    assert_ok(plan_with_host(&plan, 24 * GIB, 60 * GIB, (rq_plan_request){0}, &err), err);
    assert_true(plan.options.experts.on_disk);
    assert_in_range(plan.options.experts.copied, 1, plan.options.experts.on_host - 1);
    assert_in_range(rq_plan_host_bytes(&plan), 55 * GIB, 56 * GIB);
    assert_int_equal(plan.copied_bytes + plan.disk_bytes, plan.footprint.host_experts);
    assert_non_null(strstr(plan.notice, "read from disk"));
    assert_ok(
        plan_with_host(&plan, 24 * GIB, 60 * GIB, (rq_plan_request){.cache_ram = 20 * GIB}, &err),
        err);
    assert_in_range(rq_plan_host_bytes(&plan), 35 * GIB, 36 * GIB);
    assert_refused(
        plan_with_host(&plan, 24 * GIB, 60 * GIB, (rq_plan_request){.synthetic = true}, &err), &err,
        RQ_ERR_MEMORY, "fewer --layers");
}

static void test_host_memory_caps_all_that_the_host_holds(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    for (size_t cap = 2 * GIB; cap < 100 * GIB; cap += 13 * GIB) {
        const rq_plan_request request = {.host_memory = cap};
        assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
        const size_t taken = rq_plan_host_bytes(&plan) + plan.host_spare;
        assert_true(plan.options.experts.on_disk && !plan.mapped_bytes);
        assert_in_range(taken, cap - 2 * GIB, cap - GIB);
        assert_int_equal(plan.disk_bytes > 0, cap < 64 * GIB);
    }
    assert_refused(
        plan_with_host(&plan, 24 * GIB, 120 * GIB, (rq_plan_request){.host_memory = GIB}, &err),
        &err, RQ_ERR_MEMORY, "--host-memory allows only 1.0 GiB");
}

static void test_experts_that_may_not_be_pinned_are_not_copied(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    rq_plan_request request = {.unpinned = true};
    assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
    assert_true(plan.options.experts.unpinned && !plan.options.experts.on_disk);
    assert_int_equal(plan.mapped_bytes, plan.footprint.host_experts);
    request.synthetic = true;
    assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
    assert_int_equal(plan.copied_bytes, plan.footprint.host_experts);
}

static void test_the_speed_to_expect_follows_the_tiers_and_the_counts(void **state)
{
    (void)state;
    rq_plan plan;
    rq_placement counted;
    rq_error err;
    const rq_rates rates = {1e12, 5e10, 2e9};
    assert_ok(plan_with_host(&plan, 24 * GIB, 40 * GIB, (rq_plan_request){0}, &err), err);
    assert_ok(rq_placement_init(&counted, &NETWORK, 0, &err), err);
    const double token = 6.0 * LAYERS * rq_tensor_bytes(&experts->gate),
                 host = rq_plan_host_share(&plan, &NETWORK);
    const double missed = (double)(plan.disk_bytes - plan.options.experts.cache_bytes) /
                          (double)plan.footprint.host_experts;
    const double seconds = token * ((1 - host) / 1e12 + host / 5e10 + host * missed / 2e9);
    assert_float_equal(rq_expected_speed(&plan, &NETWORK, rates, &counted) * seconds, 1, 0.001);
    for (int i = 0; i < 6 * LAYERS; i++)
        counted.layers[i / 6].picks[i % 6] = 100;
    assert_float_equal(rq_expected_speed(&plan, &NETWORK, rates, &counted) * token / 1e12, 1,
                       0.001);
    rq_placement_free(&counted);
}

/* As on a DGX Spark, the GPU's free memory is the host's, less a reserve. */
static rq_plan plan_unified(size_t memory, rq_plan_request request)
{
    static const rq_device GPU = {.name = "cuda", .footprint = footprint, .shares_experts = true};
    const rq_device_info info = {"Some GPU", memory - 4 * GIB, PREFERRED_ROWS, memory,
                                 .unified = true};
    rq_plan plan;
    rq_error err;
    assert_ok(rq_plan_for_device(&plan, &GPU, &info, &NETWORK, &request, &err), err);
    assert_true(plan.options.unified);
    assert_true(rq_plan_host_bytes(&plan) >= plan.footprint.weights);
    assert_true(rq_plan_host_bytes(&plan) <= info.free_bytes);
    return plan;
}

static void test_unified_memory_is_counted_once(void **state)
{
    (void)state;
    const rq_plan_request server = {.pool = RQ_POOL_LARGE, .sequences = 8};
    rq_plan plan = plan_unified(115 * GIB, server);
    assert_int_equal(plan.options.experts.on_host, 0);
    assert_string_equal(plan.notice, "");
    assert_true(rq_plan_cache_bytes(&plan) <= 9 * GIB); /* other programs live there too */

    plan = plan_unified(64 * GIB, server);
    assert_true(plan.options.experts.on_host > 0 && plan.disk_bytes > 0);
    assert_true(plan.footprint.weights < 53 * GIB); /* the rest is for the other experts */
    assert_non_null(strstr(plan.notice, "read from disk"));

    plan = plan_unified(115 * GIB, (rq_plan_request){.gpu_memory = 24 * GIB});
    assert_true(plan.options.experts.copied);
}

static void test_the_cpu_is_never_taken_in_silence(void **state)
{
    (void)state;
    const rq_device *device;
    rq_device_info info;
    rq_error err;
    if (rq_device_find(&device, &info, "cuda", &err) == RQ_OK)
        skip();
    assert_ok(rq_device_find(&device, &info, "auto", NULL), err);
    if (strcmp(device->name, "vulkan") == 0)
        skip();
    assert_string_equal(device->name, "cpu");
    const char *reason = strstr(info.notice, ": ");
    assert_true(reason && strlen(reason) > 10 && strstr(err.message, reason));

    static const rq_device CPU = {.name = "cpu", .footprint = footprint, .is_host = true};
    info.free_bytes = 128 * GIB;
    rq_plan plan;
    rq_network alone = NETWORK;
    alone.shape.experts = 0; /* which have no tensors to weigh */
    assert_ok(rq_plan_for_device(&plan, &CPU, &info, &alone, &(rq_plan_request){0}, &err), err);
    assert_string_equal(plan.notice, info.notice);

    assert_ok(rq_device_find(&device, &info, "cpu", &err), err);
    assert_string_equal(info.notice, "");
}

static void test_a_card_too_small_for_the_rest_is_refused(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    assert_refused(plan_with_host(&plan, 4 * GIB, 120 * GIB, (rq_plan_request){0}, &err), &err,
                   RQ_ERR_MEMORY, "even with all its experts on the host");
    rq_plan_request request = {.context = RQ_MAX_CONTEXT};
    assert_refused(plan_with_host(&plan, 6 * GIB, 120 * GIB, request, &err), &err, RQ_ERR_MEMORY,
                   "-c ");
    request.context = (int)strtol(strstr(err.message, "-c ") + 3, NULL, 10);
    assert_ok(plan_with_host(&plan, 6 * GIB, 120 * GIB, request, &err), err);
}

static void test_only_a_moving_placement_remembers(void **state)
{
    (void)state;
    rq_plan plan;
    rq_error err;
    const rq_expert_options *experts = &plan.options.experts;
    rq_plan_request request = {.counts_folder = "folder"};
    assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
    assert_true(!experts->fixed && strstr(experts->counts.text, "folder/experts-"));
    request.placement = "Fixed";
    assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
    assert_true(experts->fixed && !experts->counts.text[0]);
    request.placement = DEMO_MODEL "/config.json";
    assert_ok(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), err);
    assert_true(experts->fixed && strcmp(experts->counts.text, request.placement) == 0);
    request.placement = "best";
    assert_refused(plan_with_host(&plan, 24 * GIB, 120 * GIB, request, &err), &err, RQ_ERR_ARGUMENT,
                   "unknown placement 'best'");
}

/* Worked out from Flash's shape: 43 x 128 window rows, 21 x 512 selected, 20 x 256 compressed, and
 * 21 x 8,192 index rows. */
/* The made-up GPU's scratch grows with the context, and has 4 GB at about 9,500 rows. */
static void test_v41s_default_batch_takes_at_most_4_gb(void **state)
{
    (void)state;
    static const rq_device GPU = {.name = "cuda", .footprint = footprint};
    const rq_device_info info = {"Some GPU", 139 * GIB, .preferred_rows = 1 << 14};
    rq_network network = NETWORK;
    rq_plan plan;
    rq_error err;
    assert_ok(rq_plan_for_device(&plan, &GPU, &info, &network, &(rq_plan_request){0}, &err), err);
    assert_int_equal(plan.options.max_rows, info.preferred_rows);

    network.architecture = RQ_ARCH_V41;
    assert_ok(rq_plan_for_device(&plan, &GPU, &info, &network, &(rq_plan_request){0}, &err), err);
    assert_int_equal(plan.options.context, RQ_MAX_CONTEXT);
    assert_in_range(plan.footprint.scratch, 3700000000, 4000000000);
    const rq_plan_request fixed = {.batch_rows = 12000};
    assert_ok(rq_plan_for_device(&plan, &GPU, &info, &network, &fixed, &err), err);
    assert_int_equal(plan.options.max_rows, fixed.batch_rows);
}

static void test_the_cost_of_a_token_at_32k(void **state)
{
    (void)state;
    const rq_cost cost = rq_context_cost(&NETWORK, 32767, false);
    assert_true(cost.bytes == 21376.0 * 592 + 172032.0 * 68);
    assert_true(cost.flops == 21376.0 * 4 * 64 * 512 + 172032.0 * 2 * 64 * 128);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_large_card_gets_the_whole_context),
        cmocka_unit_test(test_a_tight_card_gets_what_fits),
        cmocka_unit_test(test_a_refusal_names_a_context_that_fits),
        cmocka_unit_test(test_what_can_never_fit_is_refused_with_a_remedy),
        cmocka_unit_test(test_a_small_card_gets_as_many_experts_as_fit),
        cmocka_unit_test(test_experts_leave_only_for_a_useful_batch_or_context),
        cmocka_unit_test(test_experts_that_the_host_cannot_hold_stay_on_disk),
        cmocka_unit_test(test_host_memory_caps_all_that_the_host_holds),
        cmocka_unit_test(test_experts_that_may_not_be_pinned_are_not_copied),
        cmocka_unit_test(test_the_speed_to_expect_follows_the_tiers_and_the_counts),
        cmocka_unit_test(test_unified_memory_is_counted_once),
        cmocka_unit_test(test_the_cpu_is_never_taken_in_silence),
        cmocka_unit_test(test_a_card_too_small_for_the_rest_is_refused),
        cmocka_unit_test(test_only_a_moving_placement_remembers),
        cmocka_unit_test(test_v41s_default_batch_takes_at_most_4_gb),
        cmocka_unit_test(test_the_cost_of_a_token_at_32k),
    };
    return cmocka_run_group_tests(tests, set_ratios, NULL);
}
