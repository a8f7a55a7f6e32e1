#include "ranks/leader.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "format/catalog.h"
#include "ranks/channel.h"
#include "ranks/division.h"
#include "ranks/fingerprint.h"
#include "ranks/member.h"
#include "ranks/workers.h"

enum { WRITE_BYTES = RQ_MAX_MESSAGE_BYTES / 2 };
/* When a rank dies, its sockets and its channel break together, and the channel can tell why. */
static const double VERDICT_SECONDS = 3;

typedef struct {
    rq_backend_ops ops; /* first, since it is all that the back end points to */
    const rq_backend_ops *own;
    const rq_device *device;
    rq_rank_plans plans;
    rq_backend_options options;
    rq_workers *workers;
    rq_member member;

    rq_buffer command;
    int unanswered;  /* commands, by each worker */
    bool in_pass;    /* the workers now do for themselves all that the leader does */
    rq_error spoilt; /* why a step went wrong, until a call that waits reports it */
} leader;

static leader *leader_of(const rq_backend *be)
{
    return (leader *)be->ops;
}

static bool has_failed(const leader *l)
{
    return rq_workers_failure(l->workers, NULL) != RQ_OK;
}

static void send_to(leader *l, int rank, rq_message_kind kind)
{
    rq_workers_send(l->workers, rank, kind, &l->command);
    rq_buffer_truncate(&l->command, 0);
}

static void send_to_all(leader *l, rq_message_kind kind)
{
    for (int rank = 1; rank < l->plans.count; rank++)
        rq_workers_send(l->workers, rank, kind, &l->command);
    rq_buffer_truncate(&l->command, 0);
}

/* ---- Commands ---- */

static void command_all(leader *l, rq_message_kind kind)
{
    send_to_all(l, kind);
    l->unanswered++;
}

static const rq_network *lead(rq_backend *be, const rq_network *network, const rq_batch *batch,
                              bool skips, bool replays)
{
    leader *l = leader_of(be);
    rq_pass_command pass = {skips ? RQ_PASS_SKIPS : RQ_PASS_MODEL, network->draft.kind, replays};
    if (rq_is_for_drafter(batch))
        pass.kind = RQ_PASS_DRAFTER;
    rq_put_pass(&l->command, pass, network, batch);
    command_all(l, RQ_COMMAND_PASS);
    l->in_pass = true;
    l->member.link->uncounted_rows = batch->rows;
    return rq_member_network(&l->member, pass.with_drafter);
}

/* A step that is on record would still use the link. */
static bool begin(rq_backend *be, const rq_batch *batch, int replay_key)
{
    return leader_of(be)->own->begin(be, batch, has_failed(leader_of(be)) ? 0 : replay_key);
}

static void end(rq_backend *be)
{
    leader_of(be)->own->end(be);
    leader_of(be)->in_pass = false;
}

static void expect(rq_backend *be, const rq_batch *batch)
{
    leader *l = leader_of(be);
    l->own->expect(be, batch);
    if (l->in_pass || !l->member.alone.token_classes)
        return;
    rq_span span = batch->spans[0];
    span.rows = RQ_MIN(span.rows, RQ_MIN(l->options.max_rows, l->options.context - span.position));
    if (span.rows <= 0)
        return;
    rq_put_announcement(&l->command, &span, batch->tokens);
    command_all(l, RQ_COMMAND_ANNOUNCE);
}

static void cache_write(rq_backend *be, const void *in, rq_cache_range range)
{
    leader *l = leader_of(be);
    l->own->cache_write(be, in, range);
    for (size_t at = 0; !l->in_pass && at < range.size; at += WRITE_BYTES) {
        const rq_cache_range piece = {range.part, range.index, range.offset + at,
                                      RQ_MIN(range.size - at, (size_t)WRITE_BYTES)};
        rq_put_cache_write(&l->command, piece, (const char *)in + at);
        command_all(l, RQ_COMMAND_CACHE_WRITE);
    }
}

static void cache_copy(rq_backend *be, rq_cache_part part, int to, int from)
{
    leader *l = leader_of(be);
    rq_put_cache_copy(&l->command, (rq_copy_command){part, to, from});
    command_all(l, RQ_COMMAND_CACHE_COPY);
    l->own->cache_copy(be, part, to, from);
}

/* A CPU can take minutes over a batch, so the rest of one that has failed leaves out what takes
 * long. */
#define UNLESS_FAILED(name)                                                                        \
    static void name##_unless_failed(rq_backend *be, const rq_##name##_args *args)                 \
    {                                                                                              \
        if (!has_failed(leader_of(be)))                                                            \
            leader_of(be)->own->name(be, args);                                                    \
    }
