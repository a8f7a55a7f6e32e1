/* Places that the environment names. */
#ifndef RQ_CLI_ENVIRONMENT_H
#define RQ_CLI_ENVIRONMENT_H

#include "base/file.h"

/* The variable's value, with a leading ~/ expanded, or `fallback` if it is unset or empty. */
rq_path cli_setting(const char *variable, rq_path fallback);

/* The folder of the user's caches, and the program's own within it. */
rq_path cli_cache_folder(void);
rq_path cli_own_cache_folder(void);

#endif
