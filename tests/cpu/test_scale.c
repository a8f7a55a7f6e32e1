/* The CPU back end at the sizes and on the machines that the goldens do not reach. */
#include <stdlib.h>
#include <sys/resource.h>

#include "backend/cpu/experts.h"
#include "backend/cpu/weights.h"
#include "backend/devices.h"
#include "model/memory/costs.h"
#include "model/model.h"
#include "support/driver.h"
#include "support/golden.h"
#include "support/testing.h"

enum {
    ALL_PAGES = RQ_MAX_CONTEXT / RQ_PAGE_TOKENS,
    FAR_PAGE = 60000, /* past 4 GiB */
    TOP_K = 32,
    LAST_LAYER = 3,
    WIDTH = 256,
};

static rq_model *model;
static const rq_network *demo;

static size_t peak_resident_bytes(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return (size_t)usage.ru_maxrss << 10;
}

/* Fills one page, lets it stand for every page of a full context, and decodes the last token. */
static void decode_last_token(float *logits, int32_t *selection, bool plain, int first_page)
{
    static int32_t pages[ALL_PAGES];
    const rq_backend_options options = {.exact = true,
                                        .plain = plain,
                                        .max_rows = RQ_PAGE_TOKENS,
                                        .context = RQ_MAX_CONTEXT,
                                        .tails = 1,
                                        .pages = first_page + 2};
    driver d = {.network = demo, .pages = pages};
    rq_error err;
    assert_ok(rq_cpu_device.open(&d.be, demo, &options, &err), err);
    for (int i = 0; i < ALL_PAGES; i++)
        pages[i] = first_page + (i == ALL_PAGES - 1);
    const int32_t *text = golden_prompts()[GOLDEN_PROMPTS - 1].ids;
    driver_step(&d, NULL, &(feed){0, text, 0, RQ_PAGE_TOKENS}, 1);
    d.be->ops->cache_copy(d.be, RQ_PAGES, first_page + 1, first_page);

    const rq_span span = {0, RQ_MAX_CONTEXT - 1, 1, pages, NULL};
    rq_forward(d.be, demo, &(rq_batch){text + 1, 1, &span, 1}, NULL);
    d.be->ops->head(d.be, (int32_t[]){0}, 1);
    assert_ok(d.be->ops->logits(d.be, logits, 0, 1, &err), err);
    assert_ok(d.be->ops->get(d.be, selection, LAST_LAYER, RQ_ACT_SELECTION, &err), err);
    d.be->ops->close(d.be);
}

static void decodes_the_last_position_from_far_pages(void **state)
{
    (void)state;
    assert_true(FAR_PAGE * rq_cache_layout(NULL, demo, true).page_bytes > UINT32_MAX);
    float logits[2][GOLDEN_VOCAB];
    int32_t selection[2][TOP_K];
    const size_t before = peak_resident_bytes();
    decode_last_token(logits[0], selection[0], true, 0);
    decode_last_token(logits[1], selection[1], false, FAR_PAGE);
    assert_true(peak_resident_bytes() - before < 1U << 30);
    assert_divergence(logits[1], logits[0], 1, golden_limits_for(true).mean_kl);
    assert_memory_equal(selection[0], selection[1], sizeof selection[0]);
    /* The best row is on every page, so ties decide: its first copies win. */
    for (int i = 0; i < TOP_K - 1; i++)
        assert_int_equal(selection[1][i],
                         selection[1][0] % RQ_INDEX_PAGE_ROWS + i * RQ_INDEX_PAGE_ROWS);
}

static void scratch_hardly_grows_with_the_context(void **state)
{
    (void)state;
    rq_backend_options options = {.threads = 16, .max_rows = 2048, .context = 2048};
    const size_t least = rq_cpu_device.footprint(demo, &options).scratch;
    options.context = RQ_MAX_CONTEXT;
    assert_in_range(rq_cpu_device.footprint(demo, &options).scratch, least, least + (40 << 20));
}

enum { ROWS = 40, USED = 2, SLOTS = ROWS * USED };

typedef struct {
    rq_team team;
    rq_expert_scratch scratch;
    rq_arena arena;
} crew;

