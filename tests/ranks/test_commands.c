/* A worker takes a sound command as it was meant, and refuses every other. */
#include <string.h>

#include "ranks/commands.h"
#include "support/testing.h"

enum { CONTEXT = 600, TAILS = 3, PAGES = 5, VOCAB = 768 };

static rq_model *model;
static rq_command_room room;
static rq_buffer message;

static int open_room(void **state)
{
    (void)state;
    const rq_backend_options options = {
        .max_rows = RQ_DECODE_ROWS, .context = CONTEXT, .tails = TAILS, .pages = PAGES};
    return rq_model_open(&model, DEMO_V41, NULL) ||
           rq_command_room_init(&room, rq_model_network(model), &options, NULL);
}

static int close_room(void **state)
{
    (void)state;
    rq_buffer_free(&message);
    rq_command_room_free(&room);
    rq_model_close(model);
    return 0;
}

static rq_buffer *fresh(void)
{
    rq_buffer_truncate(&message, 0);
    return &message;
}

/* `wrong` names the field that must be refused, or is NULL. */
static void assert_verdict(const rq_fields *in, const char *wrong)
{
    rq_error err = {0};
    assert_int_equal(rq_fields_end(in, &err), wrong ? RQ_ERR_FORMAT : RQ_OK);
    if (wrong)
        assert_string_equal(strstr(err.message, "its ") + strlen("its "), wrong);
}

static void read_pass(const char *wrong)
{
    rq_fields in = rq_fields_of(&message);
    rq_take_pass(&room, &in);
    assert_verdict(&in, wrong);
}

static const int32_t TEXT[2 * RQ_DECODE_ROWS] = {5, 6, 7, 8, 9, 10}, BAD_TEXT[] = {1, VOCAB, -1};
static const int32_t OWN_PAGES[] = {4, 0, 2}, BAD_PAGES[] = {0, PAGES};
static const rq_span SOUND = {1, 255, 2, OWN_PAGES, TEXT + 3};

/* After a first span of one row, in tail 0. */
static void try_span(rq_span span, const int32_t *tokens, const char *wrong)
{
    const rq_span spans[] = {{0, 0, 1, OWN_PAGES, TEXT}, span};
    rq_put_pass(fresh(), (rq_pass_command){0}, room.network,
                &(rq_batch){tokens, 1 + span.rows, spans, 2});
    read_pass(wrong);
}

static void test_a_batch_arrives_whole(void **state)
{
    (void)state;
    try_span(SOUND, TEXT + 2, NULL);
    const rq_span *span = &room.batch.spans[1];
    assert_true(room.batch.rows == 3 && room.batch.span_count == 2);
    assert_true(span->tail == 1 && span->position == 255 && span->rows == 2);
    assert_memory_equal(room.batch.tokens, TEXT + 2, 3 * sizeof *TEXT);
    assert_memory_equal(span->earlier - 3, TEXT, 3 * sizeof *TEXT);
    assert_memory_equal(span->pages, OWN_PAGES, 2 * sizeof *OWN_PAGES);
}

static void test_a_batch_stays_within_what_the_worker_holds(void **state)
{
    (void)state;
    try_span((rq_span){TAILS, 255, 2, OWN_PAGES, TEXT + 3}, TEXT, "tail");
    try_span((rq_span){0, 255, 2, OWN_PAGES, TEXT + 3}, TEXT, "tail");
    try_span((rq_span){1, CONTEXT, 1, OWN_PAGES, TEXT + 3}, TEXT, "position");
    try_span((rq_span){1, CONTEXT - 1, 2, OWN_PAGES, TEXT + 3}, TEXT, "rows");
    try_span((rq_span){1, 9, 0, OWN_PAGES, TEXT + 3}, TEXT, "rows");
    try_span((rq_span){1, 9, RQ_DECODE_ROWS, OWN_PAGES, TEXT + 3}, TEXT, "rows");
    try_span((rq_span){1, 255, 2, BAD_PAGES, TEXT + 3}, TEXT, "pages");
    try_span((rq_span){1, 1, 2, OWN_PAGES, BAD_TEXT + 3}, TEXT, "earlier tokens");
    try_span((rq_span){1, 0, 1, OWN_PAGES, TEXT}, BAD_TEXT, "tokens");

    const rq_batch batch = {TEXT, 2, &SOUND, 1};
    rq_put_pass(fresh(), (rq_pass_command){RQ_PASS_DRAFTER, true, true}, room.network, &batch);
    read_pass("drafter");
}

static void test_a_message_must_have_its_own_length(void **state)
{
    (void)state;
    try_span(SOUND, TEXT, NULL);
    const size_t size = message.size;
    rq_buffer_append(&message, "", 1);
    read_pass("length");
    for (size_t kept = size; kept-- > 0;) {
        rq_buffer_truncate(&message, kept);
        read_pass("length");
    }
}

static void try_write(rq_cache_range range, const char *wrong)
{
    rq_cache_range got;
    rq_put_cache_write(fresh(), range, TEXT);
    rq_fields in = rq_fields_of(&message);
    const void *bytes = rq_take_cache_write(&got, &room, &in);
    assert_verdict(&in, wrong);
    if (!wrong)
        assert_true(got.offset == range.offset && !memcmp(bytes, TEXT, range.size));
}

