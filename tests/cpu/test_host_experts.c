/* The host's experts in each of their tiers, against their values in the file. */
#include <fcntl.h>
#include <math.h>
#include <stdatomic.h>
#include <string.h>
#include <unistd.h>

#include "backend/offload/host_run.h"
#include "backend/offload/read_ahead.h"
#include "backend/offload/waves.h"
#include "base/watch.h"
#include "support/scratch.h"
#include "support/testing.h"
#include "synth/synthetic.h"

enum {
    WIDTH = 256,
    USED = 2,
    FEW = RQ_DECODE_ROWS,
    MANY = 200,
    LAYERS = 4,
    EXPERTS = 6,
    RESIDENT = 2,
    ON_HOST = LAYERS * (EXPERTS - RESIDENT),
    LAYER = 1,
    AMPLE = 16 << 20,
};

static const rq_expert_options TIERS[] = {
    {ON_HOST, .copied = ON_HOST},
    {ON_HOST, .copied = 0},
    {ON_HOST, .copied = 8},
    {ON_HOST, 8, .on_disk = true}, /* with room for one */
    {ON_HOST, 0, .on_disk = true, .cache_bytes = 400 << 10},
    {ON_HOST, 9, .on_disk = true, .cache_bytes = AMPLE},
};

typedef struct {
    rq_model *model;
    const rq_network *network;
    rq_pool *pool;
    rq_placement placement;
    rq_host_experts *host;
} fixture;

static float input[MANY][WIDTH], output[MANY][USED][WIDTH];
static int32_t picks[MANY][USED];
static rq_error err;

static void open_host(fixture *f, rq_expert_options experts, bool exact)
{
    const rq_backend_options options = {.exact = exact, .max_rows = MANY, .experts = experts};
    f->network = rq_model_network(f->model);
    assert_ok(rq_pool_open(&f->pool, 3, &err), err);
    assert_ok(rq_placement_init(&f->placement, f->network, experts.on_host, &err), err);
    assert_ok(rq_host_experts_open(&f->host, f->network, &f->placement, &options, f->pool, &err),
              err);
    rq_model_release_files(f->model);
}

static void open_model(fixture *f, const char *path, rq_expert_options experts, bool exact)
{
    assert_ok(rq_model_open(&f->model, path, &err), err);
    open_host(f, experts, exact);
}

static void close_model(fixture *f)
{
    rq_host_experts_close(f->host);
    rq_placement_free(&f->placement);
    rq_pool_close(f->pool);
    rq_model_close(f->model);
}

static float dot_row(const rq_tensor *matrix, int row, const float *input)
{
    float values[WIDTH];
    double sum = 0;
    rq_tensor_row(values, matrix, row);
    for (int i = 0; i < WIDTH; i++)
        sum += (double)values[i] * input[i];
    return (float)sum;
}

static void assert_output(const float *output, const rq_layer *layer, int expert,
                          const float *input)
{
    const rq_expert *e = &layer->experts[expert];
    const float limit = layer->plan.swiglu_limit;
    float hidden[WIDTH];
    for (int i = 0; i < WIDTH; i++) {
        const float gate = fminf(dot_row(&e->gate, i, input), limit);
        hidden[i] =
            gate / (1 + expf(-gate)) * fminf(fmaxf(dot_row(&e->up, i, input), -limit), limit);
    }
    for (int i = 0; i < WIDTH; i++)
        assert_float_equal(output[i], dot_row(&e->down, i, hidden), 1e-4);
}

/* A row picks one expert on the host and one on the GPU, but every fifth has only the GPU's. */
static rq_status run(const fixture *f, int layer, int rows)
{
    const rq_slot_map *map = &f->placement.layers[layer];
    memset(output, 0, sizeof output);
    for (int row = 0; row < rows; row++) {
        const int slot = map->resident + row % (map->experts - map->resident);
        for (int i = 0; i < WIDTH; i++)
            input[row][i] =
                row % 5 == 4 ? NAN : (float)(rq_mix64(row * WIDTH + i) % 2001) / 1000 - 1;
        picks[row][row % USED] = row % 5 == 4 ? -1 : map->expert_in[slot];
        picks[row][1 - row % USED] = -1;
    }
    return rq_host_experts_run(f->host, output[0][0], input[0], picks[0], rows, layer, rows <= FEW,
                               &err);
}

