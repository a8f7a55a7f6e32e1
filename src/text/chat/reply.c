#include "text/chat/reply.h"

#include <stdlib.h>

#include "base/utf8.h"
#include "text/chat/dsml.h"

/* A token's bytes become whole characters, those go through the DSML parser, and what it gives is
 * gathered so that the sink gets one piece of each part a token. */
struct rq_reply {
    const rq_tokenizer *tokenizer;
    rq_reply_options options;
    rq_buffer unfinished; /* the start of a character */
    rq_buffer characters;
    rq_dsml dsml;
    rq_buffer gathered;
    rq_part part; /* of `gathered` */
    bool saw_eos;
    rq_reply_summary summary;
};

/* Passes on all but the last `kept` bytes gathered. */
static void pass_on(rq_reply *reply, size_t kept)
{
    rq_buffer *gathered = &reply->gathered;
    const size_t size = gathered->size - kept;
    if (!size || gathered->failed)
        return;
    reply->options.sink(reply->options.user, reply->part, gathered->data, size);
    memmove(gathered->data, gathered->data + size, kept);
    rq_buffer_truncate(gathered, kept);
}

static bool ends_with(const rq_buffer *text, const char *end, size_t size)
{
    return size && size <= text->size && text->data[text->size - 1] == end[size - 1] &&
           !memcmp(text->data + text->size - size, end, size);
}

/* How much of the end of the gathered content may be the start of a stop string. */
static size_t possible_stop(const rq_reply *reply)
{
    size_t longest = 0;
    for (size_t i = 0; reply->part == RQ_PART_CONTENT && i < reply->options.stop_count; i++) {
        const rq_string stop = reply->options.stops[i];
        for (size_t size = RQ_MIN(stop.size, reply->gathered.size); size > longest; size--)
            if (ends_with(&reply->gathered, stop.data, size))
                longest = size;
    }
    return longest;
}

/* Byte by byte, so that the stop string that ends first wins wherever the tokens break. */
static void gather_content(rq_reply *reply, const char *text, size_t size)
{
    for (size_t at = 0; at < size; at++) {
        rq_buffer_append(&reply->gathered, text + at, 1);
        for (size_t i = 0; i < reply->options.stop_count; i++) {
            const rq_string stop = reply->options.stops[i];
            if (ends_with(&reply->gathered, stop.data, stop.size)) {
                rq_buffer_truncate(&reply->gathered, reply->gathered.size - stop.size);
                pass_on(reply, 0);
                reply->summary.state = RQ_REPLY_STOP_STRING;
                reply->summary.stop = i;
                return;
            }
        }
    }
}

static void gather(void *user, rq_part part, const char *text, size_t size)
{
    rq_reply *reply = user;
    if (reply->summary.state == RQ_REPLY_STOP_STRING)
        return;
    if (part != reply->part)
        pass_on(reply, 0);
    reply->part = part;
    if (part == RQ_PART_CALL || part == RQ_PART_CALL_END)
        reply->options.sink(reply->options.user, part, text, size);
    else if (part == RQ_PART_CONTENT)
        gather_content(reply, text, size);
    else
        rq_buffer_append(&reply->gathered, text, size);
}

rq_status rq_reply_open(rq_reply **out, const rq_tokenizer *tokenizer,
                        const rq_reply_options *options, rq_error *err)
{
    *out = NULL;
    for (size_t i = 0; i < options->stop_count; i++)
        RQ_TRY(
            rq_utf8_require(options->stops[i].data, options->stops[i].size, "a stop string", err));
    rq_reply *reply = *out = calloc(1, sizeof *reply);
    if (!reply)
        return rq_fail_memory(err);
    reply->tokenizer = tokenizer;
    reply->options = *options;
    reply->dsml = (rq_dsml){.format = options->revision,
                            .tools = options->tools,
                            .tool_count = options->tool_count,
                            .sink = gather,
                            .user = reply,
                            .in_reasoning = options->in_reasoning};
    return RQ_OK;
}

