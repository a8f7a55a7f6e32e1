#include "cli/session.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <unistd.h>

#include "base/clock.h"
#include "cli/revision.h"
#include "cli/terminal.h"

/* A signal handler has no other way to be heard. */
static atomic_bool interrupted;

/* A reply on its way to the screen. */
typedef struct {
    rq_buffer *answer;
    cli_bar bar;
    rq_progress reading;
    bool dims;          /* reasoning is shown faint */
    FILE *unended_line; /* the stream whose last line lacks its line feed, or NULL */
} display;

void cli_add_session_options(cli_parser *parser, cli_session *session)
{
    *session = (cli_session){.model.plan.pool = RQ_POOL_SMALL, .generation.chat = &session->chat};
    const cli_option table[] = {
        {"system", 0, "TEXT", "A system message", .text = &session->system},
        {"think", 0, NULL, "Reason before answering; the reasoning goes to standard error",
         .on = &session->chat.thinking},
        {"no-think", 0, NULL, "Answer at once (the default)", .off = &session->chat.thinking},
        {"effort", 0, "low|high|max|N",
         "How hard to think; N is 1 to 100 (default: low, or high for V4.1)",
         .text = &session->effort},
        {"chat-revision", 0, RQ_CHAT_FORMAT_NAMES,
         "The chat format (default: what the model's files say)", .text = &session->revision},
        {"max-tokens", 'n', "N", "Stop a reply after N tokens, reasoning included",
         .integer = &session->generation.max_tokens, .min = 1},
        {"seed", 0, "S", "Makes the draws repeat (default: a random one)",
         .seed = &session->generation.sampling.seed},
    };
    cli_add_options(parser, table, RQ_COUNT(table));
    cli_add_sampling_options(parser, &session->generation.sampling);
    cli_add_draft_option(parser, &session->model);
    cli_add_model_options(parser, &session->model);
    cli_add_cache_options(parser, &session->model);
}

static void note_interrupt(int signal_number)
{
    (void)signal_number;
    atomic_store(&interrupted, true);
}

rq_status cli_session_start(cli_session *session, bool one_reply, rq_error *err)
{
    const double start = rq_seconds();
    if (session->effort)
        RQ_TRY(rq_effort_parse(&session->chat.effort, session->effort, err));
    if (session->revision)
        RQ_TRY(rq_chat_format_find(&session->chat.revision, session->revision, err));
    RQ_TRY(cli_start_engine(&session->engine, &session->model,
                            one_reply ? &session->generation : NULL, err));
    const rq_model *model = rq_engine_model(session->engine);
    if (session->model.path && session->generation.chat) /* the demo's guess is not worth a word */
        session->chat.revision = cli_chat_format(session->chat.revision, model);
    cli_notice("loaded %s in %.2f s", rq_model_name(model), rq_seconds() - start);
    const struct sigaction action = {.sa_handler = note_interrupt,
                                     .sa_flags = one_reply ? SA_RESETHAND : 0};
    sigaction(SIGINT, &action, NULL);
    return RQ_OK;
}

static void end_line(display *d)
{
    if (d->unended_line) {
        fputc('\n', d->unended_line);
        fflush(d->unended_line);
    }
    d->unended_line = NULL;
}

static bool show(display *d, FILE *stream, const char *text, size_t size)
{
    if (d->unended_line != stream)
        end_line(d);
    if (size)
        d->unended_line = text[size - 1] == '\n' ? NULL : stream;
    return cli_write(stream, text, size) && fflush(stream) == 0;
}

static bool show_answer(void *user, const char *text, size_t size)
{
    display *d = user;
    if (d->answer)
        rq_buffer_append(d->answer, text, size);
    return show(d, stdout, text, size);
}

static bool show_reasoning(void *user, const char *text, size_t size)
{
    display *d = user;
    fputs(d->dims ? "\033[2m" : "", stderr);
    show(d, stderr, text, size);
    fputs(d->dims ? "\033[0m" : "", stderr);
    return true;
}

static bool show_progress(void *user, const rq_usage *usage)
{
    display *d = user;
    if (usage->read_tokens == usage->prompt_tokens)
        cli_bar_end(&d->bar);
    else if (d->reading.report)
        d->reading.report(d->reading.user, usage->read_tokens - usage->cached_tokens,
                          usage->prompt_tokens - usage->cached_tokens);
    return !atomic_load(&interrupted);
}

static double rate(int tokens, double seconds)
{
    return seconds > 0 ? tokens / seconds : 0;
}

static void report(const rq_outcome *outcome)
{
    const rq_usage *u = &outcome->usage;
    char drafts[80] = "";
    if (u->drafted_tokens)
        snprintf(drafts, sizeof drafts, "; %d of %d drafts accepted in %d rounds",
                 u->accepted_tokens, u->drafted_tokens, u->draft_rounds);
    if (outcome->finish == RQ_FINISH_CONTEXT)
        cli_notice("the context is full, so the reply is cut short; -c raises it");
    /* The first token comes from the step that ends the prompt. */
    cli_notice(
        "prompt %d tokens (%d cached) in %.3f s, %.1f t/s; reply %d tokens in %.3f s, %.1f t/s%s",
        u->prompt_tokens, u->cached_tokens, u->prefill_seconds,
        rate(u->read_tokens - u->cached_tokens, u->prefill_seconds), u->generated_tokens,
        u->decode_seconds, rate(u->generated_tokens - 1, u->decode_seconds), drafts);
}

rq_status cli_session_reply(rq_finish *finish, rq_buffer *answer, const cli_session *session,
                            rq_error *err)
{
    display d = {.answer = answer, .dims = isatty(STDERR_FILENO)};
    d.reading = cli_bar_start(&d.bar, "Reading the prompt");
    rq_generation generation = session->generation;
    generation.on_answer = show_answer;
    generation.on_reasoning = show_reasoning;
    generation.on_progress = show_progress;
    generation.user = &d;

    rq_outcome outcome;
    atomic_store(&interrupted, false);
    const rq_status status = rq_generate(&outcome, session->engine, &generation, err);
    cli_bar_end(&d.bar);
    if (generation.chat || isatty(STDOUT_FILENO)) /* raw text is left as the model wrote it */
        end_line(&d);
    RQ_TRY(status);
    if (ferror(stdout) && !atomic_load(&interrupted))
        return rq_fail(err, RQ_ERR_IO, "cannot write the answer to standard output");
    clearerr(stdout);
    report(&outcome);
    *finish = outcome.finish;
    return RQ_OK;
}
