/* The store of responses: what it gives back, to whom, and what it drops when it is full. */
#include "support/text.h"

#include <stdio.h>

#include "base/file.h"
#include "server/api/store.h"

enum { CAPACITY = 16 << 10, CALLERS = 3 };

typedef struct {
    char text[16];
} name;

static name name_of(int number)
{
    name out;
    snprintf(out.text, sizeof out.text, "%d", number);
    return out;
}

/* Its one item is its number, after some spaces. `previous` may be -1. */
static bool add(api_store *store, int caller, int number, int previous, int spaces)
{
    const name own = name_of(number), before = name_of(previous);
    rq_buffer items = {0};
    rq_buffer_printf(&items, "%*s%d,", spaces, "", number);
    const bool added = api_store_add(
        store, caller,
        &(api_record){.id = rq_string_of(own.text),
                      .previous = previous < 0 ? (rq_string){0} : rq_string_of(before.text),
                      .items = rq_string_in(&items)});
    rq_buffer_free(&items);
    return added;
}

static bool has(api_store *store, int caller, int number)
{
    rq_buffer items = {0};
    const bool found = api_store_recall(&items, store, caller, rq_string_of(name_of(number).text));
    rq_buffer_free(&items);
    return found;
}

static void an_item_of_the_output_is_recalled_alone(void **state)
{
    (void)state;
    api_store *store = api_store_open(CAPACITY, 1);
    const rq_string id = rq_string_of("a");
    assert_true(api_store_add(store, 1,
                              &(api_record){.id = id,
                                            .items = rq_string_of("0,1,22,"),
                                            .outputs = (const size_t[]){2, 4, 4},
                                            .output_count = 3}));
    rq_buffer items = {0};
    assert_true(api_store_recall_item(&items, store, 1, id, 2));
    assert_true(api_store_recall_item(&items, store, 1, id, 0));
    assert_false(api_store_recall_item(&items, store, 1, id, 1));
    assert_false(api_store_recall_item(&items, store, 1, id, 3));
    assert_false(api_store_recall_item(&items, store, 0, id, 0));
    assert_string_equal(items.data, "22,1,");
    rq_buffer_free(&items);
    api_store_close(store);
}

static void a_busy_caller_pushes_out_only_its_own_oldest(void **state)
{
    (void)state;
    api_store *store = api_store_open(CAPACITY, 1);
    assert_true(add(store, 0, 0, -1, 1000));
    for (int number = 1; number < 100; number++) {
        assert_true(add(store, 1, number, -1, 1000));
        assert_true(has(store, 1, 1)); /* which keeps it */
    }
    assert_false(add(store, 1, 100, -1, CAPACITY));
    assert_true(has(store, 0, 0) && has(store, 1, 99));
    assert_false(has(store, 1, 2) || has(store, 1, 100) || has(store, 1, 0) || has(store, 0, 99));
    api_store_close(store);
}

/* Conversations branch at random, and most are dropped in time. */
static void a_conversation_comes_back_whole_or_not_at_all(void **state)
{
    (void)state;
    enum { COUNT = 2000, RECENT = 40 };
    static int previous[COUNT], caller[COUNT];
    api_store *store = api_store_open(CAPACITY, CALLERS - 1);
    uint64_t seed = 1;
    int recalled = 0, lost = 0;
    for (int number = 0; number < COUNT; number++) {
        const int earlier = number - 1 - (int)random_below(&seed, RECENT);
        previous[number] = earlier >= 0 && random_below(&seed, 4) ? earlier : -1;
        caller[number] = previous[number] < 0 ? (int)random_below(&seed, CALLERS) : caller[earlier];
        add(store, caller[number], number, previous[number], (int)random_below(&seed, 600));
        rq_buffer items = {0};
        if (earlier < 0 || !api_store_recall(&items, store, caller[earlier],
                                             rq_string_of(name_of(earlier).text))) {
            lost++;
            continue;
        }
        recalled++;
        for (int at = earlier; at >= 0; at = previous[at]) {
            const rq_path last = rq_path_format("%d,", at);
            assert_true(items.size >= strlen(last.text));
            items.size -= strlen(last.text);
            assert_memory_equal(items.data + items.size, last.text, strlen(last.text));
            while (items.size && items.data[items.size - 1] == ' ')
                items.size--;
        }
        assert_int_equal(items.size, 0);
        rq_buffer_free(&items);
    }
    assert_true(recalled > COUNT / 10 && lost > COUNT / 10);
    api_store_close(store);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_item_of_the_output_is_recalled_alone),
        cmocka_unit_test(a_busy_caller_pushes_out_only_its_own_oldest),
        cmocka_unit_test(a_conversation_comes_back_whole_or_not_at_all),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
