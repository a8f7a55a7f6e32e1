/* How much is reused under the habits of real clients. The rig checks each reply against a cold
 * run. */
#include "support/rig.h"

enum { HISTORY = 20000, PREAMBLE = 9000, REPLY = 60, TURN = 40 };

static void change_token(client *c, size_t position)
{
    c->tokens.ids[position] = (c->tokens.ids[position] + 1) % SCRIPT_VOCAB;
}

static void start_conversation(client *c, rig *r, rig_options options)
{
    rig_open(r, options);
    *c = (client){0};
    client_add(c, 1, HISTORY);
    assert_int_equal(client_ask(c, r, REPLY), HISTORY);
}

static void end_conversation(client *c, rig *r)
{
    client_free(c);
    rig_close(r);
}

static void test_a_faithful_turn_computes_only_what_is_new(void **state)
{
    (void)state;
    rig r;
    client c;
    start_conversation(&c, &r, (rig_options){0});
    for (int turn = 0; turn < 5; turn++) {
        client_add(&c, 10 + turn, TURN);
        assert_int_equal(client_ask(&c, &r, REPLY), 1 + TURN); /* the reply's last was never fed */
    }
    end_conversation(&c, &r);
}

static void test_a_respelled_reply_costs_only_that_reply(void **state)
{
    (void)state;
    rig r;
    client c;
    start_conversation(&c, &r, (rig_options){0});
    for (int turn = 0; turn < 5; turn++) {
        change_token(&c, c.tokens.count - REPLY / 2);
        client_add(&c, 10 + turn, TURN);
        assert_int_equal(client_ask(&c, &r, REPLY), REPLY + TURN);
    }
    end_conversation(&c, &r);
}

/* Without tools, the next prompt departs at the last token of this one. */
static void test_dropped_reasoning_costs_one_token_more(void **state)
{
    (void)state;
    rig r;
    client c;
    start_conversation(&c, &r, (rig_options){0});
    for (int turn = 0; turn < 5; turn++) {
        c.tokens.count = c.usage.prompt_tokens;
        change_token(&c, c.tokens.count - 1);
        client_add(&c, 10 + turn, TURN);
        assert_int_equal(client_ask(&c, &r, REPLY), 1 + TURN);
    }
    end_conversation(&c, &r);
}

static void test_going_back_costs_at_most_one_batch(void **state)
{
    (void)state;
    rig r;
    client c;
    start_conversation(&c, &r, (rig_options){.max_rows = 2048});
    c.tokens.count = HISTORY;
    assert_int_equal(client_ask(&c, &r, REPLY), 1);
    for (int length = HISTORY - 50; length > 0; length -= 1999) {
        c.tokens.count = length;
        assert_in_range(client_ask(&c, &r, 1), 1, 2048);
    }
    end_conversation(&c, &r);
}

/* A state saved at `length` serves the eight lengths before it too, across a page's edge. */
static void test_every_length_around_the_boundaries(void **state)
{
    (void)state;
    static const int EDGES[] = {4, 128, 256, 512, 4096};
    for (size_t i = 0; i < RQ_COUNT(EDGES); i++)
        for (int length = EDGES[i] - 2; length <= EDGES[i] + RQ_SPARE_SLOTS + 1; length++)
            for (int back = 0; back <= RQ_MIN(RQ_SPARE_SLOTS + 1, length - 1); back++) {
                rig r;
                client c = {0};
                rig_open(&r, (rig_options){.context = 5000});
                client_add(&c, 1, length);
                client_ask(&c, &r, 0);
                client_add(&c, 2, 5);
                change_token(&c, length - back);
                client_ask(&c, &r, 3);
                if (back <= RQ_SPARE_SLOTS)
                    assert_int_equal(c.usage.cached_tokens, length - back);
                else
                    assert_true(c.usage.cached_tokens < length - back);
                end_conversation(&c, &r);
            }
}

