#include "support/scripted.h"

#include <stdlib.h>
#include <string.h>

#include "model/skipping.h"
#include "support/testing.h"

enum { RING = 1 + RQ_SPARE_SLOTS, FIRST_ORDINARY = SCRIPT_EOS + 1, LIKELIEST_LOGIT = 10 };
enum { DSPARK_BLOCK = 5, PERCENT = 100, STALL_FACTOR = 5 };

/* The words of a tail after its ring. */
enum { LENGTH = RING, SOUND_FROM, TAIL_WORDS };

const rq_cache_sizes SCRIPT_SIZES = {TAIL_WORDS * sizeof(uint64_t),
                                     RQ_PAGE_TOKENS * sizeof(uint64_t)};

static uint64_t term(int32_t token, int position)
{
    return rq_mix64((uint64_t)position * SCRIPT_VOCAB + token);
}

/* The token after `last`, which is at `position` and brings the terms to `sum`. */
static int32_t predict(script model, uint64_t sum, int32_t last, int position)
{
    const uint64_t chance = rq_mix64(sum);
    if (position + 1 == model.eos_at)
        return SCRIPT_EOS;
    if (!model.period)
        return FIRST_ORDINARY + chance % (SCRIPT_VOCAB - FIRST_ORDINARY);
    const bool slips = model.slip_every && chance % model.slip_every == 0;
    return FIRST_ORDINARY + (slips ? chance >> 32 : (uint64_t)last - 1) % model.period;
}

void script_continue(script model, int32_t *tokens, int length, int count)
{
    uint64_t sum = 0;
    for (int i = 0; i + 1 < length + count; i++) {
        sum += term(tokens[i], i);
        if (i + 1 >= length)
            tokens[i + 1] = predict(model, sum, tokens[i], i);
    }
}

static size_t part_bytes(rq_cache_part part)
{
    return part == RQ_PAGES ? SCRIPT_SIZES.page_bytes : SCRIPT_SIZES.tail_bytes;
}

static uint64_t *slot(rq_backend *base, rq_cache_part part, int index)
{
    scripted_backend *be = (scripted_backend *)base;
    assert_in_range(index, 0, be->slots[part] - 1);
    return (uint64_t *)(be->memory[part] + index * part_bytes(part));
}

static uint64_t sum_pages(rq_backend *base, const rq_span *span)
{
    uint64_t sum = 0;
    for (int start = 0; start < span->position; start += RQ_PAGE_TOKENS) {
        const uint64_t *page = slot(base, RQ_PAGES, span->pages[start / RQ_PAGE_TOKENS]);
        for (int i = 0; i < RQ_MIN(RQ_PAGE_TOKENS, span->position - start); i++)
            sum += page[i];
    }
    return sum;
}

static void run_span(scripted_backend *be, const rq_span *span, const int32_t *tokens, int row,
                     int rounding, bool skips)
{
    uint64_t *ring = slot(&be->base, RQ_TAILS, span->tail);
    uint64_t sum = sum_pages(&be->base, span);
    if (span->position && ring[(span->position - 1) % RING] != sum)
        fail_msg("the tail and the pages disagree at position %d", span->position);
    if (span->position && !be->model.rounds) {
        const int before = span->position - 1;
        const uint64_t *page = slot(&be->base, RQ_PAGES, span->pages[before / RQ_PAGE_TOKENS]);
        assert_int_equal(page[before % RQ_PAGE_TOKENS], term(span->earlier[-1], before));
    }
    ring[LENGTH] = span->position + span->rows;
    if (skips || !span->position)
        ring[SOUND_FROM] = skips ? ring[LENGTH] + rq_reach(&be->network) : 0;
    for (int i = 0, position = span->position; i < span->rows; i++, position++) {
        uint64_t *page = slot(&be->base, RQ_PAGES, span->pages[position / RQ_PAGE_TOKENS]);
        sum += page[position % RQ_PAGE_TOKENS] =
            term(tokens[row + i], position) + (uint64_t)rounding * (row + i + 1);
        ring[position % RING] = sum;
        be->predictions[row + i] = predict(be->model, sum, tokens[row + i], position);
        be->spoilt[row + i] = position + 1 < (int)ring[SOUND_FROM];
    }
}