UNLESS_FAILED(mix)
UNLESS_FAILED(multiply)
UNLESS_FAILED(store)
UNLESS_FAILED(select)
UNLESS_FAILED(attend)
UNLESS_FAILED(look_up)

/* ---- The calls that wait ---- */

static void take_answer(leader *l, int rank)
{
    char text[sizeof l->spoilt.message], shown[sizeof text];
    rq_fields answer = rq_workers_receive(l->workers, rank);
    rq_take_text(text, sizeof text, &answer, "result");
    rq_workers_check(l->workers, rank, &answer);
    if (!text[0] || l->spoilt.status != RQ_OK)
        return;
    rq_copy_printable(shown, sizeof shown, text, strlen(text));
    rq_error_set(&l->spoilt, RQ_ERR_FORMAT, "rank %d (%s): %s", rank, l->plans.of[rank].host,
                 shown);
}

/* The workers would wait for ever for the sums of a device that has stopped. */
static void check_own_device(leader *l, rq_status status, const rq_error *err)
{
    if (status == RQ_ERR_DEVICE || status == RQ_ERR_MEMORY)
        rq_workers_fail(l->workers, 0, "failed: %s", err ? err->message : "its device has stopped");
}

/* No result is good until every worker has vouched for its part. `status` is the leader's own. */
static rq_status settle(leader *l, rq_status status, rq_error *err)
{
    check_own_device(l, status, err);
    for (; l->unanswered; l->unanswered--)
        for (int rank = 1; rank < l->plans.count; rank++)
            take_answer(l, rank);
    const rq_status spoilt = l->spoilt.status;
    l->spoilt.status = RQ_OK;
    RQ_TRY(rq_workers_failure(l->workers, err));
    RQ_TRY(status);
    return spoilt == RQ_OK ? RQ_OK : rq_fail(err, spoilt, "%s", l->spoilt.message);
}

static rq_status draw(rq_backend *be, int32_t *tokens, const rq_draw *draws, int count,
                      rq_error *err)
{
    return settle(leader_of(be), leader_of(be)->own->draw(be, tokens, draws, count, err), err);
}

static rq_status logits(rq_backend *be, float *out, int first, int count, rq_error *err)
{
    return settle(leader_of(be), leader_of(be)->own->logits(be, out, first, count, err), err);
}

static rq_status finish(rq_backend *be, rq_error *err)
{
    return settle(leader_of(be), leader_of(be)->own->finish(be, err), err);
}

static rq_status guess(rq_backend *be, rq_guess *out, const rq_guess_args *args,
                       const rq_draw *draws, rq_error *err)
{
    return settle(leader_of(be), leader_of(be)->own->guess(be, out, args, draws, err), err);
}

static rq_status put(rq_backend *be, const void *in, int layer, rq_activation which, rq_error *err)
{
    (void)in, (void)layer, (void)which;
    rq_workers_fail(leader_of(be)->workers, 0, "cannot change an activation on several ranks");
    return rq_workers_failure(leader_of(be)->workers, err);
}

/* All measure at once, since some may share a machine. */
static rq_status bandwidth(rq_backend *be, double *out, rq_error *err)
{
    leader *l = leader_of(be);
    RQ_TRY(finish(be, err));
    send_to_all(l, RQ_COMMAND_BANDWIDTH);
    const rq_status status = l->own->bandwidth(be, out, err);
    for (int rank = 1; rank < l->plans.count; rank++) {
        rq_fields answer = rq_workers_receive(l->workers, rank);
        *out += (double)rq_take_number(&answer, "bandwidth", 0, INT64_MAX);
        rq_workers_check(l->workers, rank, &answer);
    }
    return settle(l, status, err);
}

/* ---- Opening ---- */

static void free_leader(leader *l)
{
    rq_workers_dismiss(l->workers);
    rq_member_close(&l->member);
    rq_workers_close(l->workers);
    rq_buffer_free(&l->command);
    free(l);
}

static void close_ranks(rq_backend *be)
{
    leader *l = leader_of(be);
    be->ops = l->own;
    free_leader(l);
}

static void replace_operations(leader *l)
{
    rq_backend_ops *ops = &l->ops;
    l->own = l->member.be->ops;
    l->member.be->ops = ops;
    *ops = *l->own;
    ops->close = close_ranks;
    ops->lead = lead;
    ops->begin = begin;
    ops->end = end;
    ops->expect = expect;
    ops->cache_write = cache_write;
    ops->cache_copy = cache_copy;
    ops->draw = draw;
    ops->logits = logits;
    ops->finish = finish;
    ops->guess = guess;
    ops->put = put;
    ops->bandwidth = bandwidth;
    if (!l->device->is_host)
        return;
    ops->mix = mix_unless_failed;
    ops->multiply = multiply_unless_failed;
    ops->store = store_unless_failed;
    ops->select = select_unless_failed;
    ops->attend = attend_unless_failed;
    ops->look_up = look_up_unless_failed;
}

