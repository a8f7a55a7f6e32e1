/* The shares and the memory plan of several ranks, on cards that are only described. */
#include <string.h>

#include "model/memory/suit.h"
#include "ranks/division.h"
#include "support/testing.h"
#include "synth/synthetic.h"

#define GIB ((size_t)1 << 30)

enum { EIGHTH_OF_ATTENTION = 1024, EIGHTH_OF_EXPERT = 256, CONTEXT = 2048, ROWS = 1024 };

static rq_model *model;

static int make_model(void **state)
{
    (void)state;
    const rq_synthetic_spec spec = {"flash:q2", .layers = 2, .experts = 16, .vocab = 512,
                                    .overlap_experts = true};
    return rq_synthetic_open(&model, &spec, NULL);
}

static int close_model(void **state)
{
    (void)state;
    rq_model_close(model);
    return 0;
}

/* As if all the experts took 64 GiB, and the other weights 2 on each card. */
static rq_footprint footprint(const rq_network *network, const rq_backend_options *options)
{
    const size_t each =
        8 * GIB * (network->shape.expert_width / EIGHTH_OF_EXPERT) / rq_all_experts(network);
    const size_t on_host = options->experts.on_host;
    return (rq_footprint){2 * GIB + each * (rq_all_experts(network) - on_host),
                          (size_t)options->max_rows << 16, each * on_host};
}

static const rq_device GPU = {.name = "cuda", .footprint = footprint, .shares_experts = true};

typedef struct {
    int gibibytes;
    double terabytes_a_second;
} card;

static rq_rank_plans roster_of(const card *cards, int count)
{
    rq_rank_plans roster = {.count = count};
    for (int i = 0; i < count; i++)
        roster.of[i] = (rq_rank_plan){
            "localhost",
            .info = {"Some GPU", cards[i].gibibytes * GIB, ROWS, 256 * GIB, .number = i,
                     .bandwidth = 1e12 * cards[i].terabytes_a_second, .identity = 1 + i},
            .machine_threads = 16};
    return roster;
}

static rq_plan divide(const rq_rank_plans *roster, rq_plan_request request)
{
    rq_plan plan;
    rq_error err;
    request.context = CONTEXT;
    assert_ok(rq_ranks_divide(&plan, &GPU, roster, rq_model_network(model), &request, &err), err);
    for (const rq_rank_plan *rank = plan.ranks.of; rank < plan.ranks.of + roster->count; rank++)
        assert_true(rank->share.weight_bytes + rank->share.scratch_bytes +
                            rq_plan_cache_bytes(&plan) <=
                        rank->share.budget &&
                    rank->share.budget < rank->info.free_bytes);
    return plan;
}

static rq_plan divide_two(card first, card second, rq_plan_request request)
{
    const rq_rank_plans roster = roster_of((card[]){first, second}, 2);
    return divide(&roster, request);
}

static void assert_first_has(const rq_plan *plan, int attention_eighths, int expert_eighths)
{
    const int *end = plan->ranks.of[0].share.range.end;
    assert_int_equal(end[RQ_ATTENTION_UNITS], attention_eighths * EIGHTH_OF_ATTENTION);
    assert_int_equal(end[RQ_EXPERT_UNITS], expert_eighths * EIGHTH_OF_EXPERT);
}

static void test_shares_follow_bandwidth_while_all_fits(void **state)
{
    (void)state;
    const rq_plan plan = divide_two((card){80, 3}, (card){96, 1}, (rq_plan_request){0});
    assert_first_has(&plan, 6, 6);
    assert_int_equal(rq_plan_fit(&plan), RQ_FITS_GPU);
    assert_int_equal(plan.ranks.of[0].share.threads, 12);
    assert_int_equal(plan.ranks.of[1].share.threads, 4);
}

