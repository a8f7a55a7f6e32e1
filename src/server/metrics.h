/* Counts of what the server has done, in Prometheus's text format. */
#ifndef RQ_SERVER_METRICS_H
#define RQ_SERVER_METRICS_H

#include <stdatomic.h>

#include "base/buffer.h"
#include "engine/request.h"

enum { API_BUCKETS = 12, API_STATUS_LIMIT = 600 };

typedef struct {
    atomic_uint_least64_t counts[API_BUCKETS + 1]; /* each bucket alone; the last has no bound */
    atomic_uint_least64_t microseconds;
} api_histogram;

/* Zero it. Any thread may add to it. */
typedef struct {
    atomic_uint_least64_t responses[API_STATUS_LIMIT];
    api_histogram first_token, between_tokens, duration;
} api_metrics;

void api_count_response(api_metrics *metrics, int status);
void api_count_generation(api_metrics *metrics, const rq_usage *usage);
void api_write_metrics(rq_buffer *out, const api_metrics *metrics, const rq_statistics *engine);

#endif