static void check_outputs(const fixture *f, int rows)
{
    static const float untouched[WIDTH];
    assert_ok(run(f, LAYER, rows), err);
    for (int slot = 0; slot < rows * USED; slot++) {
        const int row = slot / USED, pick = picks[row][slot % USED];
        if (pick < 0)
            assert_memory_equal(output[row][slot % USED], untouched, sizeof untouched);
        else if (row < 12 || row >= rows - 6)
            assert_output(output[row][slot % USED], &f->network->layers[LAYER], pick, input[row]);
    }
}

static void test_every_tier_before_and_after_a_swap(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(TIERS); i++) {
        fixture f;
        open_model(&f, DEMO_MODEL, TIERS[i], true);
        check_outputs(&f, FEW);
        for (int slot = RESIDENT; slot < EXPERTS; slot += 3) { /* the host's first and its last */
            rq_placement_swap(&f.placement, (rq_swap){LAYER, 0, slot});
            assert_ok(rq_host_experts_refill(f.host, LAYER, slot, &err), err);
        }
        check_outputs(&f, MANY);
        close_model(&f);
    }
}

static void test_tiers_change_no_bit(void **state)
{
    (void)state;
    static float first[2][MANY][USED][WIDTH];
    for (size_t i = 0; i < RQ_COUNT(TIERS); i++) {
        fixture f;
        open_model(&f, DEMO_MODEL, TIERS[i], false);
        for (int large = 0; large < 2; large++) {
            assert_ok(run(&f, LAYER, large ? MANY : FEW), err);
            if (!i)
                memcpy(first[large], output, sizeof output);
            assert_memory_equal(first[large], output, sizeof output);
        }
        assert_ok(run(&f, LAYER, 1), err);
        assert_memory_equal(first[0][0], output[0], sizeof output[0]);
        close_model(&f);
    }
}

static void test_copies_lie_in_whole_pages_layer_after_layer(void **state)
{
    (void)state;
    fixture f;
    open_model(&f, DEMO_MODEL, TIERS[3], true);
    const rq_mapping all = rq_host_experts_memory(f.host);
    assert_int_equal(all.size, rq_host_copies_bytes(f.network, ON_HOST, 8));
    const uint8_t *next = all.data;
    for (int layer = 0; layer < f.placement.layer_count; layer++) {
        const rq_mapping own = rq_host_layer_memory(f.host, layer);
        assert_ptr_equal(own.data, next);
        assert_int_equal(own.size % getpagesize(), 0);
        next += own.size;
        for (int slot = RESIDENT; slot < EXPERTS; slot++) {
            const uintptr_t at = (uintptr_t)rq_host_expert(f.host, layer, slot)->down.scales;
            assert_int_equal(rq_host_tier_of(f.host, layer, slot),
                             slot < 4 ? RQ_TIER_COPY : RQ_TIER_DISK);
            assert_int_equal(at - (uintptr_t)own.data < own.size, slot < 4);
        }
    }
    assert_ptr_equal(next, all.data + all.size);
    close_model(&f);
}

enum { READ_BYTES = 128 << 10, HOST_SLOTS = EXPERTS - RESIDENT };

typedef struct {
    const fixture *f;
    bool same[HOST_SLOTS * RQ_EXPERT_MATRICES];
} reading;

static bool reads_as_filed(uint8_t *buffer, const fixture *f, int layer, int slot,
                           rq_weight_role role)
{
    const rq_tensor *filed =
        rq_network_weight(f->network, layer, role, f->placement.layers[layer].expert_in[slot]);
    const size_t codes = filed->rows * rq_tensor_row_bytes(filed),
                 scales = rq_tensor_scale_bytes(filed);
    rq_tensor got;
    return rq_host_matrix_read(&got, buffer, f->host, layer, slot, role, NULL) == RQ_OK &&
           got.data >= buffer && got.scales >= got.data + codes &&
           got.scales + scales <= buffer + rq_host_matrix_read_bytes(f->network) &&
           memcmp(got.data, filed->data, codes) == 0 &&
           memcmp(got.scales, filed->scales, scales) == 0;
}

