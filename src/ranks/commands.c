#include "ranks/commands.h"

#include <arpa/inet.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "base/host.h"
#include "format/catalog.h"
#include "model/skipping.h"

enum { MOST_ROWS = 1 << 16, MOST_SLOTS = 1 << 24 };

/* ---- Starting ---- */

void rq_take_address(rq_address *out, rq_fields *in)
{
    static const struct in6_addr ANY;
    struct in6_addr bytes = ANY;
    rq_take_text(out->text, sizeof out->text, in, "address");
    const int family = strchr(out->text, ':') ? AF_INET6 : AF_INET;
    rq_fields_expect(in, "address",
                     inet_pton(family, out->text, &bytes) == 1 &&
                         memcmp(&bytes, &ANY, sizeof bytes) != 0);
}

void rq_put_machine(rq_buffer *out, const rq_machine *machine)
{
    rq_put_number(out, machine->threads);
    rq_put_number(out, (int64_t)machine->free_bytes);
    rq_put_text(out, machine->own.text);
    rq_put_text(out, machine->leader.text);
}

void rq_take_machine(rq_machine *out, rq_fields *in)
{
    out->threads = rq_take_number(in, "threads", 1, RQ_MAX_CPUS);
    out->free_bytes = rq_take_number(in, "free memory", 0, INT64_MAX);
    rq_take_address(&out->own, in);
    rq_take_address(&out->leader, in);
}

void rq_put_cards(rq_buffer *out, const rq_cards *cards)
{
    rq_put_number(out, cards->count);
    for (const rq_device_info *card = cards->of; card < cards->of + cards->count; card++) {
        rq_put_text(out, card->name);
        rq_put_number(out, card->number);
        rq_put_number(out, (int64_t)card->identity);
        rq_put_number(out, (int64_t)card->free_bytes);
        rq_put_number(out, (int64_t)card->bandwidth);
        rq_put_number(out, card->preferred_rows);
        rq_put_number(out, card->unified);
    }
    rq_put_text(out, cards->refusal);
}

static void take_printable(char *out, size_t capacity, rq_fields *in, const char *name)
{
    size_t size;
    const char *text = rq_take_bytes(&size, in, name, capacity - 1);
    rq_copy_printable(out, capacity, text, size);
}

void rq_take_cards(rq_cards *out, rq_fields *in)
{
    static const int64_t LARGEST = INT64_C(1) << 50; /* of bytes, and of bytes a second */
    *out = (rq_cards){.count = rq_take_number(in, "cards", 0, RQ_MAX_RANKS)};
    for (rq_device_info *card = out->of; card < out->of + out->count; card++) {
        take_printable(card->name, sizeof card->name, in, "card's name");
        card->number = rq_take_number(in, "card", 0, RQ_MAX_CARDS - 1);
        card->identity = rq_take_number(in, "card's identity", INT64_MIN, INT64_MAX);
        card->free_bytes = rq_take_number(in, "free memory", 0, LARGEST);
        card->bandwidth = (double)rq_take_number(in, "bandwidth", 0, LARGEST);
        card->preferred_rows = rq_take_number(in, "batch size", RQ_DECODE_ROWS, MOST_ROWS);
        card->unified = rq_take_flag(in, "kind of memory");
    }
    take_printable(out->refusal, sizeof out->refusal, in, "refusal");
}

void rq_put_open(rq_buffer *out, const rq_open_command *command)
{
    const rq_origin *origin = &command->origin;
    rq_put_text(out, origin->path.text);
    rq_put_text(out, origin->engram.text);
    rq_put_text(out, origin->preset);
    rq_put_number(out, origin->layers);
    rq_put_number(out, origin->experts);
    rq_put_number(out, origin->vocab);
    rq_put_number(out, (int64_t)origin->engram_bytes);
    rq_put_number(out, origin->skewed);
    rq_put_number(out, origin->overlap_experts);
    rq_put_number(out, command->drafter);
    rq_put_text(out, command->drafter_path.text);
}

