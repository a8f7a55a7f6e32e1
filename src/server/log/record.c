#include "server/log/record.h"

#include "server/json_writer.h"

static double decode_rate(const rq_usage *u)
{
    return u->decode_seconds > 0 ? (u->generated_tokens - 1) / u->decode_seconds : 0;
}

/* Appends the words, and returns the cause or NULL. */
static const char *explain(rq_buffer *out, const server_record *r)
{
    return r->stage >= SERVER_READING ? server_explain_miss(out, &r->comparison, &r->first) : NULL;
}

static void write_miss(rq_buffer *out, const server_record *r)
{
    const server_comparison *c = &r->comparison;
    rq_buffer words = {0};
    const char *cause = explain(&words, r);
    if (cause)
        api_write(out, ",'cache_miss':{'cause':%s,'explanation':%S", cause, rq_string_in(&words));
    if (cause && !strcmp(cause, "changed")) {
        api_write(out, ",'request':%s,'token':%d,'part':%s", c->nearest.id, c->nearest.common,
                  c->difference.part);
        api_write(out, c->difference.message ? ",'message':%u" : "",
                  (uint64_t)c->difference.message);
    }
    api_write(out, cause ? "}" : "");
    rq_buffer_free(&words);
}

void server_record_write(rq_buffer *out, const server_record *r, bool with_miss)
{
    static const char *const STAGES[] = {
        [SERVER_WAITING] = "waiting", [SERVER_READING] = "reading", [SERVER_WRITING] = "writing"};
    const rq_usage *u = &r->usage;
    api_write(out, "'id':%s,'method':%s,'path':%s,'seconds':%f", r->id, r->method, r->path,
              r->seconds);
    api_write(out, r->client[0] ? ",'client':%s" : "", r->client);
    if (r->status)
        api_write(out, ",'status':%d", r->status);
    else
        api_write(out, ",'stage':%s", STAGES[r->stage]);
    if (r->stage == SERVER_NO_JOB)
        return;
    api_write(out,
              ",'finish':%s,'prompt_tokens':%d,'cached_tokens':%d,'read_tokens':%d,"
              "'generated_tokens':%d,'drafted_tokens':%d,'accepted_tokens':%d,"
              "'queue_seconds':%f,'prefill_seconds':%f,'decode_seconds':%f",
              r->finish, u->prompt_tokens, u->cached_tokens, r->first.read_tokens,
              u->generated_tokens, u->drafted_tokens, u->accepted_tokens, u->queue_seconds,
              u->prefill_seconds, u->decode_seconds);
    if (with_miss)
        write_miss(out, r);
    api_write(out, r->dropped_tools[0] ? ",'dropped_tools':%s" : "", r->dropped_tools);
}

static void tell_miss(rq_buffer *line, const server_record *r)
{
    const size_t before = line->size;
    rq_buffer_puts(line, "; cache miss: ");
    if (!explain(line, r))
        rq_buffer_truncate(line, before);
}

static void tell_job(rq_buffer *line, const server_record *r)
{
    const rq_usage *u = &r->usage;
    rq_buffer_printf(line, ": prompt %d (%d cached)", u->prompt_tokens, u->cached_tokens);
    if (u->generated_tokens)
        rq_buffer_printf(line, ", first token after %.0f ms",
                         1e3 * (u->queue_seconds + u->prefill_seconds));
    rq_buffer_printf(line, ", generated %d", u->generated_tokens);
    if (decode_rate(u) > 0)
        rq_buffer_printf(line, " at %.1f t/s", decode_rate(u));
    if (r->finish)
        rq_buffer_printf(line, ", finish %s", r->finish);
    tell_miss(line, r);
    if (r->dropped_tools[0])
        rq_buffer_printf(line, "; dropped tools: %s", r->dropped_tools);
}

/* Frees `line`. */
static void log_line(server_log *log, const char *event, rq_buffer *line, const server_record *r,
                     const char *refusal)
{
    rq_buffer members = {0};
    server_record_write(&members, r, true);
    api_write(&members, refusal ? ",'error':%s" : "", refusal);
    if (!line->failed && !members.failed)
        server_log_event(log, event, line->data, members.data);
    rq_buffer_free(&members);
    rq_buffer_free(line);
}

void server_log_request(server_log *log, const server_record *r, const char *refusal)
{
    rq_buffer line = {0};
    rq_buffer_printf(&line, "%s %s %s %s %d %.0f ms", r->id, r->client, r->method, r->path,
                     r->status, 1e3 * r->seconds);
    if (r->stage != SERVER_NO_JOB)
        tell_job(&line, r);
    if (refusal)
        rq_buffer_printf(&line, "%s %s", r->stage == SERVER_NO_JOB ? ":" : ";", refusal);
    log_line(log, "request", &line, r, refusal);
}

void server_log_progress(server_log *log, const server_record *r)
{
    const rq_usage *u = &r->first;
    const int computed = u->read_tokens - u->cached_tokens;
    rq_buffer line = {0};
    if (computed && u->prefill_seconds > 0) {
        const double rate = computed / u->prefill_seconds;
        rq_buffer_printf(&line, "%s has read %d of %d tokens (%.0f%%) at %.0f t/s, %.0f s to go",
                         r->id, u->read_tokens, u->prompt_tokens,
                         100.0 * u->read_tokens / u->prompt_tokens, rate,
                         (u->prompt_tokens - u->read_tokens) / rate);
    } else {
        rq_buffer_printf(&line, "%s starts on a prompt of %d tokens (%d cached)", r->id,
                         u->prompt_tokens, u->cached_tokens);
        tell_miss(&line, r);
    }
    log_line(log, "progress", &line, r, NULL);
}
