/* A GPU with experts on the host must agree with one that has them all, whichever way they go. The
 * demo model's are too small ever to be worth the bus, so this takes one layer at its real size. */
#include <math.h>

#include "support/driver.h"
#include "support/testing.h"
#include "synth/synthetic.h"

enum { EXPERTS = 160, ON_HOST = 150, LONGEST = 1100, STREAMS = 24, COMPARED = 64, VOCAB = 129280 };

/* The CPU rounds an expert's inputs to 8 bits, which the logits feel as 5e-3. One wrong expert of a
 * row's six gives 0.1 or more. */
static const double MOST_ERROR = 2e-2;

static int32_t tokens[LONGEST + STREAMS];

static driver open_with(const rq_network *network, rq_expert_options experts)
{
    return driver_open(
        "cuda", network,
        (rq_backend_options){
            .max_rows = LONGEST, .context = LONGEST, .tails = STREAMS, .experts = experts});
}

/* Of the last rows, as many as one call gives. */
static void step(const driver *d, float *logits, int streams, int rows)
{
    feed feeds[STREAMS];
    int32_t last[COMPARED];
    const int all = streams * rows, count = RQ_MIN(all, COMPARED);
    for (int i = 0; i < streams; i++)
        feeds[i] = (feed){i, tokens + i, 0, rows};
    for (int i = 0; i < count; i++)
        last[i] = all - count + i;
    driver_step(d, NULL, feeds, streams);
    d->be->ops->head(d->be, last, count);
    rq_error err;
    assert_ok(d->be->ops->logits(d->be, logits, 0, count, &err), err);
}

static double worst_error(const float *got, const float *want, int rows)
{
    double worst = 0;
    for (size_t row = 0; row < (size_t)rows; row++) {
        double error = 0, size = 0;
        for (size_t i = row * VOCAB; i < (row + 1) * VOCAB; i++) {
            error += ((double)got[i] - want[i]) * ((double)got[i] - want[i]);
            size += (double)want[i] * want[i];
        }
        assert_true(sqrt(error / size) <= MOST_ERROR);
        worst = fmax(worst, sqrt(error / size));
    }
    return worst;
}

/* Decode steps, prompts that are shared out, and one whose experts cross whole. */
static void check_batches(const driver *whole, const rq_network *network, rq_expert_options experts)
{
    static const int batches[][2] = {{1, 1},   {1, 6},       {STREAMS, 1}, {1, 30},
                                     {2, 100}, {1, LONGEST}, {1, 2}};
    static float got[COMPARED * VOCAB], want[COMPARED * VOCAB];
    driver d = open_with(network, experts);
    uint64_t decode_crossings = 0;
    double worst = 0;
    for (size_t i = 0; i < RQ_COUNT(batches); i++) {
        const int streams = batches[i][0], rows = batches[i][1];
        step(whole, want, streams, rows);
        step(&d, got, streams, rows);
        worst = fmax(worst, worst_error(got, want, RQ_MIN(streams * rows, COMPARED)));
        if (i < 3)
            decode_crossings = d.be->ops->traffic(d.be).crossings;
    }
    const rq_host_traffic traffic = d.be->ops->traffic(d.be);
    print_message("worst error %.1e; %d picks on the CPU, %d crossings\n", worst,
                  (int)traffic.host_picks, (int)traffic.crossings);
    assert_true(traffic.host_picks > 0 && traffic.crossings > decode_crossings);
    assert_int_equal(decode_crossings > 0, !experts.fixed && !experts.unpinned);
    driver_close(&d);
}

static void check_model(void **state)
{
    const rq_device *device;
    rq_device_info info;
    rq_error err;
    if (rq_device_find(&device, &info, "cuda", &err) != RQ_OK)
        skip();
    rq_model *model;
    const rq_synthetic_spec spec = {*state, 1, EXPERTS, .overlap_experts = true};
    assert_ok(rq_synthetic_open(&model, &spec, &err), err);
    const rq_network *network = rq_model_network(model);
    for (size_t i = 0; i < RQ_COUNT(tokens); i++)
        tokens[i] = (int32_t)(rq_mix64(i) % VOCAB);

    driver whole = open_with(network, (rq_expert_options){0});
    check_batches(&whole, network, (rq_expert_options){ON_HOST, .copied = ON_HOST});
    check_batches(&whole, network, (rq_expert_options){ON_HOST, .copied = ON_HOST / 2});
    check_batches(&whole, network, (rq_expert_options){ON_HOST, .copied = ON_HOST, .fixed = true});
    check_batches(&whole, network, (rq_expert_options){ON_HOST, .unpinned = true});
    driver_close(&whole);
    rq_model_close(model);
}

#define MODEL(name)                                                                                \
    {                                                                                              \
        name, check_model, NULL, NULL, name                                                        \
    }

int main(int argc, char **argv)
{
    if (argc > 1)
        cmocka_set_test_filter(argv[1]);
    const struct CMUnitTest tests[] = {MODEL("flash:q2"), MODEL("flash:mxfp4"),
                                       MODEL("flash:mixed"), MODEL("v41:official")};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
