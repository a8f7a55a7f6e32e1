/* Seeded random traffic on pools far too small for it: clients extend, go back, copy each other
 * and leave, while files vanish and the engine restarts. The rig checks every reply. */
#include <glob.h>
#include <inttypes.h>
#include <stdlib.h>
#include <unistd.h>

#include "support/rig.h"
#include "support/scratch.h"

enum { CLIENTS = 12, STEPS = 500, DEFAULT_SEEDS = 27 };

typedef struct {
    uint64_t counter;
    int late_layers;
    rig rig;
    client clients[CLIENTS];
    rq_path folder;
} world;

static int below(world *w, int limit)
{
    return (int)(rq_mix64(w->counter++) % limit);
}

static rig_options random_options(world *w)
{
    const int context = below(w, 8) ? 600 + below(w, 2500) : 20000;
    return (rig_options){
        .model = {.period = 9,
                  .slip_every = 5,
                  .drafter = below(w, 3),
                  .skill = below(w, 101),
                  .late_layers = w->late_layers},
        .sequences = 1 + below(w, CLIENTS),
        .max_rows = 64 << below(w, 7),
        .context = context,
        .pages = RQ_CEIL_DIV(context, RQ_PAGE_TOKENS) + 2 + below(w, 3) * below(w, 20),
        .saved_tails = 2 + below(w, 3) * below(w, 8),
        .drafts = below(w, 2),
        .draft = below(w, 2)   ? RQ_DRAFT_AUTO
                 : below(w, 2) ? RQ_DRAFT_LOOKUP
                               : RQ_DRAFT_MODEL,
        .draft_tokens = below(w, RQ_MAX_DRAFT + 1),
        .spill = {below(w, 2) * below(w, 40) * SCRIPT_SIZES.page_bytes / (1 + 30 * below(w, 2)),
                  below(w, 3) ? w->folder.text : NULL, below(w, context * 300)},
    };
}

static void submit_something(world *w, client *c)
{
    const client *other = &w->clients[below(w, CLIENTS)];
    const int context = w->rig.options.context;
    if (below(w, 4) == 0 && other != c && other->tokens.count) {
        c->tokens.count = 0;
        rq_tokens_append(&c->tokens, other->tokens.ids, other->tokens.count, NULL);
    }
    const size_t back = below(w, 2) ? 0 : below(w, below(w, 3) ? 12 : context);
    c->tokens.count -= RQ_MIN(c->tokens.count, back);
    if (c->tokens.count + 20 > (size_t)context)
        c->tokens.count = below(w, context / 4);
    client_add(c, below(w, 3), below(w, 4) ? 1 + below(w, 40) : 1 + below(w, context));
    c->tokens.count = RQ_MIN(c->tokens.count, (size_t)context);
    c->request = (rq_request){
        .preamble = below(w, 400), .cache_salt = !below(w, 8), .prompt_logprobs = !below(w, 40)};
    client_submit(c, &w->rig, below(w, 4) ? below(w, 30) : below(w, 1200));
}

static void delete_a_file(world *w)
{
    glob_t files = {0};
    glob(rq_path_format("%s/*/*", w->folder.text).text, 0, NULL, &files);
    if (files.gl_pathc)
        unlink(files.gl_pathv[below(w, (int)files.gl_pathc)]);
    globfree(&files);
}

static void act(world *w)
{
    client *c = &w->clients[below(w, CLIENTS)];
    if (c->job && c->finish)
        client_collect(c);
    if (c->job && below(w, 30) == 0)
        rq_job_cancel(c->job);
    if (!c->job)
        submit_something(w, c);
    if (below(w, 100) == 0)
        delete_a_file(w);
    if (below(w, 100) == 0)
        rig_drain(&w->rig); /* which lets the disk catch up */
}

static void run_and_close(world *w, rq_statistics *totals)
{
    rig *r = &w->rig;
    for (int step = 0; step < STEPS; step++) {
        act(w);
        rig_step(r);
        assert_true(rig_statistics(r).disk_bytes <= r->options.spill.disk_bytes);
    }
    rig_drain(r);
    for (client *c = w->clients; c < w->clients + CLIENTS; c++)
        if (c->job)
            client_collect(c);

    /* No page is still promised to anyone: a whole context fits. */
    client whole = {0};
    client_add(&whole, 77, r->options.context);
    client_ask(&whole, r, 0);
    client_free(&whole);
    const rq_statistics s = rig_statistics(r);
    totals->cached_tokens += s.cached_tokens;
    totals->set_aside += s.set_aside;
    totals->disk_failures += s.disk_failures;
    totals->accepted_tokens += s.accepted_tokens;
    rig_close(r);
}

static void test_mixed_load(void **state)
{
    rq_statistics totals = {0};
    for (long seed = 0; seed < *(const long *)*state; seed++) {
        world w = {.counter = rq_mix64(seed),
                   .late_layers = (int)(seed % 3),
                   .folder = scratch_path("load")};
        const rig_options options = random_options(&w);
        for (int restart = 0; restart < 3; restart++) {
            rig_open(&w.rig, options);
            delete_a_file(&w);
            run_and_close(&w, &totals);
        }
        for (int i = 0; i < CLIENTS; i++)
            client_free(&w.clients[i]);
    }
    print_message("%" PRIu64 " set aside, %" PRIu64 " failed files\n", totals.set_aside,
                  totals.disk_failures);
    assert_true(totals.cached_tokens && totals.set_aside && totals.disk_failures &&
                totals.accepted_tokens);
}

/* An argument gives the number of seeds, for a longer run. */
int main(int argc, char **argv)
{
    long seeds = argc > 1 ? strtol(argv[1], NULL, 10) : DEFAULT_SEEDS;
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(test_mixed_load, &seeds)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