static void test_experts_follow_memory_if_they_then_fit(void **state)
{
    (void)state;
    const rq_plan plan = divide_two((card){24, 1}, (card){64, 1}, (rq_plan_request){0});
    assert_first_has(&plan, 4, 2);
    assert_int_equal(rq_plan_fit(&plan), RQ_FITS_GPU);
}

static void test_given_proportions_stay(void **state)
{
    (void)state;
    rq_rank_plans roster = roster_of((card[]){{64, 1}, {24, 1}}, 2);
    roster.of[0].proportion = roster.of[1].proportion = 1;
    const rq_plan plan = divide(&roster, (rq_plan_request){0});
    assert_first_has(&plan, 4, 4);
    assert_true(!plan.ranks.of[0].share.on_host && plan.ranks.of[1].share.on_host);
    assert_int_equal(rq_plan_fit(&plan), RQ_FITS_GPU_AND_HOST);
}

/* The CPU cannot read a shard's columns in the file, even if they need not be pinned. */
static void test_what_does_not_fit_is_copied_to_the_host(void **state)
{
    (void)state;
    const rq_plan plan = divide_two((card){80, 1}, (card){80, 1},
                                    (rq_plan_request){.gpu_memory = 24 * GIB, .unpinned = true});
    size_t copies = 0;
    for (int rank = 0; rank < 2; rank++) {
        const rq_rank_share *share = &plan.ranks.of[rank].share;
        assert_true(share->on_host > 0 && share->copied == share->on_host && !share->on_disk);
        copies += share->host_expert_bytes;
    }
    assert_true(rq_plan_host_bytes(&plan) == copies && copies > 20 * GIB);
}

static void test_ranks_divide_their_machines_memory(void **state)
{
    (void)state;
    rq_rank_plans roster = roster_of((card[]){{24, 1}, {24, 1}}, 2);
    roster.of[0].info.host_bytes = roster.of[1].info.host_bytes = 20 * GIB;
    rq_plan plan = divide(&roster, (rq_plan_request){0});
    assert_int_equal(rq_plan_fit(&plan), RQ_FITS_NOWHERE);
    assert_non_null(strstr(plan.notice, "on rank 1 (localhost), "));

    strcpy(roster.of[1].host, "second");
    plan = divide(&roster, (rq_plan_request){0});
    assert_int_equal(rq_plan_fit(&plan), RQ_FITS_GPU_AND_HOST);
}

static void test_ranks_on_one_card_divide_it(void **state)
{
    (void)state;
    rq_rank_plans roster = roster_of((card[]){{96, 1}, {96, 1}}, 2);
    assert_false(rq_ranks_share_cards(&roster));
    roster.of[1].info.identity = roster.of[0].info.identity;
    const rq_plan plan = divide(&roster, (rq_plan_request){0});
    assert_true(plan.ranks.of[0].share.budget + plan.ranks.of[1].share.budget < 96 * GIB);
    assert_non_null(strstr(plan.notice, "share a card"));
}

static void test_a_card_that_is_too_small_is_named(void **state)
{
    (void)state;
    const rq_rank_plans roster = roster_of((card[]){{80, 1}, {2, 1}}, 2);
    rq_plan plan;
    rq_error err;
    assert_int_equal(
        rq_ranks_divide(&plan, &GPU, &roster, rq_model_network(model), &(rq_plan_request){0}, &err),
        RQ_ERR_MEMORY);
    assert_non_null(strstr(err.message, "rank 1 (localhost): the model does not fit"));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_shares_follow_bandwidth_while_all_fits),
        cmocka_unit_test(test_experts_follow_memory_if_they_then_fit),
        cmocka_unit_test(test_given_proportions_stay),
        cmocka_unit_test(test_what_does_not_fit_is_copied_to_the_host),
        cmocka_unit_test(test_ranks_divide_their_machines_memory),
        cmocka_unit_test(test_ranks_on_one_card_divide_it),
        cmocka_unit_test(test_a_card_that_is_too_small_is_named),
    };
    return cmocka_run_group_tests(tests, make_model, close_model);
}