/* The note of one turn is gone in the next, so no earlier prompt is ever extended. */
static void test_a_note_near_the_end_of_every_turn(void **state)
{
    (void)state;
    rig r;
    client c = {0};
    long prompts = 0, computed = 0;
    rig_open(&r, (rig_options){0});
    client_add(&c, 1, HISTORY);
    for (int turn = 0; turn <= 20; turn++) {
        const size_t history = c.tokens.count;
        client_add(&c, 100 + turn, 30);
        const int cost = client_ask(&c, &r, REPLY);
        computed += turn ? cost : 0;
        prompts += turn ? c.usage.prompt_tokens : 0;
        c.tokens.count = history;
        client_add(&c, 200 + turn, REPLY + TURN);
    }
    assert_true(computed < prompts / 50);
    end_conversation(&c, &r);
}

static void test_side_requests_leave_a_conversation_its_state(void **state)
{
    (void)state;
    rig r;
    client c;
    start_conversation(
        &c, &r, (rig_options){.sequences = 2, .saved_tails = 8, .pages = 100, .context = 24000});
    for (int turn = 0; turn < 20; turn++) {
        client title = {0};
        client_add(&title, 100 + turn, 300);
        client_ask(&title, &r, 10);
        client_free(&title);
        client_add(&c, 10 + turn, TURN);
        assert_in_range(client_ask(&c, &r, REPLY), 1 + TURN, 3 * (REPLY + TURN));
    }
    end_conversation(&c, &r);
}

static void open_with_preamble(client *c, int seed, bool says_so)
{
    *c = (client){.request.preamble = says_so ? PREAMBLE : 0};
    client_add(c, 1, PREAMBLE);
    client_add(c, 100 + seed, 1000);
}

static void test_a_preamble_is_computed_once_and_stored_once(void **state)
{
    (void)state;
    rig r;
    rig_open(&r, (rig_options){0});
    for (int i = 0; i < 4; i++) {
        client c;
        open_with_preamble(&c, i, true);
        assert_int_equal(client_ask(&c, &r, REPLY), i ? 1000 : PREAMBLE + 1000);
        client_free(&c);
    }
    assert_true(rig_statistics(&r).cached_pages < 2 * PREAMBLE / RQ_PAGE_TOKENS);
    rig_close(&r);
}

static void test_an_unannounced_preamble_is_found_at_its_second_use(void **state)
{
    (void)state;
    rig r;
    rig_open(&r, (rig_options){0});
    for (int i = 0; i < 3; i++) {
        client c;
        open_with_preamble(&c, i, false);
        assert_true((client_ask(&c, &r, REPLY) == 1000) == (i == 2));
        client_free(&c);
    }
    rig_close(&r);
}

static void test_requests_that_arrive_together_share_their_start(void **state)
{
    (void)state;
    rig r;
    client clients[16];
    rig_open(&r, (rig_options){0});
    for (int i = 0; i < 16; i++) {
        open_with_preamble(&clients[i], i, false);
        client_submit(&clients[i], &r, REPLY);
    }
    rig_drain(&r);
    assert_int_equal(r.be->rows, PREAMBLE + 16 * (1000 + REPLY - 1));
    for (int i = 0; i < 16; i++) {
        client_collect(&clients[i]);
        client_free(&clients[i]);
    }
    rig_close(&r);
}

/* However short: computed in other batches, their states would differ, and only one is kept. */
static void test_equal_prompts_that_arrive_together_are_computed_once(void **state)
{
    (void)state;
    enum { CLIENTS = 4 };
    for (int length = 20; length <= 2000; length *= 10) {
        rig r;
        client clients[CLIENTS] = {0};
        rig_open(&r, (rig_options){0});
        for (int i = 0; i < CLIENTS; i++) {
            client_add(&clients[i], 1, length);
            client_submit(&clients[i], &r, REPLY);
        }
        rig_drain(&r);
        assert_int_equal(r.be->rows, length - 1 + CLIENTS * REPLY);
        assert_int_equal(r.be->most_spans, CLIENTS);
        for (int i = 0; i < CLIENTS; i++) {
            client_collect(&clients[i]);
            client_free(&clients[i]);
        }
        rig_close(&r);
    }
}

