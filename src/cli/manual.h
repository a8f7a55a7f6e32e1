/* The man page, made from the commands' tables of options. */
#ifndef RQ_CLI_MANUAL_H
#define RQ_CLI_MANUAL_H

#include <stddef.h>

#include "cli/commands.h"

void cli_print_manual(const cli_command_entry *commands, size_t count);

#endif
