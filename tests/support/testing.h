/* What every C test includes. Tests run from the repository's root. */
#ifndef RQ_TESTS_TESTING_H
#define RQ_TESTS_TESTING_H

#include <setjmp.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdint.h>

#include <cmocka.h>

#include "base/common.h"
#include "base/error.h"

#define DEMO_MODEL "models/tiny-v4"
#define DEMO_V41 "models/tiny-v41"
#define DEMO_DSPARK "models/tiny-v4-dspark"

/* Fails the test with the error's own message unless `call`, which uses `err`, succeeds. */
#define assert_ok(call, err)                                                                       \
    do {                                                                                           \
        if ((call) != RQ_OK)                                                                       \
            fail_msg("%s", (err).message);                                                         \
    } while (0)

/* The path of a fixture that is kept outside the repository, under $RORQUAL_FIXTURES or else
 * ../shared/fixtures. Skips the test if it is absent. Valid until the next call. */
const char *outside_fixture(const char *name);

/* The GPU that tests take beside the CPU: $RORQUAL_GPU, or else "cuda". Vulkan must be asked for,
 * since its driver may be a slow one in software. */
const char *tested_gpu(void);

/* Runs `cases` with that state, each under the name PLACE_exact_NAME or PLACE_default_NAME. Returns
 * how many failed. */
int run_cases_in(const char *place, bool exact, void *state, const struct CMUnitTest *cases,
                 size_t count);

#endif