static void note_lost_peer(void *user, int peer, const char *reason)
{
    static const struct timespec PAUSE = {.tv_nsec = 1000000};
    leader *l = user;
    for (const double end = rq_seconds() + VERDICT_SECONDS; !has_failed(l) && rq_seconds() < end;)
        nanosleep(&PAUSE, NULL);
    if (peer == RQ_UNKNOWN_RANK)
        rq_workers_fail(l->workers, 0, "cannot reach the other ranks: %s", reason);
    else
        rq_workers_fail(l->workers, peer, "cannot be reached: %s", reason);
}

/* A worker may start in another folder. Links stay, since a model's other parts lie beside them. */
static rq_path from_root(const char *path)
{
    rq_path folder;
    if (!path[0] || path[0] == '/' || !realpath(".", folder.text))
        return rq_path_format("%s", path);
    return rq_path_format("%s/%s", folder.text, path);
}

static rq_status open_models(leader *l, const rq_network *network, rq_error *err)
{
    const rq_model *model = l->plans.model;
    rq_open_command open = {*rq_model_origin(model), .drafter = network->draft.kind};
    open.origin.path = from_root(open.origin.path.text);
    open.origin.engram = from_root(open.origin.engram.text);
    if (open.drafter && !rq_is_same_file(rq_model_drafter_path(model), open.origin.path.text))
        open.drafter_path = from_root(rq_model_drafter_path(model));
    rq_put_open(&l->command, &open);
    send_to_all(l, RQ_COMMAND_OPEN);

    const int64_t own = (int64_t)rq_network_fingerprint(network);
    for (int rank = 1; rank < l->plans.count; rank++) {
        rq_fields answer = rq_workers_receive(l->workers, rank);
        const int64_t theirs = rq_take_number(&answer, "fingerprint", INT64_MIN, INT64_MAX);
        rq_workers_check(l->workers, rank, &answer);
        if (theirs != own)
            rq_workers_fail(l->workers, rank,
                            "has other weights or settings in %s%s; copy this machine's there",
                            open.origin.path.text, open.drafter ? " or its drafter" : "");
    }
    return rq_workers_failure(l->workers, err);
}

static rq_load_command load_command(const leader *l, int rank)
{
    const rq_rank_share *share = &l->plans.of[rank].share;
    rq_load_command load = {rank,       l->plans.count,      share->range,
                            l->options, !l->device->is_host, rq_ranks_share_cards(&l->plans)};
    rq_expert_options *experts = &load.options.experts;
    load.options.device_number = l->plans.of[rank].info.number;
    load.options.threads = share->threads;
    load.options.engram_cache = share->engram_cache;
    experts->on_host = share->on_host;
    experts->copied = share->copied;
    experts->on_disk = share->on_disk;
    experts->cache_bytes = share->cache_bytes;
    experts->counts = from_root(experts->counts.text);
    if (rank && experts->counts.text[0] && !experts->fixed) /* each keeps its own up to date */
        experts->counts = rq_path_format("%s.rank-%d", experts->counts.text, rank);
    return load;
}

static rq_status wait_for_all(leader *l, rq_error *err)
{
    for (int rank = 1; rank < l->plans.count; rank++) {
        const rq_fields answer = rq_workers_receive(l->workers, rank);
        rq_workers_check(l->workers, rank, &answer);
    }
    return rq_workers_failure(l->workers, err);
}

static rq_status load_shards(leader *l, const rq_network *network, rq_error *err)
{
    const rq_member_options own = {l->device,          rq_workers_program(l->workers),
                                   l->plans.model,     network,
                                   load_command(l, 0), {note_lost_peer, l}};
    for (int rank = 1; rank < l->plans.count; rank++) {
        const rq_load_command load = load_command(l, rank);
        rq_put_load(&l->command, &load);
        send_to(l, rank, RQ_COMMAND_LOAD);
    }
    RQ_TRY(rq_member_open(&l->member, &own, err));
    return wait_for_all(l, err);
}

static bool is_local(const leader *l, int rank)
{
    return strcmp(l->plans.of[rank].host, RQ_LOCAL_HOST) == 0;
}

/* Loopback, unless another machine must reach this one: then on the interface that the user named,
 * or where the SSH connection came from. */
