/* The CPU's side of running beside a GPU, against the experts' values in the file. */
#include <math.h>
#include <string.h>

#include "backend/offload/host_experts.h"
#include "model/model.h"
#include "support/testing.h"

enum { WIDTH = 256, USED = 2, ROWS = RQ_DECODE_ROWS, ON_HOST = 14, LAYER = 1 };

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

/* Each row picks one expert on the host, and one on the GPU, whose output must be left alone. */
static void check_outputs(rq_host_experts *host, const rq_network *network, const rq_slot_map *map)
{
    static float input[ROWS][WIDTH], output[ROWS][USED][WIDTH];
    const int slots = network->shape.experts - map->resident;
    int32_t picks[ROWS][USED];
    memset(output, 0, sizeof output);
    for (int row = 0; row < ROWS; row++) {
        for (int i = 0; i < WIDTH; i++)
            input[row][i] = (float)(rq_mix64(row * WIDTH + i) % 2001) / 1000 - 1;
        picks[row][row % USED] = map->expert_in[map->resident + row % slots];
        picks[row][1 - row % USED] = -1;
    }
    rq_error err;
    assert_ok(rq_host_experts_run(host, output[0][0], input[0], picks[0], ROWS, LAYER, true, &err),
              err);
    for (int row = 0; row < ROWS; row++) {
        assert_output(output[row][row % USED], &network->layers[LAYER], picks[row][row % USED],
                      input[row]);
        assert_true(output[row][1 - row % USED][0] == 0);
    }
}

static void check(bool copied)
{
    const rq_backend_options options = {
        .exact = true, .experts = {.on_host = ON_HOST, .copied = copied * ON_HOST}};
    rq_model *model;
    rq_pool *pool;
    rq_placement placement;
    rq_host_experts *host;
    rq_error err;
    assert_ok(rq_model_open(&model, DEMO_MODEL, &err), err);
    const rq_network *network = rq_model_network(model);
    assert_ok(rq_pool_open(&pool, 3, &err), err);
    assert_ok(rq_placement_init(&placement, network, ON_HOST, &err), err);
    assert_ok(rq_host_experts_open(&host, network, &placement, &options, pool, &err), err);
    rq_model_release_files(model);
    check_outputs(host, network, &placement.layers[LAYER]);

    const rq_swap swap = {LAYER, 0, network->shape.experts - 2};
    rq_placement_swap(&placement, swap);
    assert_ok(rq_host_experts_refill(host, LAYER, swap.host_slot, &err), err);
    rq_pool_rouse(pool);
    check_outputs(host, network, &placement.layers[LAYER]);

    const rq_mapping memory = rq_host_experts_memory(host);
    const uintptr_t at = (uintptr_t)rq_host_expert(host, LAYER, swap.host_slot)->down.scales;
    assert_int_equal(memory.size, copied ? rq_host_experts_bytes(network, ON_HOST) : 0);
    assert_int_equal(at - (uintptr_t)memory.data < memory.size, copied);
    rq_host_experts_close(host);
    rq_placement_free(&placement);
    rq_pool_close(pool);
    rq_model_close(model);
}

static void test_copies_before_and_after_a_swap(void **state)
{
    (void)state;
    check(true);
}

static void test_the_same_from_the_file(void **state)
{
    (void)state;
    check(false);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_copies_before_and_after_a_swap),
        cmocka_unit_test(test_the_same_from_the_file),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
