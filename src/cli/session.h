/* What `run` and `chat` share: their options, and showing a reply as it is written. */
#ifndef RQ_CLI_SESSION_H
#define RQ_CLI_SESSION_H

#include "cli/setup.h"

typedef struct {
    cli_model_options model;
    const char *system, *effort, *revision;
    rq_chat chat;             /* the command keeps its messages up to date */
    rq_generation generation; /* of `chat`, unless the command gives it a text instead */
    rq_engine *engine;
} cli_session;

/* Sets the defaults, too. */
void cli_add_session_options(cli_parser *parser, cli_session *session);

/* Loads the model, for the caller to close. From then on Ctrl-C stops a reply, or makes a read fail
 * with EINTR. If there is to be `one_reply`, its prompt is checked first, and a second Ctrl-C ends
 * the program. */
rq_status cli_session_start(cli_session *session, bool one_reply, rq_error *err);

/* Writes the answer to standard output, and to `answer` unless that is NULL; reasoning and times go
 * to standard error. */
rq_status cli_session_reply(rq_finish *finish, rq_buffer *answer, const cli_session *session,
                            rq_error *err);

#endif