static void take_time(scripted_backend *be, int rows, double share)
{
    const int every = be->model.stall_every;
    const bool stalls = every && rq_mix64(be->clock_readings++) % every == 0;
    be->now += (stalls ? STALL_FACTOR : 1) * share * (be->batch_seconds + rows * be->row_seconds);
}

/* Like a real drafter, it reads the tail and writes to its spare slots. */
static void draft_span(scripted_backend *be, const rq_span *span, int32_t token)
{
    const script *model = &be->model;
    uint64_t *ring = slot(&be->base, RQ_TAILS, span->tail);
    assert_int_equal(span->rows, be->network.draft.block_size);
    for (int position = span->position; position < span->position + span->rows; position++) {
        const uint64_t sum = ring[(position - 1) % RING] + term(token, position);
        const bool right =
            position >= model->skilled_from && (int)(rq_mix64(~sum) % PERCENT) < model->skill;
        ring[position % RING] = sum;
        token = (predict(*model, sum, token, position) + !right) % SCRIPT_VOCAB;
        be->predictions[be->drafted_rows++] = token;
    }
}

static void run_drafter(scripted_backend *be, const rq_batch *batch)
{
    assert_in_range(batch->rows, 1, RQ_DECODE_ROWS);
    be->drafted_rows = 0;
    for (int i = 0; i < batch->span_count; i++)
        draft_span(be, &batch->spans[i], batch->tokens[be->drafted_rows]);
    take_time(be, batch->rows, be->draft_share);
}

static bool begin(rq_backend *base, const rq_batch *batch, int replay_key)
{
    scripted_backend *be = (scripted_backend *)base;
    const bool skips = replay_key == 0; /* the scheduler has no other use for options */
    assert_true(!skips || be->model.late_layers);
    for (int i = 0; i < batch->span_count; i++)
        be->furthest = RQ_MAX(be->furthest, batch->spans[i].position + batch->spans[i].rows);
    if (rq_is_for_drafter(batch)) {
        run_drafter(be, batch);
        return true;
    }
    assert_in_range(batch->rows, 1, SCRIPT_MAX_ROWS);
    bool prefill = batch->rows > RQ_DECODE_ROWS;
    for (int i = 0; i < batch->span_count; i++)
        prefill |= batch->spans[i].rows > RQ_DECODE_SPAN;
    int row = 0, single_rows = 0;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        run_span(be, span, batch->tokens, row, prefill && be->model.rounds ? batch->rows : 0,
                 skips);
        row += span->rows;
        single_rows += span->rows == 1;
    }
    assert_int_equal(row, batch->rows);
    be->batches++;
    be->prefill_batches += prefill;
    be->single_rows_in_prefill += prefill ? single_rows : 0;
    be->most_spans = RQ_MAX(be->most_spans, batch->span_count);
    be->rows += batch->rows;
    be->skipped_rows += skips ? batch->rows : 0;
    take_time(be, batch->rows, 1);
    return true;
}

static void end(rq_backend *base)
{
    (void)base;
}

static void head(rq_backend *base, const int32_t *rows, int count)
{
    scripted_backend *be = (scripted_backend *)base;
    assert_in_range(count, 1, RQ_MAX_LOGIT_ROWS);
    for (int i = 0; i < count; i++) {
        assert_false(be->spoilt[rows[i]]);
        be->logit_rows[i] = be->predictions[rows[i]];
    }
}

static void expect(rq_backend *base, const rq_batch *batch)
{
    ((scripted_backend *)base)->announced_rows += batch->spans->pages ? 0 : batch->rows;
}

static rq_status finish(rq_backend *base, rq_error *err)
{
    const rq_status failure = ((scripted_backend *)base)->failure;
    return failure ? rq_fail(err, failure, "scripted failure") : RQ_OK;
}

