/* Scripts that complete the command line in a shell, made from the commands' tables of options. */
#ifndef RQ_CLI_COMPLETION_H
#define RQ_CLI_COMPLETION_H

#include <stddef.h>

#include "cli/commands.h"

void cli_print_bash_completion(const cli_command_entry *commands, size_t count);
void cli_print_zsh_completion(const cli_command_entry *commands, size_t count);

#endif
