#include "server/log/cache_miss.h"

/* A saved state can be lost alone, or with its pages. Only where a prompt ended is one sure to have
 * been saved, so nothing is known of one that was cancelled before that. */
static int evicted_up_to(const server_precedent *longest, const rq_usage *usage)
{
    if (longest->length < longest->prompt_length)
        return 0;
    if (longest->common - usage->matched_tokens >= SERVER_LEAST_LOSS)
        return longest->common;
    const bool had_state = longest->common >= longest->prompt_length;
    return had_state && longest->prompt_length - usage->cached_tokens >= SERVER_LEAST_LOSS
               ? longest->prompt_length
               : 0;
}

/* The cache may know a nearer prompt than any that is remembered here, as after a restart. */
static bool has_changed(const server_comparison *c, const rq_usage *usage)
{
    const int both_have = RQ_MIN(c->nearest.length, usage->prompt_tokens);
    return both_have - RQ_MAX(c->nearest.common, usage->cached_tokens) > 0 &&
           both_have - usage->cached_tokens >= SERVER_LEAST_LOSS &&
           usage->cached_tokens - c->longest.common < SERVER_LEAST_LOSS;
}

static void tell_change(rq_buffer *out, const server_comparison *c)
{
    rq_buffer_printf(out, "the prompt differs from request %s at token %d", c->nearest.id,
                     c->nearest.common);
    if (c->difference.part)
        rq_buffer_printf(out, ", in %s", c->difference.words);
    if (c->difference.tool[0])
        rq_buffer_printf(out, ", starting with \"%s\"", c->difference.tool);
}

const char *server_explain_miss(rq_buffer *out, const server_comparison *c, const rq_usage *usage)
{
    const int cached = usage->cached_tokens;
    if (usage->prompt_tokens - cached < SERVER_LEAST_LOSS || (!c->nearest.id[0] && cached))
        return NULL;
    if (c->scored) {
        rq_buffer_puts(out, "a prompt whose tokens are scored is always computed");
        return "scored";
    }
    if (!c->nearest.id[0]) {
        rq_buffer_printf(out, "there is no recent prompt %s",
                         c->salted ? "with its cache_salt" : "to compare it with");
        return "new";
    }

    const bool changed = has_changed(c, usage);
    const int evicted = evicted_up_to(&c->longest, usage);
    const bool unsaved = !evicted && c->longest.common - cached >= SERVER_LEAST_LOSS;
    if (changed)
        tell_change(out, c);
    rq_buffer_puts(out, changed && (evicted || unsaved) ? "; " : "");
    if (evicted)
        rq_buffer_printf(out, "tokens %d to %d, which request %s had %.0f s ago, were evicted",
                         cached, evicted, c->longest.id, c->longest.age);
    if (unsaved)
        rq_buffer_printf(out, "no state is saved between tokens %d and %d", cached,
                         c->longest.common);
    return evicted ? "evicted" : changed ? "changed" : unsaved ? "unsaved" : NULL;
}