/* The script's token, or the next one that the mask allows. */
static rq_status draw(rq_backend *base, int32_t *tokens, const rq_draw *draws, int count,
                      rq_error *err)
{
    for (int i = 0; i < count; i++) {
        int32_t token = ((scripted_backend *)base)->logit_rows[i];
        while (draws[i].allowed && !(draws[i].allowed[token / 32] >> token % 32 & 1))
            token = (token + 1) % SCRIPT_VOCAB;
        tokens[i] = token;
    }
    return finish(base, err);
}

static rq_status guess(rq_backend *base, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err)
{
    (void)args, (void)draws;
    const scripted_backend *be = (scripted_backend *)base;
    for (int i = 0; i < be->drafted_rows; i++)
        out[i] = (rq_guess){be->predictions[i], 1};
    return finish(base, err);
}

static rq_status logits(rq_backend *base, float *out, int first, int count, rq_error *err)
{
    memset(out, 0, sizeof(float) * count * SCRIPT_VOCAB);
    for (int i = 0; i < count; i++)
        out[i * SCRIPT_VOCAB + ((scripted_backend *)base)->logit_rows[first + i]] = LIKELIEST_LOGIT;
    return finish(base, err);
}

static const uint64_t *sound_slot(rq_backend *base, rq_cache_part part, int index)
{
    const uint64_t *words = slot(base, part, index);
    assert_true(part == RQ_PAGES || words[LENGTH] >= words[SOUND_FROM]);
    return words;
}

static void cache_read(rq_backend *base, void *out, rq_cache_range range)
{
    memcpy(out, (const uint8_t *)sound_slot(base, range.part, range.index) + range.offset,
           range.size);
}

static void cache_write(rq_backend *base, const void *in, rq_cache_range range)
{
    if (range.part == RQ_TAILS && range.offset) /* a skipped window, of which it has none */
        return;
    memcpy((uint8_t *)slot(base, range.part, range.index) + range.offset, in, range.size);
}

static void cache_copy(rq_backend *base, rq_cache_part part, int to, int from)
{
    assert_int_not_equal(to, from);
    memcpy(slot(base, part, to), sound_slot(base, part, from), part_bytes(part));
}

static const rq_backend_ops OPS = {
    .begin = begin,
    .end = end,
    .head = head,
    .draw = draw,
    .guess = guess,
    .logits = logits,
    .finish = finish,
    .cache_read = cache_read,
    .cache_write = cache_write,
    .cache_copy = cache_copy,
    .expect = expect,
};

scripted_backend *scripted_open(script model, int pages, int tails)
{
    scripted_backend *be = malloc(sizeof *be);
    *be = (scripted_backend){
        .base = {&OPS},
        .network.shape.vocab = SCRIPT_VOCAB,
        .network.draft = {model.drafter,
                          .block_size = model.drafter == RQ_DRAFTER_DSPARK ? DSPARK_BLOCK : 1},
        .model = model,
        .draft_share = 0.15,
        .batch_seconds = 3e-3,
        .row_seconds = 1e-4,
        .memory = {[RQ_TAILS] = calloc(tails, SCRIPT_SIZES.tail_bytes),
                   [RQ_PAGES] = calloc(pages, SCRIPT_SIZES.page_bytes)},
        .slots = {[RQ_TAILS] = tails, [RQ_PAGES] = pages},
    };
    if (model.late_layers) {
        be->network.architecture = RQ_ARCH_V41;
        be->network.layers = be->layers;
        be->network.layer_count = 1 + model.late_layers;
        for (int i = 0; i < be->network.layer_count; i++)
            be->layers[i].plan = (rq_layer_plan){.layer = i, .ratio = 1};
    }
    return be;
}

void scripted_close(scripted_backend *be)
{
    free(be->memory[RQ_TAILS]);
    free(be->memory[RQ_PAGES]);
    free(be);
}