void rq_reply_close(rq_reply *reply)
{
    if (!reply)
        return;
    rq_buffer_free(&reply->unfinished);
    rq_buffer_free(&reply->characters);
    rq_buffer_free(&reply->gathered);
    rq_dsml_free(&reply->dsml);
    free(reply);
}

/* Unless `more` bytes may follow, an unfinished character becomes U+FFFD. */
static void take_bytes(rq_reply *reply, rq_string bytes, bool more)
{
    rq_buffer *unfinished = &reply->unfinished;
    rq_buffer_append(unfinished, bytes.data, bytes.size);
    rq_buffer_truncate(&reply->characters, 0);
    const size_t taken =
        rq_utf8_repair(&reply->characters, unfinished->data, unfinished->size, more);
    if (taken)
        memmove(unfinished->data, unfinished->data + taken, unfinished->size - taken);
    rq_buffer_truncate(unfinished, unfinished->size - taken);
    rq_dsml_feed(&reply->dsml, rq_string_in(&reply->characters));
}

static void end_character(rq_reply *reply)
{
    take_bytes(reply, rq_string_of(""), false);
}

static bool is_marker(const rq_reply *reply, int32_t token, rq_marker marker)
{
    return token == rq_tokenizer_marker(reply->tokenizer, marker);
}

static bool is_spelled_out(const rq_reply *reply, int32_t token)
{
    if (!rq_tokenizer_is_control(reply->tokenizer, token))
        return true;
    if (!reply->options.revision)
        return !is_marker(reply, token, RQ_MARKER_BOS) && !is_marker(reply, token, RQ_MARKER_PAD);
    if (rq_chat_format_is_grounding(reply->options.revision,
                                    rq_tokenizer_piece(reply->tokenizer, token)))
        return true;
    const bool in_value = reply->dsml.place == RQ_DSML_VALUE || reply->dsml.place == RQ_DSML_OBJECT;
    return in_value && (is_marker(reply, token, RQ_MARKER_THINK_OPEN) ||
                        is_marker(reply, token, RQ_MARKER_THINK_CLOSE));
}

static bool is_over(const rq_reply *reply)
{
    return reply->saw_eos || reply->dsml.place >= RQ_DSML_CLOSED ||
           reply->summary.state == RQ_REPLY_STOP_STRING;
}

bool rq_reply_feed(rq_reply *reply, int32_t token)
{
    if (is_over(reply))
        return false;
    reply->summary.reasoning_tokens += reply->dsml.in_reasoning;
    if (is_marker(reply, token, RQ_MARKER_EOS)) {
        reply->saw_eos = true;
    } else if (is_marker(reply, token, RQ_MARKER_DSML)) {
        end_character(reply);
        rq_dsml_feed(&reply->dsml, rq_string_of(RQ_MARK));
    } else if (is_marker(reply, token, RQ_MARKER_THINK_CLOSE) && reply->dsml.in_reasoning) {
        end_character(reply);
        rq_dsml_end_reasoning(&reply->dsml);
    } else if (is_spelled_out(reply, token)) {
        take_bytes(reply, rq_tokenizer_piece(reply->tokenizer, token), true);
    }
    pass_on(reply, possible_stop(reply));
    return !is_over(reply);
}

bool rq_reply_in_reasoning(const rq_reply *reply)
{
    return reply->dsml.in_reasoning;
}

rq_status rq_reply_finish(rq_reply_summary *out, rq_reply *reply, rq_error *err)
{
    end_character(reply);
    const rq_reply_state state = rq_dsml_finish(&reply->dsml, reply->saw_eos);
    pass_on(reply, 0);
    *out = reply->summary;
    if (out->state != RQ_REPLY_STOP_STRING)
        out->state = state;
    const bool failed = reply->unfinished.failed || reply->characters.failed ||
                        reply->gathered.failed || reply->dsml.held.failed ||
                        rq_arguments_failed(&reply->dsml.arguments);
    return failed ? rq_fail_memory(err) : RQ_OK;
}
