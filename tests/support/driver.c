#include "support/driver.h"

#include <stdlib.h>
#include <string.h>

#include "support/testing.h"

/* Bytes of all ones are NaN as F32, BF16, E4M3 and E8M0 alike. */
static void poison_cache(const driver *d, const rq_backend_options *options)
{
    const rq_cache_sizes sizes = rq_cache_layout(NULL, d->network, options->exact);
    const size_t most = RQ_MAX(sizes.tail_bytes, sizes.page_bytes);
    uint8_t *ones = memset(malloc(most), 0xFF, most);
    for (int i = 0; i < options->tails; i++)
        d->be->ops->cache_write(d->be, ones, (rq_cache_range){RQ_TAILS, i, 0, sizes.tail_bytes});
    for (int i = 0; i < options->pages; i++)
        d->be->ops->cache_write(d->be, ones, (rq_cache_range){RQ_PAGES, i, 0, sizes.page_bytes});
    rq_error err;
    assert_ok(d->be->ops->finish(d->be, &err), err);
    free(ones);
}

driver driver_open(const char *device, const rq_network *network, rq_backend_options options)
{
    rq_error err;
    const rq_device *found = NULL;
    rq_device_info info;
    if (rq_device_find(&found, &info, device, &err) != RQ_OK) {
        print_message("skipped: %s\n", err.message);
        skip();
    }
    driver d = {.network = network, .pages_each = RQ_CEIL_DIV(options.context, RQ_PAGE_TOKENS)};
    options.pages = options.tails * d.pages_each;
    assert_ok(found->open(&d.be, network, &options, &err), err);
    poison_cache(&d, &options);

    d.pages = calloc(options.pages, sizeof *d.pages);
    for (int i = 0; i < options.pages; i++) {
        const uint64_t other = rq_mix64(i) % (i + 1);
        d.pages[i] = d.pages[other];
        d.pages[other] = i;
    }
    return d;
}

void driver_close(driver *d)
{
    d->be->ops->close(d->be);
    free(d->pages);
}

static void read_logits(const driver *d, float *logits, int rows)
{
    for (int first = 0; first < rows; first += RQ_MAX_LOGIT_ROWS) {
        const int count = RQ_MIN(RQ_MAX_LOGIT_ROWS, rows - first);
        int32_t named[RQ_MAX_LOGIT_ROWS];
        for (int i = 0; i < count; i++)
            named[i] = first + i;
        d->be->ops->head(d->be, named, count);
        rq_error err;
        float *out = logits + (size_t)first * d->network->shape.vocab;
        assert_ok(d->be->ops->logits(d->be, out, 0, count, &err), err);
    }
}

static void run_feeds(const driver *d, float *logits, const feed *feeds, int count,
                      const rq_forward_options *options)
{
    rq_span *spans = calloc(count, sizeof *spans);
    int32_t *tokens = NULL;
    int rows = 0;
    for (int i = 0; i < count; i++) {
        const feed *f = &feeds[i];
        spans[i] = (rq_span){f->sequence, f->position, f->rows,
                             d->pages + f->sequence * d->pages_each, f->tokens + f->position};
        tokens = reallocarray(tokens, rows + f->rows, sizeof *tokens);
        memcpy(tokens + rows, f->tokens + f->position, f->rows * sizeof *tokens);
        rows += f->rows;
    }
    const rq_batch batch = {tokens, rows, spans, count};
    rq_forward(d->be, d->network, &batch, options);
    if (logits)
        read_logits(d, logits, rows);
    rq_error err;
    assert_ok(d->be->ops->finish(d->be, &err), err);
    free(tokens);
    free(spans);
}

void driver_step(const driver *d, float *logits, const feed *feeds, int count)
{
    run_feeds(d, logits, feeds, count, NULL);
}

void driver_skip(const driver *d, const feed *feeds, int count)
{
    run_feeds(d, NULL, feeds, count, &(rq_forward_options){.skips = true});
}