static void read_one(void *context, size_t item, int worker)
{
    static _Alignas(4096) uint8_t buffers[3][READ_BYTES];
    reading *r = context;
    r->same[item] =
        reads_as_filed(buffers[worker], r->f, LAYER, RESIDENT + (int)item / RQ_EXPERT_MATRICES,
                       RQ_W_EXPERT_GATE + item % RQ_EXPERT_MATRICES);
}

static void test_threads_read_matrices_of_every_tier(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(TIERS); i++) {
        fixture f;
        open_model(&f, DEMO_MODEL, TIERS[i], true);
        assert_true(rq_host_matrix_read_bytes(f.network) <= READ_BYTES);
        rq_host_experts_expect(f.host, LAYER, (const int32_t[]){0, 3, -1, 5}, 4);
        reading r = {.f = &f};
        rq_pool_for(f.pool, RQ_COUNT(r.same), read_one, &r);
        for (size_t m = 0; m < RQ_COUNT(r.same); m++)
            assert_true(r.same[m]);
        close_model(&f);
    }
}

typedef struct {
    const fixture *f;
    atomic_int calls, wrong;
} staging;

static void stage_one(void *context)
{
    _Alignas(4096) uint8_t buffer[READ_BYTES];
    staging *s = context;
    const int item = s->calls++;
    s->wrong += !reads_as_filed(buffer, s->f, LAYER, RESIDENT + item % HOST_SLOTS,
                                RQ_W_EXPERT_GATE + item % RQ_EXPERT_MATRICES);
}

static void test_a_chore_reads_every_tier_while_experts_are_computed(void **state)
{
    (void)state;
    for (size_t i = 0; i < RQ_COUNT(TIERS); i++) {
        fixture f;
        open_model(&f, DEMO_MODEL, TIERS[i], true);
        staging s = {.f = &f};
        rq_host_experts_set_chore(f.host, stage_one, &s);
        check_outputs(&f, MANY);
        const int calls = s.calls;
        assert_true(calls >= HOST_SLOTS);
        assert_int_equal(s.wrong, 0);

        rq_host_experts_set_chore(f.host, NULL, NULL);
        check_outputs(&f, FEW);
        assert_int_equal(s.calls, calls);
        close_model(&f);
    }
}

static size_t expert_bytes(const fixture *f)
{
    return 3 * rq_tensor_bytes(&f->network->layers[LAYER].experts->gate);
}

/* Nothing is guessed from the last layer. */
static void test_only_what_is_picked_is_read_and_only_once(void **state)
{
    (void)state;
    fixture f;
    open_model(&f, DEMO_MODEL, (rq_expert_options){ON_HOST, .on_disk = true, .cache_bytes = AMPLE},
               true);
    assert_int_equal(rq_host_disk_bytes(f.host), 0);
    rq_host_experts_expect(f.host, LAYERS - 1, (const int32_t[]){3}, 1);
    for (int i = 0; i < 2; i++) {
        assert_ok(run(&f, LAYERS - 1, 3), err);
        assert_int_equal(rq_host_disk_bytes(f.host), 3 * expert_bytes(&f));
    }
    close_model(&f);
}

static void test_busy_experts_move_from_disk_into_ram(void **state)
{
    (void)state;
    fixture f;
    open_model(&f, DEMO_MODEL, TIERS[3], true);
    uint32_t counts[LAYERS][EXPERTS] = {[LAYER] = {900, 900, 500, 1, 2, 400}};
    bool changed[LAYERS] = {false};
    rq_placement_count(&f.placement, counts[0], 1);
    assert_ok(rq_host_experts_rebalance(f.host, 0, changed, &err), err);
    assert_int_equal(rq_host_moves(f.host), 0);
    assert_ok(rq_host_experts_rebalance(f.host, INFINITY, changed, &err), err);
    assert_int_equal(rq_host_moves(f.host), 1);
    assert_memory_equal(changed, ((bool[]){false, true, false, false}), sizeof changed);
    assert_int_equal(f.placement.layers[LAYER].slot_of[5], 3);
    assert_int_equal(f.placement.layers[LAYER].slot_of[3], 5);
    check_outputs(&f, FEW);
    close_model(&f);
}

