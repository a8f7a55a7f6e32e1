/* The experts' counts that 0.1.0 saved are found under the same name, and place the same experts.
 */
#include "backend/offload/placement.h"
#include "model/memory/plan_experts.h"
#include "model/model.h"
#include "support/testing.h"

enum { ON_HOST = 12 };

static void test_counts_of_the_first_release_are_found_and_used(void **state)
{
    (void)state;
    rq_model *model;
    rq_error err;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    const rq_network *network = rq_model_network_alone(model);
    const rq_plan_request request = {.counts_folder = "tests/data/release-0.1.0"};
    rq_expert_options options = {0};
    assert_ok(rq_plan_placement(&options, network, &request, &err), err);

    rq_placement placement;
    assert_ok(rq_placement_init(&placement, network, ON_HOST, &err), err);
    assert_ok(rq_placement_load(&placement, options.counts.text, &err), err);
    assert_int_equal(placement.layer_count, 4);
    for (int layer = 0; layer < placement.layer_count; layer++)
        for (int e = 0; e < placement.layers->experts; e++) {
            const int from_idlest = (e + layer) % placement.layers->experts;
            assert_int_equal(placement.layers[layer].picks[e], 100 * (from_idlest + 1) + layer);
            assert_int_equal(
                placement.layers[layer].expert_in[placement.layers->experts - 1 - from_idlest], e);
        }
    rq_placement_free(&placement);
    rq_model_close(model);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_counts_of_the_first_release_are_found_and_used),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
