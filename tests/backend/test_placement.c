/* Choosing which experts are on the GPU, from counts of picks. */
#include <string.h>

#include "backend/offload/placement.h"
#include "base/file.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { LAYERS = 5, EXPERTS = 256, USED = 6, BUSY = 40, ON_HOST = 1003 };

static rq_layer plain_layers[2 * LAYERS];
static const rq_network NETWORK = {.shape = {.experts = EXPERTS, .experts_used = USED},
                                   .layers = plain_layers,
                                   .layer_count = LAYERS};

static rq_placement open_placement(const rq_network *network)
{
    rq_placement placement;
    rq_error err;
    assert_ok(rq_placement_init(&placement, network, ON_HOST, &err), err);
    return placement;
}

static int busy_expert(int topic, int layer, int i)
{
    return (EXPERTS - 1 - 3 * i - layer - 120 * topic + EXPERTS) % EXPERTS;
}

/* Counts eight tokens at a time, and makes every swap that is suggested. A topic sends nine picks
 * in ten to its busy experts, and a negative one has none. Returns the number of swaps. */
static int run_tokens(rq_placement *placement, int tokens, int topic)
{
    static uint64_t draws;
    int swaps = 0;
    for (int done = 0; done < tokens; done += 8) {
        uint32_t counts[LAYERS][EXPERTS] = {{0}};
        for (int layer = 0; layer < LAYERS; layer++)
            for (int pick = 0; pick < 8 * USED; pick++) {
                const uint64_t draw = rq_mix64(draws++);
                const bool busy = topic >= 0 && (draw >> 32) % 10;
                counts[layer][busy ? busy_expert(topic, layer, (int)(draw % BUSY))
                                   : (int)(draw % EXPERTS)]++;
            }
        rq_placement_count(placement, counts[0], 1);
        for (rq_swap swap; rq_placement_suggest(&swap, placement); swaps++)
            rq_placement_swap(placement, swap);
    }
    return swaps;
}

static void assert_busy_are_resident(const rq_placement *placement, int topic)
{
    for (int layer = 0; layer < LAYERS; layer++) {
        const rq_slot_map *map = &placement->layers[layer];
        for (int e = 0; e < EXPERTS; e++)
            assert_int_equal(map->expert_in[map->slot_of[e]], e);
        for (int i = 0; i < BUSY; i++)
            assert_true(map->slot_of[busy_expert(topic, layer, i)] < map->resident);
    }
}

static void test_the_host_gets_an_even_share_of_each_layer(void **state)
{
    (void)state;
    for (int on_host = 0; on_host <= LAYERS * EXPERTS; on_host++) {
        int total = 0;
        for (int layer = 0; layer < LAYERS; layer++) {
            const int share = EXPERTS - rq_resident_slots(&NETWORK, on_host, layer);
            assert_in_range(share, on_host / LAYERS, RQ_CEIL_DIV(on_host, LAYERS));
            total += share;
        }
        assert_int_equal(total, on_host);
    }
}

static void test_a_stage_with_fewer_experts_gives_the_same_share(void **state)
{
    (void)state;
    rq_layer layers[2] = {[1].plan = {.experts = EXPERTS / 4, .experts_used = 2}};
    const rq_network network = {NETWORK.shape, .layers = layers, 1, .draft.stages = 1};
    const int all = EXPERTS + EXPERTS / 4;
    assert_int_equal(rq_all_experts(&network), all);
    assert_int_equal(rq_resident_slots(&network, all / 2, 0), EXPERTS / 2);
    assert_int_equal(rq_resident_slots(&network, all / 2, 1), EXPERTS / 8);
    assert_int_equal(rq_resident_slots(&network, all, 1), 0);
}

static void test_busy_experts_move_in_and_follow_the_topic(void **state)
{
    (void)state;
    rq_placement placement = open_placement(&NETWORK);
    assert_true(run_tokens(&placement, 400, 0) <= LAYERS * BUSY);
    assert_busy_are_resident(&placement, 0);
    run_tokens(&placement, 20000, 0);
    run_tokens(&placement, 20000, 1);
    assert_busy_are_resident(&placement, 1);
    rq_placement_free(&placement);
}

static void test_chance_moves_hardly_any(void **state)
{
    (void)state;
    rq_placement placement = open_placement(&NETWORK);
    assert_true(run_tokens(&placement, 20000, -1) < ON_HOST / 10);
    rq_placement_free(&placement);
}

static void test_the_next_start_remembers_even_with_a_drafter(void **state)
{
    (void)state;
    const rq_path path = scratch_path("a new folder/counts.json");
    rq_network with_drafter = NETWORK;
    with_drafter.draft.stages = 1;
    rq_placement first = open_placement(&NETWORK), second = open_placement(&with_drafter);
    rq_error err;
    run_tokens(&first, 400, 0);
    assert_ok(rq_placement_save(&first, path.text, &err), err);
    assert_ok(rq_placement_load(&second, path.text, &err), err);
    assert_busy_are_resident(&second, 0);
    assert_memory_equal(first.layers[1].picks, second.layers[1].picks, sizeof first.layers->picks);
    assert_int_equal(second.layers[LAYERS].expert_in[7], 7);

    assert_ok(rq_placement_save(&second, path.text, &err), err);
    assert_ok(rq_placement_load(&first, path.text, &err), err);
    assert_busy_are_resident(&first, 0);
    rq_placement_free(&first);
    rq_placement_free(&second);
}

static void test_bad_counts_change_nothing(void **state)
{
    static const rq_network SMALL = {
        .shape = {.experts = 3, .experts_used = 1}, .layers = plain_layers, .layer_count = 2};
    static const char *const BAD[] = {"{}", "{\"picks\": [[1, 2]]}",
                                      "{\"picks\": [[1, 2, 3], [1, -2, 3]]}",
                                      "{\"picks\": [[1, 2, \"3\"]]}", "{\"picks\": [7]}"};
    static const char SAVED_ON_WINDOWS[] = "\xEF\xBB\xBF{\"picks\":\r\n[[1, 2, 3]]}\r\n";
    (void)state;
    const rq_path path = scratch_path("counts.json");
    rq_placement placement;
    rq_error err;
    assert_ok(rq_placement_init(&placement, &SMALL, 2, &err), err);
    for (size_t i = 0; i < RQ_COUNT(BAD); i++) {
        assert_ok(rq_file_write(path.text, BAD[i], strlen(BAD[i]), &err), err);
        assert_refused(rq_placement_load(&placement, path.text, &err), &err, RQ_ERR_FORMAT,
                       "3 counts for each layer");
        assert_int_equal(placement.layers[0].expert_in[0], 0);
    }
    assert_ok(rq_file_write(path.text, SAVED_ON_WINDOWS, strlen(SAVED_ON_WINDOWS), &err), err);
    assert_ok(rq_placement_load(&placement, path.text, &err), err);
    assert_int_equal(placement.layers[0].expert_in[0], 2);
    rq_placement_free(&placement);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_the_host_gets_an_even_share_of_each_layer),
        cmocka_unit_test(test_a_stage_with_fewer_experts_gives_the_same_share),
        cmocka_unit_test(test_busy_experts_move_in_and_follow_the_topic),
        cmocka_unit_test(test_chance_moves_hardly_any),
        cmocka_unit_test(test_the_next_start_remembers_even_with_a_drafter),
        cmocka_unit_test(test_bad_counts_change_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
