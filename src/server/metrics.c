#include "server/metrics.h"

#include <inttypes.h>

static const double BOUNDS[API_BUCKETS] = {0.005, 0.01, 0.025, 0.05, 0.1, 0.25,
                                           0.5,   1,    2.5,   10,   60,  300};

static void observe(api_histogram *histogram, double seconds)
{
    size_t bucket = 0;
    while (bucket < API_BUCKETS && seconds > BOUNDS[bucket])
        bucket++;
    histogram->counts[bucket]++;
    histogram->microseconds += (uint64_t)(1e6 * seconds);
}

void api_count_response(api_metrics *metrics, int status)
{
    metrics->responses[status]++;
}

void api_count_generation(api_metrics *metrics, const rq_usage *usage)
{
    const double first_token = usage->queue_seconds + usage->prefill_seconds;
    if (usage->generated_tokens > 0)
        observe(&metrics->first_token, first_token);
    if (usage->generated_tokens > 1)
        observe(&metrics->between_tokens, usage->decode_seconds / (usage->generated_tokens - 1));
    observe(&metrics->duration, first_token + usage->decode_seconds);
}

static void write_heading(rq_buffer *out, const char *name, const char *type, const char *help)
{
    rq_buffer_printf(out, "# HELP rorqual_%s %s\n# TYPE rorqual_%s %s\n", name, help, name, type);
}

static void write_histogram(rq_buffer *out, const api_histogram *histogram, const char *name,
                            const char *help)
{
    write_heading(out, name, "histogram", help);
    uint64_t count = 0;
    for (size_t bucket = 0; bucket < API_BUCKETS; bucket++) {
        count += histogram->counts[bucket];
        rq_buffer_printf(out, "rorqual_%s_bucket{le=\"%g\"} %" PRIu64 "\n", name, BOUNDS[bucket],
                         count);
    }
    count += histogram->counts[API_BUCKETS];
    rq_buffer_printf(out, "rorqual_%s_bucket{le=\"+Inf\"} %" PRIu64 "\n", name, count);
    rq_buffer_printf(out, "rorqual_%s_sum %.6f\n", name, 1e-6 * (double)histogram->microseconds);
    rq_buffer_printf(out, "rorqual_%s_count %" PRIu64 "\n", name, count);
}

void api_write_metrics(rq_buffer *out, const api_metrics *metrics, const rq_statistics *engine)
{
    const struct {
        const char *name, *type, *help;
        uint64_t value;
    } values[] = {
        {"requests_running", "gauge", "Requests being computed.", (uint64_t)engine->running},
        {"requests_waiting", "gauge", "Requests in the queue.", (uint64_t)engine->waiting},
        {"pages_used", "gauge", "Cache pages that running requests hold.",
         (uint64_t)engine->used_pages},
        {"pages_cached", "gauge", "Cache pages kept for reuse.", (uint64_t)engine->cached_pages},
        {"pages_free", "gauge", "Empty cache pages.", (uint64_t)engine->free_pages},
        {"cache_ram_bytes", "gauge", "Saved prefixes in host memory.", engine->ram_bytes},
        {"cache_disk_bytes", "gauge", "Saved prefixes on disk.", engine->disk_bytes},
        {"cache_disk_written_bytes_total", "counter", "Bytes written to the disk cache.",
         engine->disk_written_bytes},
        {"cache_disk_failures_total", "counter", "Failed reads and writes of the disk cache.",
         engine->disk_failures},
        {"prompt_tokens_total", "counter", "Prompt tokens, cached or not.", engine->prompt_tokens},
        {"cached_tokens_total", "counter", "Prompt tokens that were not computed.",
         engine->cached_tokens},
        {"generated_tokens_total", "counter", "Tokens generated.", engine->generated_tokens},
        {"drafted_tokens_total", "counter", "Tokens guessed ahead.", engine->drafted_tokens},
        {"accepted_tokens_total", "counter", "Guesses that were right.", engine->accepted_tokens},
        {"draft_rounds_total", "counter", "Drafts checked.", engine->draft_rounds},
        {"drafter_passes_total", "counter", "Passes of the MTP or DSpark drafter.",
         engine->drafter_passes},
        {"set_aside_total", "counter", "Times that a request gave up its pages to older ones.",
         engine->set_aside},
    };
    for (size_t i = 0; i < RQ_COUNT(values); i++) {
        write_heading(out, values[i].name, values[i].type, values[i].help);
        rq_buffer_printf(out, "rorqual_%s %" PRIu64 "\n", values[i].name, values[i].value);
    }
    write_heading(out, "responses_total", "counter",
                  "Responses by HTTP status; 499 is a client that left.");
    for (int status = 0; status < API_STATUS_LIMIT; status++)
        if (metrics->responses[status])
            rq_buffer_printf(out, "rorqual_responses_total{status=\"%d\"} %" PRIu64 "\n", status,
                             (uint64_t)metrics->responses[status]);
    write_histogram(out, &metrics->first_token, "time_to_first_token_seconds",
                    "From a request's arrival in the queue to its first token.");
    write_histogram(out, &metrics->between_tokens, "time_per_token_seconds",
                    "A request's mean time between tokens.");
    write_histogram(out, &metrics->duration, "request_seconds",
                    "From a request's arrival in the queue to its last token.");
}