static void try_copy(rq_copy_command command, const char *wrong)
{
    rq_put_cache_copy(fresh(), command);
    rq_fields in = rq_fields_of(&message);
    rq_take_cache_copy(&room, &in);
    assert_verdict(&in, wrong);
}

static void test_changes_stay_within_the_cache(void **state)
{
    (void)state;
    const size_t page = room.sizes.page_bytes;
    try_write((rq_cache_range){RQ_PAGES, PAGES - 1, page - 8, 8}, NULL);
    try_write((rq_cache_range){RQ_PAGES, 0, page - 7, 8}, "size");
    try_write((rq_cache_range){RQ_PAGES, 0, SIZE_MAX - 3, 8}, "offset");
    try_write((rq_cache_range){RQ_TAILS, TAILS, 0, 8}, "tail");
    try_copy((rq_copy_command){RQ_PAGES, PAGES - 1, 0}, NULL);
    try_copy((rq_copy_command){RQ_PAGES, 0, -1}, "page");
    try_copy((rq_copy_command){RQ_TAILS, TAILS, 0}, "tail");
    try_copy((rq_copy_command){RQ_PAGES + 1, 0, 0}, "part of the cache");
}

static void read_load(rq_load_command load, const char *wrong)
{
    load.options.threads = 1;
    rq_put_load(fresh(), &load);
    rq_fields in = rq_fields_of(&message);
    rq_take_load(&load, &in, room.network);
    assert_verdict(&in, wrong);
}

static void try_load(int rank, rq_shard_range range, const char *wrong)
{
    read_load((rq_load_command){rank, 2, range, .options = room.options}, wrong);
}

static void try_experts(bool on_gpu, int on_host, int copied, const char *wrong)
{
    rq_load_command load = {1, 2, {{0, 0}, {256, 256}}, room.options, .on_gpu = on_gpu};
    load.options.experts = (rq_expert_options){on_host, .copied = copied};
    read_load(load, wrong);
}

static void test_the_experts_on_the_host_are_the_models(void **state)
{
    (void)state;
    const int all = rq_all_experts(room.network);
    try_experts(true, all, all, NULL);
    try_experts(true, all + 1, 0, "experts on the host");
    try_experts(true, 2, 3, "copied experts");
    try_experts(false, 0, all, NULL);
    try_experts(false, 1, 0, "experts on the host");
}

static void test_a_machines_cards_arrive_whole(void **state)
{
    (void)state;
    rq_cards got, sent = {1,
                          {{"A\033card", 5, 4096, .unified = true, .number = 3, .bandwidth = 1e12,
                            .identity = UINT64_MAX}},
                          "GPU 0 is too old"};
    rq_put_cards(fresh(), &sent);
    rq_fields in = rq_fields_of(&message);
    rq_take_cards(&got, &in);
    assert_verdict(&in, NULL);
    const rq_device_info *card = got.of;
    assert_true(got.count == 1 && card->free_bytes == 5 && card->preferred_rows == 4096);
    assert_true(card->unified && card->number == 3 && card->bandwidth == 1e12);
    assert_true(card->identity == UINT64_MAX && !strchr(card->name, '\033'));
    assert_string_equal(got.refusal, sent.refusal);

    sent.of[0].number = RQ_MAX_CARDS;
    rq_put_cards(fresh(), &sent);
    in = rq_fields_of(&message);
    rq_take_cards(&got, &in);
    assert_verdict(&in, "card");
}

static void test_a_shard_lies_within_the_model(void **state)
{
    (void)state;
    try_load(1, (rq_shard_range){{0, 255}, {256, 256}}, NULL);
    try_load(2, (rq_shard_range){{0, 0}, {256, 256}}, "rank");
    try_load(1, (rq_shard_range){{0, 0}, {256, 257}}, "shard");
    try_load(1, (rq_shard_range){{9, 0}, {9, 256}}, "shard");
}

static void test_an_address_names_one_interface(void **state)
{
    (void)state;
    static const char *const TEXTS[] = {RQ_LOOPBACK, "::1", "0.0.0.0", "::", "", "localhost"};
    for (size_t i = 0; i < RQ_COUNT(TEXTS); i++) {
        rq_put_text(fresh(), TEXTS[i]);
        rq_fields in = rq_fields_of(&message);
        rq_take_address(&(rq_address){""}, &in);
        assert_verdict(&in, i < 2 ? NULL : "address");
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_a_batch_arrives_whole),
        cmocka_unit_test(test_a_batch_stays_within_what_the_worker_holds),
        cmocka_unit_test(test_a_message_must_have_its_own_length),
        cmocka_unit_test(test_changes_stay_within_the_cache),
        cmocka_unit_test(test_the_experts_on_the_host_are_the_models),
        cmocka_unit_test(test_a_machines_cards_arrive_whole),
        cmocka_unit_test(test_a_shard_lies_within_the_model),
        cmocka_unit_test(test_an_address_names_one_interface),
    };
    return cmocka_run_group_tests(tests, open_room, close_room);
}
