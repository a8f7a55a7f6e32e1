#include "cli/environment.h"

#include <stdlib.h>
#include <string.h>

rq_path cli_setting(const char *variable, rq_path fallback)
{
    const char *value = getenv(variable);
    const char *home = getenv("HOME");
    if (!value || !value[0])
        return fallback;
    return home && strncmp(value, "~/", 2) == 0 ? rq_path_format("%s%s", home, value + 1)
                                                : rq_path_format("%s", value);
}

rq_path cli_cache_folder(void)
{
    const rq_path user = cli_setting("HOME", rq_path_format("."));
    return cli_setting("XDG_CACHE_HOME", rq_path_format("%s/.cache", user.text));
}

rq_path cli_own_cache_folder(void)
{
    return rq_path_format("%s/rorqual", cli_cache_folder().text);
}
