#include "server/log/history.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"

enum { BYTES_A_TOKEN = 4 /* of text, roughly */, COMPARED_AT_ONCE = 256 };

void server_history_init(server_history *history)
{
    *history = (server_history){.lock = PTHREAD_MUTEX_INITIALIZER};
    TAILQ_INIT(&history->transcripts);
}

static size_t bytes_of(const server_transcript *t)
{
    return t->tokens.capacity + t->outline.tools.capacity + t->outline.turns.capacity;
}

static void forget(server_history *history, server_transcript *transcript)
{
    TAILQ_REMOVE(&history->transcripts, transcript, in_history);
    history->count--;
    history->bytes -= bytes_of(transcript);
    server_transcript_close(transcript);
}

void server_history_free(server_history *history)
{
    while (history->count)
        forget(history, TAILQ_FIRST(&history->transcripts));
    pthread_mutex_destroy(&history->lock);
}

server_transcript *server_transcript_open(const char *id, uint64_t salt, const rq_chat *chat,
                                          const rq_prompt *prompt)
{
    server_transcript *t = calloc(1, sizeof *t);
    if (!t)
        return NULL;
    snprintf(t->id, sizeof t->id, "%.*s", SERVER_SHORT_ID, id);
    t->salt = salt;
    t->prompt_length = (int)prompt->tokens.count;
    rq_buffer_append(&t->tokens, prompt->tokens.ids, prompt->tokens.count * sizeof(int32_t));
    if (chat)
        server_outline_make(&t->outline, chat, prompt);
    return t;
}

void server_transcript_close(server_transcript *transcript)
{
    if (!transcript)
        return;
    server_outline_free(&transcript->outline);
    rq_buffer_free(&transcript->tokens);
    free(transcript);
}

static const int32_t *tokens_of(const server_transcript *t)
{
    return (const int32_t *)t->tokens.data;
}

static int length_of(const server_transcript *t)
{
    return (int)(t->tokens.size / sizeof(int32_t));
}

static int common_length(const server_transcript *a, const server_transcript *b)
{
    const int32_t *left = tokens_of(a), *right = tokens_of(b);
    const int limit = RQ_MIN(length_of(a), length_of(b));
    int length = 0;
    while (length + COMPARED_AT_ONCE <= limit &&
           !memcmp(left + length, right + length, COMPARED_AT_ONCE * sizeof *left))
        length += COMPARED_AT_ONCE;
    while (length < limit && left[length] == right[length])
        length++;
    return length;
}

static server_precedent precedent_of(const server_transcript *earlier, int common)
{
    server_precedent precedent = {.length = length_of(earlier),
                                  .prompt_length = earlier->prompt_length,
                                  .common = common,
                                  .age = rq_seconds() - earlier->ended};
    memcpy(precedent.id, earlier->id, sizeof precedent.id);
    return precedent;
}

/* Equal tokens at the start alone would not find the nearest: after a change of effort, every
 * conversation has only the first in common with its past. On a tie the newest wins. */
server_comparison server_history_compare(server_history *history, server_transcript *transcript,
                                         const rq_chat *chat, const rq_tokenizer *tokenizer)
{
    server_comparison c = {.salted = transcript->salt};
    const server_transcript *nearest = NULL, *earlier;
    size_t most_shared = 0;
    pthread_mutex_lock(&history->lock);
    TAILQ_FOREACH (earlier, &history->transcripts, in_history) {
        if (earlier->salt != transcript->salt)
            continue;
        const int common = common_length(transcript, earlier);
        const size_t in_parts = server_outline_shared(&transcript->outline, &earlier->outline);
        const size_t shared = RQ_MAX(in_parts, (size_t)common * BYTES_A_TOKEN);
        if (!nearest || common > c.longest.common)
            c.longest = precedent_of(earlier, common);
        if (!nearest || shared > most_shared ||
            (shared == most_shared && common > c.nearest.common)) {
            nearest = earlier;
            most_shared = shared;
            c.nearest = precedent_of(earlier, common);
        }
    }
    if (nearest)
        c.difference =
            server_outline_compare(&transcript->outline, &nearest->outline, chat,
                                   tokens_of(transcript), (size_t)c.nearest.common, tokenizer);
    pthread_mutex_unlock(&history->lock);
    if (c.longest.common == c.longest.length)
        memcpy(transcript->supersedes, c.longest.id, sizeof c.longest.id);
    return c;
}

/* The last token that was drawn has not been computed, nor has what a cancelled job left unread. */
void server_history_add(server_history *history, server_transcript *transcript,
                        const rq_usage *usage)
{
    const int computed = usage->generated_tokens
                             ? usage->prompt_tokens + usage->generated_tokens - 1
                             : usage->read_tokens;
    if (!computed || transcript->tokens.failed) {
        server_transcript_close(transcript);
        return;
    }
    rq_buffer_truncate(&transcript->tokens,
                       (size_t)RQ_MIN(computed, length_of(transcript)) * sizeof(int32_t));
    transcript->ended = rq_seconds();

    pthread_mutex_lock(&history->lock);
    server_transcript *earlier;
    TAILQ_FOREACH (earlier, &history->transcripts, in_history)
        if (!strcmp(earlier->id, transcript->supersedes))
            break;
    if (earlier && length_of(earlier) <= computed)
        forget(history, earlier);
    TAILQ_INSERT_HEAD(&history->transcripts, transcript, in_history);
    history->count++;
    history->bytes += bytes_of(transcript);
    while (history->count > SERVER_HISTORY_ENTRIES || history->bytes > SERVER_HISTORY_BYTES)
        forget(history, TAILQ_LAST(&history->transcripts, server_transcripts));
    pthread_mutex_unlock(&history->lock);
}
