/* The released weights with --fp8: the experts, and the query and output projections. */
#include "backend/operations/common.h"

#include <string.h>

/* Between them, the prompts reach the loop for each length of bundle. */
static void check_fp8(const char *name, const int *rows, size_t count)
{
    needs_cuda();
    rq_model *model = synthetic(name, 1, 7);
    rq_backend_options options = options_for(false, 256, 1);
    options.fp8 = true;
    twins t;
    twins_open(&t, settings.device, rq_model_network(model), options);
    for (size_t i = 0; i < count; i++)
        CHECK(&t, (scope){0}, {0, rows[i]});
    report(&t, name);
    rq_model_close(model);
}

void test_products_in_fp8(void **state)
{
    (void)state;
    const int rows[] = {70, 80, 106, 122, 145};
    check_fp8("tiny:official", rows, RQ_COUNT(rows));
    check_fp8("tiny:mxfp4", rows, RQ_COUNT(rows));
}

/* Makes the first block of one matrix too large for FP8. F16 still holds it, and the rows that
 * give the matrix's usual size lie elsewhere. */
static void check_huge_block(rq_type type, rq_weight_role role, rq_status with_fp8)
{
    rq_model *model = synthetic("tiny:q2", 1, 7);
    retyped r;
    retype_layer(&r, rq_model_network(model), type);
    const rq_tensor *matrix = rq_network_weight(&r.network, 0, role, rq_is_routed(role) ? 5 : 0);
    *(uint8_t *)matrix->scales += type == RQ_FP4 ? 9 : 12;
    rq_backend_options options = options_for(false, 256, 1);
    rq_backend *be;
    rq_error err;
    assert_ok(settings.device->open(&be, &r.network, &options, &err), err);
    be->ops->close(be);
    options.fp8 = true;
    assert_int_equal(settings.device->open(&be, &r.network, &options, &err), with_fp8);
    if (with_fp8 == RQ_OK)
        be->ops->close(be);
    else
        assert_non_null(strstr(err.message, "without --fp8"));
    free_retyped(&r);
    rq_model_close(model);
}

/* Only Hopper multiplies in FP8, and only by some of the matrices. */
void test_fp8_refuses_a_huge_block(void **state)
{
    (void)state;
    if (!strstr(settings.info.details, "compute_90a"))
        skip();
    check_huge_block(RQ_FP4, RQ_W_EXPERT_DOWN, RQ_ERR_UNSUPPORTED);
    check_huge_block(RQ_FP8, RQ_W_Q_B, RQ_ERR_UNSUPPORTED);
    check_huge_block(RQ_FP8, RQ_W_EXPERT_DOWN, RQ_OK);
    check_huge_block(RQ_FP4, RQ_W_Q_B, RQ_OK);
}

void test_products_in_fp8_at_real_size(void **state)
{
    (void)state;
    needs_real();
    check_fp8("flash:official", (const int[]){70}, 1);
}
