/* `rorqual run`: answers one prompt. */
#include <string.h>
#include <unistd.h>

#include "cli/commands.h"
#include "cli/input.h"
#include "cli/session.h"
#include "cli/terminal.h"

static rq_status answer(cli_session *session, rq_string prompt, bool raw, rq_error *err)
{
    if (!prompt.size)
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "the prompt is empty; give one with -p, with -f or on standard input");
    const char *system = session->system ? session->system : "";
    const rq_message messages[] = {
        {.role = RQ_ROLE_SYSTEM, .content = {system, strlen(system)}},
        {.role = RQ_ROLE_USER, .content = prompt},
    };
    session->chat.messages = messages;
    session->chat.message_count = RQ_COUNT(messages);
    session->generation.text = prompt;
    if (raw)
        session->generation.chat = NULL;

    rq_finish finish;
    RQ_TRY(cli_session_start(session, true, err));
    RQ_TRY(cli_session_reply(&finish, NULL, session, err));
    return finish == RQ_FINISH_CANCELLED ? rq_fail(err, RQ_ERR_CANCELLED, "interrupted") : RQ_OK;
}

rq_status cli_run(int argc, char **argv, rq_error *err)
{
    cli_session session;
    const char *literal = NULL, *file = NULL;
    bool raw = false;
    const cli_option table[] = {
        {"prompt", 'p', "TEXT", "The prompt (default: standard input)", .text = &literal},
        {"file", 'f', "FILE",
         "A text file, or - for standard input, that holds the prompt or follows -p",
         .text = &file},
        {"raw", 0, NULL,
         "Continue the text with no chat format; markers count, and no BOS is added", .on = &raw},
        {"ignore-eos", 0, NULL, "Go on past the end of the reply, for timing",
         .on = &session.generation.ignore_eos},
    };
    cli_parser parser = {
        .usage = "[-p TEXT] [-f FILE] [OPTIONS]",
        .about = "Answers one prompt. Standard output is the answer alone.",
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_add_session_options(&parser, &session);
    cli_add_card_options(&parser, &session.model);
    cli_parse(&parser, argc, argv);
    if (raw && (session.system || session.chat.thinking))
        return rq_fail(err, RQ_ERR_ARGUMENT, "--raw has no chat format, so no --system or --think");
    if (!literal && !file && isatty(STDIN_FILENO))
        cli_notice("type the prompt, then Ctrl-D");

    rq_buffer prompt = {0};
    rq_status status = cli_read_text(&prompt, literal, file, err);
    /* The line feed that ends a file is no more part of the message than Enter is in `chat`. */
    if (prompt.size > (literal ? strlen(literal) : 0) && !raw &&
        prompt.data[prompt.size - 1] == '\n')
        rq_buffer_truncate(&prompt, prompt.size - 1);
    if (status == RQ_OK)
        status = answer(&session, (rq_string){prompt.data, prompt.size}, raw, err);
    rq_engine_close(session.engine);
    rq_buffer_free(&prompt);
    return status;
}
