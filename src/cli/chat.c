/* `rorqual chat`: a conversation in the terminal. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/os.h"
#include "cli/commands.h"
#include "cli/line_editor.h"
#include "cli/session.h"
#include "cli/terminal.h"
#include "text/span.h"

#define KEYS                                                                                       \
    "Ctrl-C stops a reply; Ctrl-D or /exit leaves. /clear forgets the conversation, /think and "   \
    "/no-think switch reasoning. End a line with \\ to go on in the next."

/* The first message is the system text, perhaps empty. Each owns its content. */
typedef struct {
    rq_message *messages;
    size_t count;
} conversation;

static rq_status add_message(conversation *c, rq_role role, const char *text, size_t size,
                             rq_error *err)
{
    rq_message *grown = rq_resize_array(c->messages, c->count + 1, sizeof *grown);
    if (grown)
        c->messages = grown;
    char *content = grown ? malloc(size + 1) : NULL;
    if (!content)
        return rq_fail_memory(err);
    if (size)
        memcpy(content, text, size);
    c->messages[c->count++] = (rq_message){.role = role, .content = {content, size}};
    return RQ_OK;
}

static void keep_messages(conversation *c, size_t count)
{
    while (c->count > count)
        free((char *)c->messages[--c->count].content.data);
}

/* Reads a message, which Ctrl-C leaves empty. False at the end of input. */
static bool read_message(rq_buffer *out, cli_line_editor *editor)
{
    rq_buffer_truncate(out, 0);
    for (const char *line; (line = cli_read_line(editor, out->size ? CLI_GOING_ON : "> "));) {
        rq_buffer_puts(out, line);
        if (!*line || out->failed || out->data[out->size - 1] != '\\')
            return true;
        out->data[out->size - 1] = '\n';
    }
    out->failed |= errno == ENOMEM;
    const bool interrupted = errno == EINTR;
    if (interrupted)
        rq_buffer_truncate(out, 0);
    return interrupted || out->size || out->failed;
}

/* A message that cannot be answered is taken back, and the conversation goes on without it. What
 * was written of a stopped reply stays. */
static rq_status take_turn(conversation *c, cli_session *session, const rq_buffer *message,
                           rq_error *err)
{
    RQ_TRY(add_message(c, RQ_ROLE_USER, message->data, message->size, err));
    session->chat.messages = c->messages;
    session->chat.message_count = c->count;
    rq_buffer answer = {0};
    rq_finish finish;
    rq_status status = cli_session_reply(&finish, &answer, session, err);
    if (status == RQ_OK) {
        status = answer.failed ? rq_fail_memory(err)
                               : add_message(c, RQ_ROLE_ASSISTANT, answer.data, answer.size, err);
    } else if (status == RQ_ERR_CONTEXT || status == RQ_ERR_ARGUMENT) {
        cli_notice("%s%s", err->message, status == RQ_ERR_CONTEXT ? ", or /clear" : "");
        keep_messages(c, c->count - 1);
        status = RQ_OK;
    }
    rq_buffer_free(&answer);
    return status;
}

static bool is_command(const rq_buffer *message, const char *name)
{
    rq_string rest = rq_string_in(message);
    return rq_string_take(&rest, name) && strspn(rest.data, " \t") == rest.size;
}

static rq_status respond(conversation *c, cli_session *session, const rq_buffer *message,
                         rq_error *err)
{
    if (is_command(message, "/clear"))
        keep_messages(c, 1);
    else if (is_command(message, "/think") || is_command(message, "/no-think"))
        session->chat.thinking = is_command(message, "/think");
    else if (is_command(message, "/help"))
        cli_notice(KEYS);
    else
        return take_turn(c, session, message, err);
    return RQ_OK;
}

static rq_status converse(cli_session *session, rq_error *err)
{
    conversation c = {0};
    cli_line_editor editor = {0};
    rq_buffer message = {0};
    const char *system = session->system ? session->system : "";
    rq_status status = add_message(&c, RQ_ROLE_SYSTEM, system, strlen(system), err);
    while (status == RQ_OK && read_message(&message, &editor)) {
        if (message.failed)
            status = rq_fail_memory(err);
        else if (is_command(&message, "/exit"))
            break;
        else if (message.size)
            status = respond(&c, session, &message, err);
    }
    rq_buffer_free(&message);
    cli_line_editor_close(&editor);
    keep_messages(&c, 0);
    free(c.messages);
    return status;
}

rq_status cli_chat(int argc, char **argv, rq_error *err)
{
    cli_session session;
    cli_parser parser = {.usage = "[OPTIONS]", .about = "Holds a conversation. " KEYS};
    cli_add_session_options(&parser, &session);
    cli_parse(&parser, argc, argv);

    rq_status status = cli_session_start(&session, false, err);
    if (status == RQ_OK && isatty(STDIN_FILENO))
        cli_notice("Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest");
    if (status == RQ_OK)
        status = converse(&session, err);
    rq_engine_close(session.engine);
    return status;
}
