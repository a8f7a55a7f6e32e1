#include "support/scratch.h"

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "support/testing.h"

static rq_path folder;

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk)
{
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static void remove_folder(void)
{
    nftw(folder.text, remove_entry, 8, FTW_DEPTH | FTW_PHYS);
}

rq_path scratch_path(const char *name)
{
    if (!folder.text[0]) {
        folder = rq_path_format(P_tmpdir "/rorqual test XXXXXX");
        assert_non_null(mkdtemp(folder.text));
        atexit(remove_folder);
    }
    return rq_path_format("%s/%s", folder.text, name);
}

rq_path scratch_file(const char *name, const void *data, size_t size)
{
    const rq_path path = scratch_path(name);
    FILE *file = fopen(path.text, "wb");
    assert_non_null(file);
    assert_int_equal(fwrite(data, 1, size, file), size);
    assert_int_equal(fclose(file), 0);
    return path;
}

void assert_refused(rq_status status, const rq_error *err, rq_status expected, const char *words)
{
    assert_int_equal(status, expected);
    if (!strstr(err->message, words))
        fail_msg("'%s' is not in: %s", words, err->message);
}
