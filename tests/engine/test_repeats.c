/* A request that is sent again gets the same bits, wherever its state has been meanwhile. The first
 * test runs the real model with the kernels that users get, on a GPU if there is one. */
#include <glob.h>
#include <string.h>
#include <unistd.h>

#include "engine/cache/files.h"
#include "engine/engine.h"
#include "support/golden.h"
#include "support/rig.h"
#include "support/scratch.h"

enum { CONTEXT = 2 * RQ_PAGE_TOKENS, BATCH = 256, REPLY = 12, TOP = 4, ROOMY = 1 << 28 };

typedef struct {
    int32_t tokens[CONTEXT];
    int length, preamble;
    float temperature;
    rq_scored_token top[REPLY][TOP];
    rq_usage usage;
} exchange;

static rq_engine *start(rq_spill_options spill)
{
    const rq_plan_request request = {
        .context = CONTEXT, .threads = 1, .batch_rows = BATCH, .pool = RQ_POOL_SMALL};
    const rq_engine_config config = {.draft = RQ_DRAFT_LOOKUP, .spill = spill};
    rq_model *model;
    rq_plan plan;
    rq_engine *engine;
    rq_error err;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    assert_ok(rq_plan_make(&plan, rq_model_network(model), &request, &err), err);
    print_message("on %s\n", plan.device->name);
    assert_ok(rq_engine_start(&engine, model, &plan, &config, &err), err);
    return engine;
}

static bool hear(void *user, const rq_event *event)
{
    exchange *e = user;
    e->usage = *event->usage;
    if (event->kind == RQ_EVENT_TOKEN) {
        memcpy(e->top[e->usage.generated_tokens - 1], event->top, sizeof e->top[0]);
        e->tokens[e->length + e->usage.generated_tokens - 1] = event->chosen.token;
    }
    return true;
}

static void ask(exchange *e, rq_engine *engine)
{
    rq_request request = {
        .prompt = e->tokens,
        .prompt_length = e->length,
        .preamble = e->preamble,
        .max_tokens = REPLY,
        .ignore_eos = true,
        .sampling = RQ_SAMPLING_DEFAULTS,
        .logprobs = true,
        .top_logprobs = TOP,
        .listener = hear,
        .user = e,
    };
    request.sampling.temperature = e->temperature;
    request.sampling.seed = 7;
    rq_job *job;
    rq_error err;
    assert_ok(rq_engine_submit(&job, engine, &request, &err), err);
    rq_job_wait(job);
    rq_job_close(job);
    assert_int_equal(e->usage.generated_tokens, REPLY);
}

/* Keeps the first `kept` tokens, and goes on with golden text from `from`. */
static void write_prompt(exchange *e, int kept, int from, int length)
{
    const int32_t *ids = golden_prompts()[GOLDEN_PROMPTS - 1].ids;
    for (int i = kept; i < length; i++)
        e->tokens[i] = ids[(from + i) % GOLDEN_LONGEST];
    e->length = length;
}

/* Returns how many tokens came from the cache. */
static int assert_repeats(const exchange *first, rq_engine *engine)
{
    static exchange again;
    again = *first;
    ask(&again, engine);
    assert_memory_equal(again.tokens, first->tokens, sizeof again.tokens);
    assert_memory_equal(again.top, first->top, sizeof again.top);
    return again.usage.cached_tokens;
}

/* Cold prompts of several lengths; one with a preamble; one that shares it; that one's next turn;
 * and a prompt that is another less its last token. */
enum { COLD = 5, OPENER = COLD, SHARER, NEXT_TURN, SHORTENED, EXCHANGES };

static void ask_each_twice(exchange all[EXCHANGES], rq_engine *engine)
{
    static const int LENGTHS[COLD] = {2, 10, 66, 257, 258};
    for (int i = 0; i < EXCHANGES; i++) {
        exchange *e = &all[i];
        *e = i > OPENER ? all[i - 1] : (exchange){.preamble = i == OPENER ? 140 : 0};
        e->temperature = (float)(i % 2);
        if (i <= OPENER)
            write_prompt(e, 0, 100 * (i + 1), i < COLD ? LENGTHS[i] : 180);
        else if (i == SHARER)
            write_prompt(e, e->preamble, 0, 200);
        else if (i == NEXT_TURN)
            write_prompt(e, e->length + REPLY, 0, e->length + REPLY + 30);
        else
            e->length--;
        ask(e, engine);
        assert_true(i <= OPENER || e->usage.cached_tokens >= e->preamble);
        assert_int_equal(assert_repeats(e, engine), e->length - 1);
    }
}

static void test_from_the_device_ram_and_disk(void **state)
{
    (void)state;
    static exchange all[EXCHANGES];
    const rq_path folder = scratch_path("tiers");
    rq_engine *engine = start((rq_spill_options){ROOMY, folder.text, ROOMY});
    ask_each_twice(all, engine);
    assert_true(rq_engine_statistics(engine).ram_bytes > 0);
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < EXCHANGES; i++)
            assert_int_equal(assert_repeats(&all[i], engine), all[i].length - 1);
        rq_engine_close(engine);
        engine = round ? NULL : start((rq_spill_options){0, folder.text, ROOMY});
    }
}

/* The rest use a scripted model whose reply changes with any cut of its prompt. Some processors
 * round alike in every batch, and on them the test above cannot fail. */

static int below(uint64_t *counter, int limit)
{
    return (int)(rq_mix64((*counter)++) % limit);
}

/* Sends the client's last prompt again, and returns how many tokens came from the cache. */
static int assert_client_repeats(const client *first, rig *r)
{
    client again = {.request.preamble = first->request.preamble};
    rq_tokens_append(&again.tokens, first->tokens.ids, first->usage.prompt_tokens, NULL);
    client_ask(&again, r, first->usage.generated_tokens);
    assert_memory_equal(again.tokens.ids, first->tokens.ids, first->tokens.count * sizeof(int32_t));
    const int cached = again.usage.cached_tokens;
    client_free(&again);
    return cached;
}