void rq_take_open(rq_open_command *out, rq_fields *in)
{
    rq_origin *origin = &out->origin;
    rq_take_text(origin->path.text, sizeof origin->path.text, in, "model's path");
    rq_take_text(origin->engram.text, sizeof origin->engram.text, in, "Engram's path");
    rq_take_text(origin->preset, sizeof origin->preset, in, "preset");
    origin->layers = rq_take_number(in, "layers", 0, INT_MAX);
    origin->experts = rq_take_number(in, "experts", 0, RQ_MAX_EXPERTS);
    origin->vocab = rq_take_number(in, "vocabulary", 0, INT_MAX);
    origin->engram_bytes = rq_take_number(in, "Engram's size", 0, INT64_MAX);
    origin->skewed = rq_take_flag(in, "routing");
    origin->overlap_experts = rq_take_flag(in, "overlap");
    out->drafter = origin->drafter = rq_take_number(in, "drafter", 0, RQ_DRAFTER_DSPARK);
    rq_take_text(out->drafter_path.text, sizeof out->drafter_path.text, in, "drafter's path");
}

static void put_experts(rq_buffer *out, const rq_expert_options *experts)
{
    rq_put_number(out, experts->on_host);
    rq_put_number(out, experts->copied);
    rq_put_number(out, experts->fixed);
    rq_put_number(out, experts->on_disk);
    rq_put_number(out, experts->unpinned);
    rq_put_number(out, (int64_t)experts->cache_bytes);
    rq_put_text(out, experts->counts.text);
}

static void take_experts(rq_expert_options *out, rq_fields *in, int all, bool on_gpu)
{
    out->on_host = rq_take_number(in, "experts on the host", 0, on_gpu ? all : 0);
    out->copied = rq_take_number(in, "copied experts", 0, on_gpu ? out->on_host : all);
    out->fixed = rq_take_flag(in, "placement");
    out->on_disk = rq_take_flag(in, "tier");
    out->unpinned = rq_take_flag(in, "pinning");
    out->cache_bytes = rq_take_number(in, "experts' cache", 0, INT64_MAX);
    rq_take_text(out->counts.text, sizeof out->counts.text, in, "counts' path");
}

void rq_put_load(rq_buffer *out, const rq_load_command *command)
{
    const rq_backend_options *options = &command->options;
    rq_put_number(out, command->count);
    rq_put_number(out, command->rank);
    for (rq_unit_kind kind = 0; kind < RQ_UNIT_KINDS; kind++) {
        rq_put_number(out, command->range.first[kind]);
        rq_put_number(out, command->range.end[kind]);
    }
    rq_put_number(out, options->exact);
    rq_put_number(out, options->fp8);
    rq_put_number(out, options->threads);
    rq_put_number(out, options->max_rows);
    rq_put_number(out, options->context);
    rq_put_number(out, options->tails);
    rq_put_number(out, options->pages);
    rq_put_number(out, (int64_t)options->engram_cache);
    rq_put_number(out, command->on_gpu);
    rq_put_number(out, command->shared_cards);
    rq_put_number(out, options->device_number);
    rq_put_number(out, options->processors);
    rq_put_number(out, options->shared_memory);
    put_experts(out, &options->experts);
}

void rq_take_load(rq_load_command *out, rq_fields *in, const rq_network *network)
{
    *out = (rq_load_command){.count = rq_take_number(in, "ranks", 2, RQ_MAX_RANKS)};
    out->rank = rq_take_number(in, "rank", 1, out->count - 1);
    for (rq_unit_kind kind = 0; kind < RQ_UNIT_KINDS; kind++) {
        const int units = rq_all_units(&network->shape, kind);
        out->range.first[kind] = rq_take_number(in, "shard", 0, units - 1);
        out->range.end[kind] = rq_take_number(in, "shard", out->range.first[kind] + 1, units);
    }
    rq_backend_options *options = &out->options;
    options->exact = rq_take_flag(in, "mode");
    options->fp8 = rq_take_flag(in, "choice of FP8");
    options->threads = rq_take_number(in, "threads", 1, RQ_MAX_CPUS);
    options->max_rows = rq_take_number(in, "batch size", RQ_DECODE_ROWS, MOST_ROWS);
    options->context = rq_take_number(in, "context", 1, RQ_MAX_CONTEXT);
    options->tails = rq_take_number(in, "tails", 1, MOST_SLOTS);
    options->pages = rq_take_number(in, "pages", 1, MOST_SLOTS);
    options->engram_cache = rq_take_number(in, "Engram's cache", 0, INT64_MAX);
    out->on_gpu = rq_take_flag(in, "device");
    out->shared_cards = rq_take_flag(in, "sharing of cards");
    options->device_number = rq_take_number(in, "card", 0, RQ_MAX_CARDS - 1);
    options->processors = rq_take_number(in, "processors", 0, INT_MAX);
    options->shared_memory = rq_take_number(in, "shared memory", 0, INT_MAX);
    take_experts(&options->experts, in, rq_all_experts(network), out->on_gpu);
}