/* Shares that do not divide among the layers, with every slot read after each of many moves. */
static void test_any_shares_keep_their_bytes_as_experts_move(void **state)
{
    (void)state;
    static _Alignas(4096) uint8_t buffer[READ_BYTES];
    for (uint64_t seed = 0; seed < 12; seed++) {
        const int on_host = 1 + (int)(rq_mix64(seed) % ((uint64_t)LAYERS * EXPERTS));
        fixture f;
        open_model(&f, DEMO_MODEL,
                   (rq_expert_options){on_host, (int)(rq_mix64(~seed) % (on_host + 1)),
                                       .on_disk = seed % 2},
                   true);
        for (uint64_t turn = 0; turn < 3; turn++) {
            uint32_t counts[LAYERS * EXPERTS];
            for (size_t i = 0; i < RQ_COUNT(counts); i++)
                counts[i] = rq_mix64(seed << 16 | turn << 8 | i) % 3 ? 0 : 1000 << turn;
            rq_placement_count(&f.placement, counts, 1);
            for (rq_swap swap; rq_placement_suggest(&swap, &f.placement);) {
                rq_placement_swap(&f.placement, swap);
                assert_ok(rq_host_experts_refill(f.host, swap.layer, swap.host_slot, &err), err);
            }
            assert_ok(rq_host_experts_rebalance(f.host, INFINITY, NULL, &err), err);
            for (int i = 0; i < LAYERS * EXPERTS; i++) {
                const int layer = i / EXPERTS, slot = i % EXPERTS;
                const rq_slot_map *map = &f.placement.layers[layer];
                if (slot >= map->resident)
                    assert_true(reads_as_filed(buffer, &f, layer, slot,
                                               RQ_W_EXPERT_GATE + (i + turn) % RQ_EXPERT_MATRICES));
            }
        }
        close_model(&f);
    }
}

static rq_path own_file(void)
{
    const rq_path path = scratch_path("own model.gguf");
    const rq_synthetic_spec spec = {"tiny:q2", .layers = LAYERS, .experts = EXPERTS, .threads = 1};
    assert_ok(rq_synthetic_write(path.text, &spec, (rq_progress){0}, &err), err);
    return path;
}

static rq_status read_last(const fixture *f)
{
    static _Alignas(4096) uint8_t buffer[4 * READ_BYTES];
    rq_tensor got;
    assert_true(rq_host_matrix_read_bytes(f->network) <= sizeof buffer);
    return rq_host_matrix_read(&got, buffer, f->host, LAYER, EXPERTS - 1, RQ_W_EXPERT_UP, &err);
}

static void test_a_file_that_is_cut_short_fails_all_that_follows(void **state)
{
    (void)state;
    for (int by_refill = 0; by_refill < 2; by_refill++) {
        fixture f;
        const rq_path path = own_file();
        open_model(&f, path.text, TIERS[3], true);
        assert_ok(read_last(&f), err);
        assert_int_equal(truncate(path.text, 100), 0);
        assert_refused(by_refill ? rq_host_experts_refill(f.host, LAYER, RESIDENT, &err)
                                 : read_last(&f),
                       &err, RQ_ERR_IO, "own model.gguf was changed");
        assert_refused(run(&f, LAYER, 1), &err, RQ_ERR_IO, "was changed");
        close_model(&f);
    }
}

/* With another file under its name, it can only be read through the descriptor that maps it. To
 * make that write-only stands in for a disk that fails. */
