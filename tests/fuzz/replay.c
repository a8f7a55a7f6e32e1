/* Stands in for libFuzzer: gives a fuzz target each file of a folder, as a test. */
#include "support/testing.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size);

/* The copy has the file's exact size, so that AddressSanitizer sees a read past its end. */
static void replay_file(const char *path)
{
    struct stat facts;
    assert_int_equal(stat(path, &facts), 0);
    const size_t size = (size_t)facts.st_size;
    uint8_t *data = malloc(RQ_MAX(size, 1));
    FILE *file = fopen(path, "rb");
    assert_true(data && file);
    assert_int_equal(fread(data, 1, size, file), size);
    fclose(file);
    print_message("%s\n", path);
    LLVMFuzzerTestOneInput(data, size);
    free(data);
}

static void kept_inputs_do_no_harm(void **state)
{
    char pattern[PATH_MAX];
    snprintf(pattern, sizeof pattern, "%s/*", (const char *)*state);
    glob_t inputs;
    if (glob(pattern, 0, NULL, &inputs) != 0)
        fail_msg("nothing matches %s; a fuzz target needs at least one kept input", pattern);
    for (size_t i = 0; i < inputs.gl_pathc; i++)
        replay_file(inputs.gl_pathv[i]);
    globfree(&inputs);
}

int main(int argc, char **argv)
{
    if (argc != 2) {
        fprintf(stderr, "usage: %s FOLDER\n", argv[0]);
        return 2;
    }
    const struct CMUnitTest tests[] = {cmocka_unit_test_prestate(kept_inputs_do_no_harm, argv[1])};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
