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
