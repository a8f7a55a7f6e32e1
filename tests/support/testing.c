#include "support/testing.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

const char *outside_fixture(const char *name)
{
    static char path[PATH_MAX];
    const char *folder = getenv("RORQUAL_FIXTURES");
    snprintf(path, sizeof path, "%s/%s", folder ? folder : "../shared/fixtures", name);
    if (access(path, R_OK) != 0) {
        print_message("skipped: %s is absent\n", path);
        skip();
    }
    return path;
}

const char *tested_gpu(void)
{
    const char *named = getenv("RORQUAL_GPU");
    return named ? named : "cuda";
}

int run_cases_in(const char *place, bool exact, void *state, const struct CMUnitTest *cases,
                 size_t count)
{
    enum { MOST_CASES = 16, NAME_BYTES = 96 };
    char names[MOST_CASES][NAME_BYTES];
    struct CMUnitTest tests[MOST_CASES];
    for (size_t i = 0; i < count && i < MOST_CASES; i++) {
        snprintf(names[i], NAME_BYTES, "%s_%s_%s", place, exact ? "exact" : "default",
                 cases[i].name);
        tests[i] = (struct CMUnitTest){names[i], cases[i].test_func, NULL, NULL, state};
    }
    return count > MOST_CASES ? (int)count
                              : _cmocka_run_group_tests(place, tests, count, NULL, NULL);
}
