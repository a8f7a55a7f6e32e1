/* Engram's reader gives the rows that the spec names, however they reach it. */
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "backend/engram/reader.h"
#include "backend/engram/row_cache.h"
#include "backend/engram/table.h"
#include "format/numbers.h"
#include "support/scratch.h"
#include "support/testing.h"

enum { VOCAB = 50, HEADS = 2, LOOKUPS = 3 * HEADS, PART = 401, ROWS = PART * LOOKUPS };
enum { LAYERS = 3, MAX_ROWS = 200, TEXT = 1000, SKEW = 3, SMALL_CACHE = 1 };

static rq_layer layers[LAYERS];
static int32_t classes[VOCAB], text[TEXT];
static rq_network network = {.shape = {.vocab = VOCAB, .engram_heads = HEADS},
                             .layers = layers,
                             .layer_count = LAYERS,
                             .token_classes = classes,
                             .padding_class = 7};
static rq_mapping file;
static rq_path path;
static rq_error err;
static float got[MAX_ROWS][LOOKUPS][RQ_ENGRAM_DIM];

/* Layers 0 and 2 get tables, at odd places in one file. No byte makes a NaN of any type. Each
 * test unmaps it itself, since cmocka replaces the handler of SIGBUS between them. */
static void make_tables(rq_type type)
{
    rq_tensor table = {type, ROWS, RQ_ENGRAM_DIM, .scale_tile = 32, .row_scales = true};
    const size_t bytes = rq_tensor_bytes(&table), size = SKEW + 2 * bytes;
    uint8_t *data = malloc(size);
    for (size_t i = 0; i < size; i++)
        data[i] = rq_mix64(i) % 0x78;
    path = scratch_file("tables", data, size);
    free(data);
    assert_ok(rq_file_map(&file, path.text, &err), err);
    for (int layer = 0; layer < LAYERS; layer += 2) {
        table.data = file.data + SKEW + layer / 2 * bytes;
        table.scales = type == RQ_FP8 ? table.data + ROWS * RQ_ENGRAM_DIM : NULL;
        layers[layer].weights[RQ_W_ENGRAM_TABLE] = table;
        layers[layer].plan = (rq_layer_plan){
            .layer = layer, .engram = {ROWS, {1001 + layer, 77777, 1234567, 987654321}, {0}}};
        for (int i = 0; i < LOOKUPS; i++)
            layers[layer].plan.engram.part_rows[i] = PART - i;
    }
}

static int set_up(void **state)
{
    (void)state;
    for (int i = 0; i < VOCAB; i++)
        classes[i] = i / 2;
    for (int i = 0; i < TEXT; i++)
        text[i] = (int32_t)(rq_mix64(i) % VOCAB);
    return 0;
}

static rq_engram_reader *open_reader(size_t cache)
{
    rq_engram_reader *reader;
    const rq_backend_options options = {.threads = 2, .max_rows = MAX_ROWS, .engram_cache = cache};
    assert_ok(rq_engram_open(&reader, &network, &options, &err), err);
    return reader;
}

/* Two stretches of the text. */
typedef struct {
    rq_batch batch;
    rq_span spans[2];
    int32_t tokens[MAX_ROWS];
    int positions[MAX_ROWS];
} stretches;

static const rq_batch *pick(stretches *out, uint64_t seed)
{
    out->batch = (rq_batch){out->tokens, 0, out->spans, 2};
    for (int s = 0; s < 2; s++) {
        const uint64_t r = rq_mix64(2 * seed + s);
        const int position = (int)((r >> 8) % (r & 1 ? 5 : TEXT - MAX_ROWS));
        const int rows = 1 + (int)((r >> 32) % (seed & 1 ? 4 : MAX_ROWS / 2));
        out->spans[s] = (rq_span){.position = position, .rows = rows, .earlier = text + position};
        for (int i = 0; i < rows; i++) {
            out->positions[out->batch.rows] = position + i;
            out->tokens[out->batch.rows++] = text[position + i];
        }
    }
    return &out->batch;
}

static void wanted_row(float *out, int layer, int position, int lookup)
{
    const rq_engram_plan *plan = &layers[layer].plan.engram;
    uint64_t hash = 0;
    for (int back = 0; back <= 1 + lookup / HEADS; back++)
        hash ^= plan->multipliers[back] * (back > position ? 7 : text[position - back] / 2);
    int row = (int)(hash % plan->part_rows[lookup]);
    for (int before = 0; before < lookup; before++)
        row += plan->part_rows[before];
    rq_tensor_row(out, &layers[layer].weights[RQ_W_ENGRAM_TABLE], row);
}

static void gather_and_compare(rq_engram_reader *reader, uint64_t seed)
{
    stretches s;
    const int layer = seed & 2;
    const rq_type type = seed & 4 ? RQ_BF16 : RQ_F32;
    assert_ok(rq_engram_gather(got, type, reader, layer, pick(&s, seed), &err), err);
    for (int item = 0; item < s.batch.rows * LOOKUPS; item++) {
        float wanted[RQ_ENGRAM_DIM];
        uint16_t narrow[RQ_ENGRAM_DIM];
        wanted_row(wanted, layer, s.positions[item / LOOKUPS], item % LOOKUPS);
        for (int i = 0; i < RQ_ENGRAM_DIM; i++)
            narrow[i] = rq_float_to_bf16(wanted[i]);
        const size_t size = type == RQ_F32 ? sizeof wanted : sizeof narrow;
        assert_int_equal(
            memcmp((uint8_t *)got + item * size, type == RQ_F32 ? (void *)wanted : narrow, size),
            0);
    }
}