static rq_status find_local_address(rq_address *out, const leader *l, const rq_machine *machines,
                                    rq_error *err)
{
    if (l->plans.options.interface_name)
        return rq_interface_address(out, l->plans.options.interface_name, err);
    *out = (rq_address){RQ_LOOPBACK};
    for (int rank = l->plans.count - 1; rank > 0; rank--)
        if (!is_local(l, rank))
            *out = machines[rank].leader;
    return RQ_OK;
}

/* Each rank has an endpoint for each other. The leader gathers them all, and deals them out. */
static rq_status connect_ranks(leader *l, const rq_machine *machines, const char *local,
                               rq_error *err)
{
    const int count = l->plans.count;
    const char *named = l->plans.options.interface_name;
    rq_link *link = l->member.link;
    rq_endpoint waiting[RQ_MAX_RANKS][RQ_MAX_RANKS] = {{{0}}}, theirs[RQ_MAX_RANKS];
    RQ_TRY(link->ops->listen(link, waiting[0], local, err));
    rq_workers_guard(l->workers, link);
    for (int rank = 1; rank < count; rank++) {
        rq_put_text(&l->command, is_local(l, rank) ? local : machines[rank].own.text);
        rq_put_text(&l->command, named ? named : "");
        send_to(l, rank, RQ_COMMAND_LISTEN);
        rq_fields answer = rq_workers_receive(l->workers, rank);
        rq_take_endpoints(waiting[rank], count, &answer);
        rq_workers_check(l->workers, rank, &answer);
    }
    RQ_TRY(rq_workers_failure(l->workers, err));
    for (int rank = count - 1; rank >= 0; rank--) {
        for (int other = 0; other < count; other++)
            theirs[other] = waiting[other][rank];
        if (rank) {
            rq_put_endpoints(&l->command, theirs, count);
            send_to(l, rank, RQ_COMMAND_CONNECT);
        }
    }
    link->ops->connect(link, theirs);
    return rq_workers_failure(l->workers, err);
}

static rq_status time_link(leader *l, rq_error *err)
{
    rq_sum_times times;
    const rq_status status = rq_link_time(&times, l->member.link, l->member.be, &l->options, err);
    RQ_TRY(rq_workers_failure(l->workers, err));
    RQ_TRY(status);
    RQ_TRY(wait_for_all(l, err));
    const double sums = 2.0 * l->member.alone.layer_count;
    char message[200];
    snprintf(message, sizeof message,
             "a sum over %d ranks takes %.0f microseconds, so the link allows at most %.0f t/s in "
             "decode and %.0f in prefill",
             l->plans.count, 1e6 * times.decode, 1 / (sums * times.decode),
             1 / (sums * times.prefill));
    if (l->options.notify)
        l->options.notify(message);
    return RQ_OK;
}

static rq_status start(leader *l, const rq_network *network, rq_error *err)
{
    rq_machine machines[RQ_MAX_RANKS];
    rq_address local;
    RQ_TRY(rq_workers_open(&l->workers, &l->plans, err));
    for (int rank = 1; rank < l->plans.count; rank++)
        rq_workers_start(l->workers, rank);
    for (int rank = 1; rank < l->plans.count; rank++)
        machines[rank] = rq_workers_greet(l->workers, rank);
    RQ_TRY(find_local_address(&local, l, machines, err));
    RQ_TRY(open_models(l, network, err));
    RQ_TRY(load_shards(l, network, err));
    RQ_TRY(connect_ranks(l, machines, local.text, err));
    return time_link(l, err);
}

rq_status rq_ranks_open(rq_backend **out, const rq_network *network, const rq_plan *plan,
                        rq_error *err)
{
    if (!plan->ranks.count)
        return plan->device->open(out, network, &plan->options, err);
    *out = NULL;
    leader *l = calloc(1, sizeof *l);
    if (!l)
        return rq_fail_memory(err);
    l->device = plan->device;
    l->plans = plan->ranks;
    l->options = plan->options;
    rq_error why;
    const rq_status status = start(l, network, &why);
    if (status != RQ_OK) {
        const bool unasked = !plan->ranks.options.gpus && !plan->ranks.options.hosts;
        free_leader(l);
        return rq_fail(err, status, "%s%s", why.message,
                       unasked ? "; --gpus 0 keeps to one card" : "");
    }
    replace_operations(l);
    *out = l->member.be;
    return RQ_OK;
}

rq_status rq_ranks_failure(const rq_backend *be, rq_error *err)
{
    return be->ops->lead == lead ? rq_workers_failure(leader_of(be)->workers, err) : RQ_OK;
}

rq_sum_counts rq_ranks_counts(const rq_backend *be, bool prefill)
{
    return be->ops->lead == lead ? leader_of(be)->member.link->counts[prefill] : (rq_sum_counts){0};
}
