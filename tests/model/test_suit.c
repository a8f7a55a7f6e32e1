/* Which published file is suggested, on the machines of docs/getting-started.md and some others. */
#include "support/testing.h"

#include <string.h>

#include "model/memory/suit.h"

static void each_machine_gets_a_file_that_suits_it(void **state)
{
    (void)state;
    static const struct {
        size_t gpu, host; /* GiB that are free */
        bool unified;
        rq_fit fit;
        const char *file, *larger;
    } MACHINES[] = {
        {23, 120, false, RQ_FITS_GPU_AND_HOST, "imatrix", NULL},
        {23, 150, false, RQ_FITS_GPU_AND_HOST, "imatrix", "MXFP4"},
        {23, 60, false, RQ_FITS_NOWHERE, "imatrix", NULL},
        {7, 120, false, RQ_FITS_CPU, "imatrix", NULL},
        {7, 83, false, RQ_FITS_NOWHERE, "imatrix", NULL},
        {94, 28, false, RQ_FITS_GPU, "imatrix", NULL},
        {139, 120, false, RQ_FITS_GPU, "imatrix", "V4.1"},
        {178, 0, false, RQ_FITS_GPU, "MXFP4", NULL},
        {280, 500, false, RQ_FITS_GPU, "V4.1", NULL},
        {115, 115, true, RQ_FITS_GPU, "imatrix", NULL},
        {0, 90, false, RQ_FITS_CPU, "imatrix", NULL},
        {0, 500, false, RQ_FITS_CPU, "imatrix", "V4.1"},
        {0, 14, false, RQ_FITS_NOWHERE, "imatrix", NULL},
    };
    for (size_t i = 0; i < RQ_COUNT(MACHINES); i++) {
        const size_t gpu = MACHINES[i].gpu << 30, host = MACHINES[i].host << 30;
        const rq_suggestion got =
            rq_suggest_file(&(rq_device){.is_host = !gpu, .shares_experts = gpu},
                            &(rq_device_info){.free_bytes = gpu ? gpu : host,
                                              .host_bytes = gpu ? host : 0,
                                              .unified = MACHINES[i].unified});
        const char *larger = MACHINES[i].larger;
        if (got.fit != MACHINES[i].fit || !strstr(got.file->name, MACHINES[i].file) ||
            !got.larger != !larger || (larger && !strstr(got.larger->name, larger)))
            fail_msg("machine %zu got %s, which fits as %d", i, got.file->name, got.fit);
    }
}

static void a_gpu_that_holds_all_or_nothing_is_offered_no_split(void **state)
{
    (void)state;
    const rq_device device = {.shares_experts = false};
    rq_device_info info = {.free_bytes = (size_t)139 << 30, .host_bytes = (size_t)500 << 30};
    const rq_suggestion roomy = rq_suggest_file(&device, &info);
    assert_int_equal(roomy.fit, RQ_FITS_GPU);
    assert_null(roomy.larger);
    info.free_bytes = (size_t)23 << 30;
    assert_int_equal(rq_suggest_file(&device, &info).fit, RQ_FITS_CPU);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_machine_gets_a_file_that_suits_it),
        cmocka_unit_test(a_gpu_that_holds_all_or_nothing_is_offered_no_split)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