static void test_a_replaced_file_is_read_until_its_disk_fails(void **state)
{
    (void)state;
    static _Alignas(4096) uint8_t buffer[4 * READ_BYTES];
    fixture f;
    const rq_path path = own_file();
    assert_ok(rq_model_open(&f.model, path.text, &err), err);
    const int unreadable = open(path.text, O_WRONLY | O_CLOEXEC);
    assert_ok(rq_file_write(path.text, "other", 5, &err), err);
    open_host(&f, TIERS[3], true);
    assert_ok(rq_host_experts_refill(f.host, LAYER, RESIDENT, &err), err);
    const rq_tensor *filed = &f.network->layers[LAYER].experts[EXPERTS - 1].up;
    rq_tensor got;
    assert_ok(rq_host_matrix_read(&got, buffer, f.host, LAYER, EXPERTS - 1, RQ_W_EXPERT_UP, &err),
              err);
    assert_memory_equal(got.data, filed->data, rq_tensor_bytes(filed));

    assert_true(dup2(unreadable, rq_watch_locate(filed->data).fd) >= 0);
    close(unreadable);
    assert_refused(run(&f, LAYER, FEW), &err, RQ_ERR_IO, "cannot read an expert from");
    close_model(&f);
}

/* As bits, the layer's experts that are cached or on their way. */
static int requested(const fixture *f, int layer)
{
    int bits = 0;
    for (int id = 0; id < EXPERTS; id++) {
        rq_cached_expert *held = rq_expert_cache_hold(f->host->cache, layer, id, RQ_HOLD_IF_THERE);
        if (held)
            rq_expert_cache_release(f->host->cache, held, true);
        bits |= (held != NULL) << id;
    }
    return bits;
}

static const rq_expert_options ALL_ON_DISK = {LAYERS * EXPERTS, .on_disk = true,
                                              .cache_bytes = AMPLE};

static void test_a_hashed_layer_is_read_ahead_from_the_tokens(void **state)
{
    (void)state;
    fixture f;
    open_model(&f, DEMO_MODEL, ALL_ON_DISK, true);
    const rq_tensor *routes = rq_network_weight(f.network, 0, RQ_W_HASH_ROUTES, 0);
    rq_host_experts_expect_tokens(f.host, (const int32_t[]){77}, 1);
    assert_int_equal(requested(&f, 0),
                     1 << rq_tensor_integer(routes, 77, 0) | 1 << rq_tensor_integer(routes, 77, 1));
    assert_int_equal(requested(&f, LAYERS - 1), 0);
    close_model(&f);
}

/* For the first row of the input. */
static void route(int32_t *best, const fixture *f, int layer)
{
    float scores[EXPERTS];
    rq_tensor_row(scores, rq_network_weight(f->network, layer, RQ_W_ROUTER_BIAS, 0), 0);
    for (int id = 0; id < EXPERTS; id++)
        scores[id] += rq_expert_score(
            dot_row(rq_network_weight(f->network, layer, RQ_W_ROUTER, 0), id, input[0]));
    rq_pick_best(best, scores, EXPERTS, USED);
}

static void test_the_next_router_is_followed_only_while_it_is_right(void **state)
{
    (void)state;
    enum { NEXT = LAYERS - 1 };
    for (int misled = 0; misled < 2; misled++) {
        fixture f;
        int32_t best[USED];
        open_model(&f, DEMO_MODEL, ALL_ON_DISK, true);
        for (int step = 0; misled && step < 20; step++) { /* only first choices come true */
            rq_layer_guesses *guesses = &f.host->layers[NEXT].guesses;
            guesses->ranks[0] = 1;
            guesses->ranks[1] = 2;
            rq_judge_guesses(guesses, (const bool[EXPERTS]){true}, EXPERTS);
        }
        assert_ok(run(&f, NEXT - 1, 1), err);
        route(best, &f, NEXT);
        assert_int_equal(requested(&f, NEXT), 1 << best[0] | !misled << best[1]);
        close_model(&f);
    }
}