/* Far more than it has room to remember. */
static void *keep_expecting(void *reader)
{
    stretches s;
    for (int seed = 0; seed < 100; seed++)
        rq_engram_expect(reader, pick(&s, seed));
    return NULL;
}

static void rows_of_any_type_in_place_or_through_a_cache(void **state)
{
    (void)state;
    static const rq_type TYPES[] = {RQ_FP8, RQ_IQ4_NL, RQ_Q6_K, RQ_F32};
    static const size_t CACHES[] = {0, SMALL_CACHE, 400 << 10};
    for (size_t t = 0; t < RQ_COUNT(TYPES); t++) {
        make_tables(TYPES[t]);
        for (size_t c = 0; c < RQ_COUNT(CACHES); c++) {
            rq_engram_reader *reader = open_reader(CACHES[c]);
            pthread_t other;
            assert_int_equal(pthread_create(&other, NULL, keep_expecting, reader), 0);
            for (int seed = 0; seed < 16; seed++)
                gather_and_compare(reader, seed);
            pthread_join(other, NULL);
            rq_engram_close(reader);
        }
        rq_file_unmap(&file);
    }
}

static void a_file_that_is_cut_short_is_an_error(void **state)
{
    (void)state;
    stretches s;
    for (size_t cache = 0; cache <= SMALL_CACHE; cache++) {
        make_tables(RQ_FP8);
        rq_engram_reader *reader = open_reader(cache);
        assert_int_equal(truncate(path.text, 1000), 0);
        rq_engram_expect(reader, pick(&s, 0));
        for (int seed = 0; seed < 2; seed++)
            assert_refused(rq_engram_gather(got, RQ_F32, reader, 2, pick(&s, seed), &err), &err,
                           RQ_ERR_IO, "tables was changed while in use");
        rq_engram_close(reader);
        rq_file_unmap(&file);
    }
}

/* The reader's descriptor becomes one that cannot be read from. */
static void a_failed_read_is_an_error_but_cached_rows_need_none(void **state)
{
    (void)state;
    stretches s;
    make_tables(RQ_FP8);
    rq_engram_reader *reader = open_reader(1 << 20);
    gather_and_compare(reader, 1);
    const int fd = rq_watch_locate(file.data).fd, sound = dup(fd),
              broken = open(path.text, O_WRONLY);
    assert_int_equal(dup2(broken, fd), fd);
    gather_and_compare(reader, 1);
    assert_refused(rq_engram_gather(got, RQ_F32, reader, 2, pick(&s, 2), &err), &err, RQ_ERR_IO,
                   "cannot read layer 2's Engram table from");
    assert_int_equal(dup2(sound, fd), fd);
    assert_int_equal(unlink(path.text), 0);
    gather_and_compare(reader, 2);
    close(sound);
    close(broken);
    rq_engram_close(reader);
    rq_file_unmap(&file);
}

/* It ends the program, so it is tried in another. */
static void forgetting_the_earlier_tokens_is_caught(void **state)
{
    (void)state;
    const pid_t child = fork();
    if (!child) {
        signal(SIGABRT, SIG_DFL);
        setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
        close(STDERR_FILENO);
        rq_ngram_at(&network, &(rq_span){.position = 9, .rows = 9}, text, 8);
        _exit(0);
    }
    int status;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_true(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

static void the_cache_keeps_the_latest_rows_within_its_bound(void **state)
{
    (void)state;
    enum { BYTES = 1 << 20, KEYS = 200000 };
    rq_row_cache *cache;
    assert_ok(rq_row_cache_open(&cache, BYTES, sizeof(uint64_t), &err), err);
    for (uint64_t key = 0; key < KEYS; key++)
        for (int twice = 0; twice < 2; twice++)
            rq_row_cache_put(cache, key, (const uint8_t *)&(uint64_t){~key});
    size_t held = 0;
    for (uint64_t key = 0, row; key < KEYS; key++) {
        const bool found = rq_row_cache_get((uint8_t *)&row, cache, key);
        assert_true(found ? row == ~key : key < KEYS - 20000);
        held += found;
    }
    assert_in_range(held, BYTES / 32, BYTES / 24);
    rq_row_cache_close(cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rows_of_any_type_in_place_or_through_a_cache),
        cmocka_unit_test(a_file_that_is_cut_short_is_an_error),
        cmocka_unit_test(a_failed_read_is_an_error_but_cached_rows_need_none),
        cmocka_unit_test(forgetting_the_earlier_tokens_is_caught),
        cmocka_unit_test(the_cache_keeps_the_latest_rows_within_its_bound),
    };
    return cmocka_run_group_tests(tests, set_up, NULL);
}