void rq_put_endpoints(rq_buffer *out, const rq_endpoint *endpoints, int count)
{
    for (int rank = 0; rank < count; rank++)
        rq_put_bytes(out, endpoints[rank].bytes, endpoints[rank].size);
}

void rq_take_endpoints(rq_endpoint *out, int count, rq_fields *in)
{
    for (int rank = 0; rank < count; rank++) {
        size_t size;
        const char *bytes = rq_take_bytes(&size, in, "endpoint", sizeof out->bytes);
        out[rank].size = size;
        memcpy(out[rank].bytes, bytes, size);
    }
}

/* ---- Batches ---- */

static int pages_for(int tokens)
{
    return RQ_CEIL_DIV(tokens, RQ_PAGE_TOKENS);
}

rq_status rq_command_room_init(rq_command_room *out, const rq_network *network,
                               const rq_backend_options *options, rq_error *err)
{
    *out = (rq_command_room){
        .network = network,
        .options = *options,
        .sizes = rq_cache_layout(NULL, network, options->exact),
        .tokens = calloc(options->max_rows, sizeof(int32_t)),
        .pages = calloc((size_t)RQ_DECODE_ROWS * pages_for(options->context), sizeof(int32_t)),
    };
    return out->tokens && out->pages ? RQ_OK : rq_fail_memory(err);
}

void rq_command_room_free(rq_command_room *room)
{
    free(room->pages);
    free(room->tokens);
}

/* Only Engram reads the tokens before a span, and a drafter has none. */
static bool looks_back(const rq_network *network, rq_pass_kind kind)
{
    return network->token_classes && kind != RQ_PASS_DRAFTER;
}

static void put_tokens(rq_buffer *out, const rq_span *span, const int32_t *tokens, bool earlier)
{
    const int before = RQ_MIN(span->position, RQ_NGRAM - 1);
    rq_put_number(out, span->position);
    rq_put_number(out, span->rows);
    rq_put_bytes(out, tokens, span->rows * sizeof *tokens);
    if (earlier)
        rq_put_bytes(out, before ? span->earlier - before : tokens, before * sizeof *tokens);
}

/* Adds a span to the room's batch. */
static rq_span *take_tokens(rq_command_room *room, rq_fields *in, bool earlier)
{
    const int context = room->options.context, vocab = room->network->shape.vocab;
    rq_batch *batch = &room->batch;
    int32_t *past_earlier = room->earlier[batch->span_count] + RQ_NGRAM - 1;
    rq_span *span = &room->spans[batch->span_count++];
    *span = (rq_span){.position = rq_take_number(in, "position", 0, context - 1)};
    const int most = RQ_MIN(context - span->position, room->options.max_rows - batch->rows);
    span->rows = rq_take_number(in, "rows", 1, most);
    if (in->wrong)
        return span;
    rq_take_indices(room->tokens + batch->rows, span->rows, in, "tokens", vocab);
    batch->rows += span->rows;
    if (earlier) {
        const int before = RQ_MIN(span->position, RQ_NGRAM - 1);
        rq_take_indices(past_earlier - before, before, in, "earlier tokens", vocab);
        span->earlier = past_earlier;
    }
    return span;
}