static void test_a_prompt_reads_ahead_what_the_counts_make_likely(void **state)
{
    (void)state;
    fixture f;
    open_model(&f, DEMO_MODEL, ALL_ON_DISK, true);
    const uint32_t counts[LAYERS][EXPERTS] = {[LAYERS - 1] = {5000, 0, 100, 2, 5000}};
    rq_placement_count(&f.placement, counts[0], 1);
    assert_ok(run(&f, LAYERS - 2, MANY), err);
    assert_int_equal(requested(&f, LAYERS - 1), 1 << 0 | 1 << 2 | 1 << 4);
    close_model(&f);
}

typedef struct {
    const rq_network *network;
    rq_expert_cache *cache;
    bool sound[60];
} crowd;

/* Random hints and needs, from several threads at once. */
static void use_cache(void *context, size_t item, int worker)
{
    (void)worker;
    crowd *c = context;
    const uint64_t dice = rq_mix64(item);
    rq_waves waves = {c->cache, (int)(dice % LAYERS), .wanted_again = dice >> 8 & 1};
    for (int id = 0; id < EXPERTS; id++) {
        if (dice >> (16 + id) & 1)
            waves.ids[waves.count++] = id;
        if (dice >> (32 + id) & 1)
            rq_expert_cache_expect(c->cache, (int)(dice / LAYERS % LAYERS), id);
    }
    rq_expert got[EXPERTS];
    int seen = 0;
    bool sound = true;
    for (rq_waves_begin(&waves); sound && waves.end < waves.count;) {
        sound = rq_waves_next(&waves, got, true, NULL) == RQ_OK;
        for (int i = waves.first; sound && i < waves.end; i++) {
            const rq_tensor *filed = &c->network->layers[waves.layer].experts[waves.ids[i]].down;
            sound = memcmp(got[waves.ids[i]].down.data, filed->data,
                           filed->rows * rq_tensor_row_bytes(filed)) == 0;
            seen |= 1 << waves.ids[i];
        }
    }
    rq_waves_end(&waves);
    c->sound[item] = sound && seen == (int)((dice >> 16) % (1 << EXPERTS));
}

static void test_a_cache_of_any_size_serves_a_crowd(void **state)
{
    (void)state;
    fixture f;
    rq_expert_files *files;
    open_model(&f, DEMO_MODEL, TIERS[1], true);
    assert_ok(rq_expert_files_open(&files, f.network, &err), err);
    for (size_t experts = 0; experts < 30; experts = 3 * experts + 3) {
        crowd c = {.network = f.network};
        assert_ok(
            rq_expert_cache_open(&c.cache, f.network, files, experts * expert_bytes(&f), &err),
            err);
        rq_pool_for(f.pool, RQ_COUNT(c.sound), use_cache, &c);
        for (size_t i = 0; i < RQ_COUNT(c.sound); i++)
            assert_true(c.sound[i]);
        rq_expert_cache_close(c.cache);
    }
    rq_expert_files_close(files);
    close_model(&f);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_every_tier_before_and_after_a_swap),
        cmocka_unit_test(test_tiers_change_no_bit),
        cmocka_unit_test(test_copies_lie_in_whole_pages_layer_after_layer),
        cmocka_unit_test(test_threads_read_matrices_of_every_tier),
        cmocka_unit_test(test_a_chore_reads_every_tier_while_experts_are_computed),
        cmocka_unit_test(test_only_what_is_picked_is_read_and_only_once),
        cmocka_unit_test(test_busy_experts_move_from_disk_into_ram),
        cmocka_unit_test(test_any_shares_keep_their_bytes_as_experts_move),
        cmocka_unit_test(test_a_file_that_is_cut_short_fails_all_that_follows),
        cmocka_unit_test(test_a_replaced_file_is_read_until_its_disk_fails),
        cmocka_unit_test(test_a_hashed_layer_is_read_ahead_from_the_tokens),
        cmocka_unit_test(test_the_next_router_is_followed_only_while_it_is_right),
        cmocka_unit_test(test_a_prompt_reads_ahead_what_the_counts_make_likely),
        cmocka_unit_test(test_a_cache_of_any_size_serves_a_crowd),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