/* Every node is the first real one. */
static void crew_open(crew *c, int nodes)
{
    *c = (crew){.team = {.threads = nodes, .nodes = nodes}};
    rq_error err;
    assert_ok(rq_pool_open(&c->team.pool, nodes, &err), err);
    rq_kernels_init(&c->team.kernels, rq_best_target(), false);
    for (int pass = 0; pass < 2; pass++) {
        rq_team_take(&c->team, &c->arena, SLOTS * rq_packed_bytes(WIDTH));
        rq_expert_scratch_take(&c->scratch, &c->arena, SLOTS, WIDTH);
        if (pass == 0)
            assert_ok(rq_arena_reserve(&c->arena, false, &err), err);
    }
}

static void crew_close(crew *c)
{
    rq_pool_close(c->team.pool);
    rq_arena_release(&c->arena);
}

static void run_experts(float out[SLOTS][WIDTH], int nodes, const int32_t *picks)
{
    static float input[ROWS * WIDTH];
    static float hidden[SLOTS * WIDTH];
    for (size_t i = 0; i < RQ_COUNT(input); i++)
        input[i] = (float)(rq_mix64(i) % 2001) / 1000 - 1;
    crew c;
    crew_open(&c, nodes);
    const rq_routing routing = {
        demo->layers[0].experts, demo->shape.experts, picks, ROWS, USED, NULL};
    rq_experts_up(&c.team, &c.scratch, hidden, input, &routing, 10);
    rq_experts_down(&c.team, &c.scratch, out[0], hidden, &routing);
    crew_close(&c);
}

/* Three nodes do not divide the rows evenly. */
static void experts_keep_their_bits_across_nodes_and_skip_what_is_not_theirs(void **state)
{
    (void)state;
    static float all[SLOTS][WIDTH];
    static float some[SLOTS][WIDTH];
    static const float untouched[WIDTH];
    int32_t picks[SLOTS];
    for (int slot = 0; slot < SLOTS; slot++)
        picks[slot] = (int32_t)(rq_mix64(slot) % demo->shape.experts);
    run_experts(all, 1, picks);
    for (int slot = 0; slot < SLOTS; slot += 3)
        picks[slot] = -1;
    run_experts(some, 3, picks);
    for (int slot = 0; slot < SLOTS; slot++) {
        assert_memory_not_equal(all[slot], untouched, sizeof untouched);
        assert_memory_equal(some[slot], picks[slot] < 0 ? untouched : all[slot], sizeof untouched);
    }
}

static void note_progress(void *user, uint64_t done, uint64_t total)
{
    uint64_t *last = user;
    assert_true(done > last[0] && done <= total);
    last[0] = done;
    last[1] = total;
}

static void leaves_the_experts_on_disk_only_if_they_do_not_fit(void **state)
{
    (void)state;
    crew c;
    crew_open(&c, 2);
    uint64_t all[2] = {0};
    uint64_t dense[2] = {0};
    assert_true(rq_load_weights(&c.team, demo, SIZE_MAX, (rq_progress){note_progress, all}));
    assert_false(rq_load_weights(&c.team, demo, all[1] - 1, (rq_progress){note_progress, dense}));
    crew_close(&c);
    assert_int_equal(all[0], all[1]);
    assert_int_equal(dense[0], dense[1]);
    const rq_weight_totals totals = rq_network_weigh(demo);
    assert_int_equal(all[1], totals.total_bytes);
    size_t offsets = 0; /* a token reads one row of each, but they are always loaded */
    for (int i = 0; i < demo->layer_count; i++)
        offsets += rq_tensor_bytes(rq_network_weight(demo, i, RQ_W_COMPRESSOR_APE, 0)) +
                   rq_tensor_bytes(rq_network_weight(demo, i, RQ_W_INDEX_APE, 0));
    assert_int_equal(dense[1] - offsets,
                     totals.bytes[RQ_READ_ALL] + totals.bytes[RQ_READ_FOR_LOGITS]);
}

static int open_model(void **state)
{
    (void)state;
    if (rq_model_open(&model, DEMO_MODEL, NULL) != RQ_OK)
        return 1;
    demo = rq_model_network(model);
    return 0;
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(decodes_the_last_position_from_far_pages),
        cmocka_unit_test(scratch_hardly_grows_with_the_context),
        cmocka_unit_test(experts_keep_their_bits_across_nodes_and_skip_what_is_not_theirs),
        cmocka_unit_test(leaves_the_experts_on_disk_only_if_they_do_not_fit),
    };
    const int failed = cmocka_run_group_tests(tests, open_model, NULL);
    rq_model_close(model);
    return failed;
}