void rq_put_pass(rq_buffer *out, rq_pass_command command, const rq_network *network,
                 const rq_batch *batch)
{
    rq_put_number(out, command.kind);
    rq_put_number(out, command.with_drafter);
    rq_put_number(out, command.replays);
    rq_put_number(out, batch->span_count);
    const int32_t *tokens = batch->tokens;
    for (const rq_span *span = batch->spans; span < batch->spans + batch->span_count; span++) {
        put_tokens(out, span, tokens, looks_back(network, command.kind));
        rq_put_number(out, span->tail);
        if (command.kind != RQ_PASS_DRAFTER)
            rq_put_bytes(out, span->pages,
                         pages_for(span->position + span->rows) * sizeof *span->pages);
        tokens += span->rows;
    }
}

static void take_span(rq_command_room *room, rq_fields *in, rq_pass_kind kind)
{
    int32_t *pages = room->pages + room->batch.span_count * pages_for(room->options.context);
    rq_span *span = take_tokens(room, in, looks_back(room->network, kind));
    span->tail = rq_take_number(in, "tail", 0, room->options.tails - 1);
    for (const rq_span *other = room->spans; other < span; other++)
        rq_fields_expect(in, "tail", other->tail != span->tail);
    if (kind == RQ_PASS_DRAFTER) {
        rq_fields_expect(in, "rows",
                         span->rows == room->network->draft.block_size &&
                             room->batch.rows <= RQ_DECODE_ROWS);
        return;
    }
    rq_take_indices(pages, pages_for(span->position + span->rows), in, "pages",
                    room->options.pages);
    span->pages = pages;
}

rq_pass_command rq_take_pass(rq_command_room *room, rq_fields *in)
{
    rq_pass_command command = {.kind = rq_take_number(in, "pass", 0, RQ_PASS_DRAFTER)};
    rq_fields_expect(in, "pass", command.kind != RQ_PASS_SKIPS || rq_reach(room->network));
    command.with_drafter = rq_take_number(in, "drafter", command.kind == RQ_PASS_DRAFTER,
                                          room->network->draft.kind != RQ_DRAFTER_NONE);
    command.replays = rq_take_number(in, "replay", 0, command.kind != RQ_PASS_SKIPS);
    const int spans = rq_take_number(in, "spans", 1, RQ_DECODE_ROWS);
    room->batch = (rq_batch){.tokens = room->tokens, .spans = room->spans};
    while (room->batch.span_count < spans)
        take_span(room, in, command.kind);
    return command;
}

void rq_put_announcement(rq_buffer *out, const rq_span *span, const int32_t *tokens)
{
    put_tokens(out, span, tokens, true);
}

void rq_take_announcement(rq_command_room *room, rq_fields *in)
{
    room->batch = (rq_batch){.tokens = room->tokens, .spans = room->spans};
    take_tokens(room, in, true);
}

/* ---- The cache ---- */

static int take_slot(const rq_command_room *room, rq_fields *in, rq_cache_part part)
{
    return part == RQ_TAILS ? rq_take_number(in, "tail", 0, room->options.tails - 1)
                            : rq_take_number(in, "page", 0, room->options.pages - 1);
}

void rq_put_cache_write(rq_buffer *out, rq_cache_range range, const void *bytes)
{
    rq_put_number(out, range.part);
    rq_put_number(out, range.index);
    rq_put_number(out, (int64_t)range.offset);
    rq_put_bytes(out, bytes, range.size);
}

const void *rq_take_cache_write(rq_cache_range *out, const rq_command_room *room, rq_fields *in)
{
    out->part = rq_take_number(in, "part of the cache", RQ_TAILS, RQ_PAGES);
    const size_t whole = out->part == RQ_TAILS ? room->sizes.tail_bytes : room->sizes.page_bytes;
    out->index = take_slot(room, in, out->part);
    out->offset = rq_take_number(in, "offset", 0, (int64_t)whole);
    return rq_take_bytes(&out->size, in, "size", whole - out->offset);
}

void rq_put_cache_copy(rq_buffer *out, rq_copy_command command)
{
    rq_put_number(out, command.part);
    rq_put_number(out, command.to);
    rq_put_number(out, command.from);
}

rq_copy_command rq_take_cache_copy(const rq_command_room *room, rq_fields *in)
{
    rq_copy_command command = {.part = rq_take_number(in, "part of the cache", RQ_TAILS, RQ_PAGES)};
    command.to = take_slot(room, in, command.part);
    command.from = take_slot(room, in, command.part);
    return command;
}
