/* The subcommands, one file each; main.c lists them. */
#ifndef RQ_CLI_COMMANDS_H
#define RQ_CLI_COMMANDS_H

#include "base/error.h"

/* argv[0] is the command's name. If it fails, main() prints the message and exits with 2 for
 * RQ_ERR_ARGUMENT, 130 for RQ_ERR_CANCELLED and 1 for anything else. */
typedef rq_status cli_command(int argc, char **argv, rq_error *err);

typedef struct {
    const char *name;
    cli_command *run;
    const char *summary;
} cli_command_entry;

cli_command cli_run;
cli_command cli_chat;
cli_command cli_serve;
cli_command cli_score;
cli_command cli_bench;
cli_command cli_check;
cli_command cli_info;
cli_command cli_tokenize;
cli_command cli_convert;
cli_command cli_imatrix;
cli_command cli_pull;
cli_command cli_list;
cli_command cli_rm;
cli_command cli_synth;
cli_command cli_worker;

#endif