/* The device holds one of them, so the others are in RAM. */
static void test_requests_share_only_with_their_own_salt(void **state)
{
    (void)state;
    rig r;
    rig_open(&r, (rig_options){.sequences = 1,
                               .saved_tails = 2,
                               .context = PREAMBLE + 2000,
                               .pages = 45,
                               .spill.ram_bytes = 1 << 20});
    for (int i = 0; i < 6; i++) {
        client c;
        open_with_preamble(&c, i, true);
        c.request.cache_salt = i % 3;
        assert_int_equal(client_ask(&c, &r, REPLY), i < 3 ? PREAMBLE + 1000 : 1000);
        client_free(&c);
    }
    assert_true(rig_statistics(&r).ram_bytes > 0);
    rig_close(&r);
}

/* To be held back would tell a client what another is asking. */
static void test_nor_do_they_wait_for_another_salt(void **state)
{
    (void)state;
    rig r;
    client clients[2];
    rig_open(&r, (rig_options){0});
    for (int i = 0; i < 2; i++) {
        open_with_preamble(&clients[i], 0, true);
        clients[i].request.cache_salt = i;
        client_submit(&clients[i], &r, REPLY);
    }
    rig_step(&r);
    assert_int_equal(rig_statistics(&r).running, 2);
    rig_drain(&r);
    for (int i = 0; i < 2; i++) {
        client_collect(&clients[i]);
        assert_int_equal(clients[i].usage.cached_tokens, 0);
        client_free(&clients[i]);
    }
    rig_close(&r);
}

/* Three conversations take turns on a device that holds one. */
static int cost_of_taking_turns(size_t ram_bytes)
{
    rig r;
    client clients[3] = {0};
    int computed = 0;
    rig_open(&r, (rig_options){.sequences = 1,
                               .saved_tails = 2,
                               .context = HISTORY + 2000,
                               .pages = 90,
                               .spill.ram_bytes = ram_bytes});
    for (int turn = 0; turn < 12; turn++) {
        client *c = &clients[turn % 3];
        client_add(c, turn, turn < 3 ? HISTORY : TURN);
        const int cost = client_ask(c, &r, REPLY);
        computed += turn < 3 ? 0 : cost;
        assert_true(rig_statistics(&r).ram_bytes <= ram_bytes);
    }
    for (int i = 0; i < 3; i++)
        client_free(&clients[i]);
    rig_close(&r);
    return computed;
}

static void test_conversations_come_back_from_ram(void **state)
{
    (void)state;
    assert_true(cost_of_taking_turns(0) > 5 * HISTORY);
    assert_int_equal(cost_of_taking_turns(1 << 20), 9 * (1 + TURN));
}

/* Of the two states that a turn leaves, the one after its reply is soon of little use. */
static void test_a_short_turn_sends_one_tail_to_ram(void **state)
{
    (void)state;
    rig r;
    rig_open(&r, (rig_options){.sequences = 1, .saved_tails = 4, .spill.ram_bytes = 1 << 20});
    client c = {0};
    for (int i = 0; i < 20; i++) {
        client_add(&c, i, 100);
        client_ask(&c, &r, 100);
    }
    client_free(&c);
    assert_in_range(rig_statistics(&r).ram_bytes / SCRIPT_SIZES.tail_bytes, 17, 20);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_faithful_turn_computes_only_what_is_new),
        cmocka_unit_test(test_a_respelled_reply_costs_only_that_reply),
        cmocka_unit_test(test_dropped_reasoning_costs_one_token_more),
        cmocka_unit_test(test_going_back_costs_at_most_one_batch),
        cmocka_unit_test(test_every_length_around_the_boundaries),
        cmocka_unit_test(test_a_note_near_the_end_of_every_turn),
        cmocka_unit_test(test_side_requests_leave_a_conversation_its_state),
        cmocka_unit_test(test_a_preamble_is_computed_once_and_stored_once),
        cmocka_unit_test(test_an_unannounced_preamble_is_found_at_its_second_use),
        cmocka_unit_test(test_requests_that_arrive_together_share_their_start),
        cmocka_unit_test(test_equal_prompts_that_arrive_together_are_computed_once),
        cmocka_unit_test(test_requests_share_only_with_their_own_salt),
        cmocka_unit_test(test_nor_do_they_wait_for_another_salt),
        cmocka_unit_test(test_conversations_come_back_from_ram),
        cmocka_unit_test(test_a_short_turn_sends_one_tail_to_ram),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
