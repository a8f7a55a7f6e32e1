/* What `run` and `chat` share: their options, and showing a reply as it is written. */
#ifndef RQ_CLI_SESSION_H
#define RQ_CLI_SESSION_H

#include "cli/setup.h"
#include "engine/generate.h"

typedef struct {
    cli_model_options model;
    const char *system, *effort, *revision;
    rq_chat chat;             /* all but the messages */
    rq_generation generation; /* its limit and its sampling */
    rq_engine *engine;
} cli_session;

/* Sets the defaults, too. */
void cli_add_session_options(cli_parser *parser, cli_session *session);

/* Loads the model, for the caller to close. From then on Ctrl-C does not end the program: it stops
 * a reply, or makes a read fail with EINTR. */
rq_status cli_session_start(cli_session *session, rq_error *err);

/* Writes the answer to standard output, and to `answer` unless that is NULL; reasoning and times go
 * to standard error. With no messages, it continues session->generation.text. */
rq_status cli_session_reply(rq_finish *finish, rq_buffer *answer, const cli_session *session,
                            const rq_message *messages, size_t count, rq_error *err);

#endif