/* Continues an earlier client, goes back in it a little or far, or starts afresh. */
static void ask_something(client *clients, int index, rig *r, uint64_t *counter)
{
    client *c = &clients[index];
    const client *other = &clients[below(counter, index + 1)];
    const int count = (int)other->tokens.count;
    const int kept[] = {count, other->usage.prompt_tokens - below(counter, 10),
                        below(counter, count + 1)};
    c->request.preamble = below(counter, 3) * 150;
    const int from = kept[below(counter, RQ_COUNT(kept))];
    if (from > 0)
        rq_tokens_append(&c->tokens, other->tokens.ids, from, NULL);
    client_add(c, *counter,
               (from <= 0) + below(counter, 4) * below(counter, 1 << below(counter, 12)));
    client_ask(c, r, below(counter, 10) ? 1 + below(counter, 40) : 5000);
}

static void test_at_once_however_full_the_cache(void **state)
{
    (void)state;
    enum { SEEDS = 8, CLIENTS = 40 };
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        uint64_t counter = rq_mix64(seed);
        client clients[CLIENTS] = {0};
        rig r;
        rig_open(&r, (rig_options){.model.rounds = true,
                                   .sequences = 1,
                                   .max_rows = 64 << seed,
                                   .saved_tails = 2 + (int)seed});
        for (int i = 0; i < CLIENTS; i++) {
            ask_something(clients, i, &r, &counter);
            assert_int_equal(assert_client_repeats(&clients[i], &r),
                             clients[i].usage.prompt_tokens - 1);
        }
        for (int i = 0; i < CLIENTS; i++)
            client_free(&clients[i]);
        rig_close(&r);
    }
}

/* The shorter one leaves a state just where the longer one resumes, but rounded otherwise. */
static void test_after_the_same_prompt_less_a_token(void **state)
{
    (void)state;
    client whole = {0}, shorter = {0};
    rig r;
    rig_open(&r, (rig_options){.model.rounds = true});
    client_add(&whole, 1, 100);
    client_add(&shorter, 1, 99);
    client_ask(&whole, &r, REPLY);
    client_ask(&shorter, &r, REPLY);
    assert_client_repeats(&whole, &r);
    client_free(&shorter);
    client_free(&whole);
    rig_close(&r);
}

static void test_after_others_and_after_a_restart(void **state)
{
    (void)state;
    enum { SEEDS = 4, CLIENTS = 40 };
    for (uint64_t seed = 0; seed < SEEDS; seed++) {
        uint64_t counter = rq_mix64(seed);
        client clients[CLIENTS] = {0};
        const rq_path folder = scratch_path("others");
        const rig_options options = {.model.rounds = true,
                                     .sequences = 1,
                                     .max_rows = 512,
                                     .saved_tails = 2,
                                     .spill = {1 << 24, folder.text, ROOMY},
                                     .key = seed};
        rig r;
        rig_open(&r, options);
        for (int i = 0; i < CLIENTS; i++)
            ask_something(clients, i, &r, &counter);
        for (int i = 0; i < CLIENTS; i++)
            assert_client_repeats(&clients[i], &r);
        rig_close(&r);
        rig_open(&r, options);
        for (int i = 0; i < CLIENTS; i++) {
            assert_client_repeats(&clients[i], &r);
            client_free(&clients[i]);
        }
        rig_close(&r);
    }
}

/* As after a kill, when the later ones had not been written. */
static void delete_tails_past(const char *folder, int position)
{
    enum { RECORD_AT = 16 };
    glob_t tails = {0};
    glob(rq_path_format("%s/*/*.tail", folder).text, 0, NULL, &tails);
    for (size_t i = 0; i < tails.gl_pathc; i++) {
        rq_mapping file;
        rq_cache_record record;
        assert_int_equal(rq_file_map(&file, tails.gl_pathv[i], NULL), RQ_OK);
        memcpy(&record, file.data + RECORD_AT, sizeof record);
        rq_file_unmap(&file);
        if (record.start + record.count > position)
            unlink(tails.gl_pathv[i]);
    }
    globfree(&tails);
}

static void test_from_any_state_on_its_way(void **state)
{
    (void)state;
    static const struct {
        int length, preamble, saved;
    } CASES[] = {
        {2400, 0, 2048},    {2400, 0, 2400 - 128}, {2600, 2100, 2048},
        {2600, 2100, 2100}, {5000, 300, 300},      {5000, 300, 300 + 2 * 2048},
    };
    for (size_t i = 0; i < RQ_COUNT(CASES); i++) {
        const rq_path folder = scratch_path(rq_path_format("way-%zu", i).text);
        const rig_options options = {
            .model.rounds = true, .max_rows = 512, .spill = {0, folder.text, ROOMY}};
        client c = {.request.preamble = CASES[i].preamble};
        rig r;
        rig_open(&r, options);
        client_add(&c, i, CASES[i].length);
        client_ask(&c, &r, REPLY);
        rig_close(&r);
        delete_tails_past(folder.text, CASES[i].saved);
        rig_open(&r, options);
        assert_int_equal(assert_client_repeats(&c, &r), CASES[i].saved);
        client_free(&c);
        rig_close(&r);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_from_the_device_ram_and_disk),
        cmocka_unit_test(test_at_once_however_full_the_cache),
        cmocka_unit_test(test_after_the_same_prompt_less_a_token),
        cmocka_unit_test(test_after_others_and_after_a_restart),
        cmocka_unit_test(test_from_any_state_on_its_way),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
