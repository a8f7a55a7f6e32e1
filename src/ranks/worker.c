#include "ranks/worker.h"

#include <stdio.h>
#include <unistd.h>

#include "base/host.h"
#include "model/forward.h"
#include "ranks/channel.h"
#include "ranks/fingerprint.h"
#include "ranks/member.h"

/* In seconds: the silence after which a worker gives up a leader on another machine, and the time
 * that it leaves the leader to notice for itself that a third rank has gone. */
enum { PATIENCE = 30, BLAME_SECONDS = 4 };

typedef struct {
    const rq_worker_options *options;
    rq_channel *channel;
    rq_buffer command, answer;
    rq_model *model;
    rq_member member;
    int count; /* of ranks */
    rq_command_room room;
} follower;

static void note_break(void *user, rq_channel_fault fault, const char *reason)
{
    const follower *f = user;
    rq_error failure;
    rq_error_set(&failure, RQ_ERR_IO, "the leader %s", reason);
    f->options->quit(fault == RQ_CHANNEL_ENDED ? NULL : &failure);
}

static void note_lost_peer(void *user, int peer, const char *reason)
{
    const follower *f = user;
    rq_error failure;
    rq_error_set(&failure, RQ_ERR_IO, "cannot reach rank %d: %s", peer, reason);
    sleep(BLAME_SECONDS);
    f->options->quit(&failure);
}

/* Answers the last command, and waits for the next. */
static rq_status take_turn(int *kind, rq_fields *in, follower *f, rq_error *err)
{
    if (f->answer.failed)
        return rq_fail_memory(err);
    if (!rq_channel_send(f->channel, RQ_ANSWER, &f->answer) ||
        !rq_channel_receive(f->channel, kind, &f->command))
        return rq_fail(err, RQ_ERR_IO, "the leader has gone");
    rq_buffer_truncate(&f->answer, 0);
    *in = rq_fields_of(&f->command);
    return RQ_OK;
}

/* ---- Starting ---- */

static rq_status describe_machine(follower *f, rq_error *err)
{
    rq_host host;
    rq_host_describe(&host, "");
    rq_machine machine = {host.threads, host.free_bytes, {RQ_LOOPBACK}, {RQ_LOOPBACK}};
    const char *connection = f->options->connection;
    if (connection &&
        sscanf(connection, "%63s %*s %63s", machine.leader.text, machine.own.text) != 2)
        return rq_fail(err, RQ_ERR_IO, "SSH_CONNECTION does not give this machine's address");
    rq_put_machine(&f->answer, &machine);
    return RQ_OK;
}

static const char *unless_empty(const char *text)
{
    return text[0] ? text : NULL;
}

static rq_status open_model(follower *f, rq_fields *in, rq_error *err)
{
    rq_open_command open;
    rq_take_open(&open, in);
    RQ_TRY(rq_fields_end(in, err));
    const rq_open_options options = {.engram = unless_empty(open.origin.engram.text)};
    const char *drafter = unless_empty(open.drafter_path.text);
    if (drafter) /* it is read, not made */
        open.origin.drafter = RQ_DRAFTER_NONE;
    RQ_TRY(open.origin.preset[0]
               ? f->options->make_synthetic(&f->model, &open.origin, err)
               : rq_model_open_with(&f->model, open.origin.path.text, options, err));
    if (open.drafter)
        RQ_TRY(rq_model_find_drafter(f->model, drafter, open.drafter, err));
    rq_put_number(&f->answer, (int64_t)rq_network_fingerprint(rq_model_network(f->model)));
    return RQ_OK;
}

static rq_status load_shard(follower *f, rq_fields *in, rq_error *err)
{
    rq_member_options own = {
        .model = f->model, .whole = rq_model_network(f->model), .lost = note_lost_peer, .user = f};
    rq_take_load(&own.load, in, &own.whole->shape);
    RQ_TRY(rq_fields_end(in, err));
    f->count = own.load.count;
    RQ_TRY(rq_device_find(&own.device, &(rq_device_info){0}, "cpu", err));
    RQ_TRY(rq_carrier_find(&own.carrier, f->options->program, err));
    RQ_TRY(rq_member_open(&f->member, &own, err));
    return rq_command_room_init(&f->room, &f->member.shard.network, &own.load.options, err);
}

static rq_status listen_for_ranks(follower *f, rq_fields *in, rq_error *err)
{
    rq_address address;
    rq_endpoint own[RQ_MAX_RANKS] = {{0}};
    rq_take_address(&address, in);
    RQ_TRY(rq_fields_end(in, err));
    RQ_TRY(rq_sums_listen(f->member.sums, own, address.text, err));
    rq_put_endpoints(&f->answer, own, f->count);
    return RQ_OK;
}

static rq_status connect_to_ranks(follower *f, rq_fields *in, rq_error *err)
{
    rq_endpoint theirs[RQ_MAX_RANKS];
    rq_take_endpoints(theirs, f->count, in);
    RQ_TRY(rq_fields_end(in, err));
    rq_sums_connect(f->member.sums, theirs);
    rq_sums_time(f->member.sums);
    return RQ_OK;
}

/* ---- Steps ---- */

/* A value that is not finite may be due to one prompt, and so it is no reason to end. */
static rq_status vouch(follower *f, rq_error *err)
{
    rq_backend *be = f->member.be;
    const rq_status status = be->ops->finish(be, err);
    rq_put_text(&f->answer, status == RQ_OK ? "" : err->message);
    return status == RQ_ERR_FORMAT ? RQ_OK : status;
}

static rq_status run_pass(follower *f, rq_fields *in, rq_error *err)
{
    const rq_pass_command pass = rq_take_pass(&f->room, in);
    RQ_TRY(rq_fields_end(in, err));
    const rq_network *network = rq_member_network(&f->member, pass.with_drafter);
    if (pass.kind == RQ_PASS_DRAFTER)
        RQ_TRY(rq_forward_drafter(NULL, f->member.be, network, &f->room.batch, NULL, err));
    else
        rq_forward(f->member.be, network, &f->room.batch,
                   pass.kind == RQ_PASS_SKIPS ? &(rq_forward_options){.skips = true} : NULL);
    RQ_TRY(rq_model_check_files(f->model, err));
    return vouch(f, err);
}

static rq_status announce(follower *f, rq_fields *in, rq_error *err)
{
    rq_take_announcement(&f->room, in);
    RQ_TRY(rq_fields_end(in, err));
    f->member.be->ops->expect(f->member.be, &f->room.batch);
    return vouch(f, err);
}

static rq_status write_cache(follower *f, rq_fields *in, rq_error *err)
{
    rq_cache_range range;
    const void *bytes = rq_take_cache_write(&range, &f->room, in);
    RQ_TRY(rq_fields_end(in, err));
    f->member.be->ops->cache_write(f->member.be, bytes, range);
    return vouch(f, err);
}

static rq_status copy_cache(follower *f, rq_fields *in, rq_error *err)
{
    const rq_copy_command copy = rq_take_cache_copy(&f->room, in);
    RQ_TRY(rq_fields_end(in, err));
    f->member.be->ops->cache_copy(f->member.be, copy.part, copy.to, copy.from);
    return vouch(f, err);
}

static rq_status measure_bandwidth(follower *f, rq_fields *in, rq_error *err)
{
    double bandwidth;
    RQ_TRY(rq_fields_end(in, err));
    RQ_TRY(f->member.be->ops->bandwidth(f->member.be, &bandwidth, err));
    rq_put_number(&f->answer, (int64_t)bandwidth);
    return RQ_OK;
}

static rq_status (*const HANDLERS[])(follower *, rq_fields *, rq_error *) = {
    [RQ_COMMAND_OPEN] = open_model,
    [RQ_COMMAND_LOAD] = load_shard,
    [RQ_COMMAND_LISTEN] = listen_for_ranks,
    [RQ_COMMAND_CONNECT] = connect_to_ranks,
    [RQ_COMMAND_PASS] = run_pass,
    [RQ_COMMAND_ANNOUNCE] = announce,
    [RQ_COMMAND_CACHE_WRITE] = write_cache,
    [RQ_COMMAND_CACHE_COPY] = copy_cache,
    [RQ_COMMAND_BANDWIDTH] = measure_bandwidth,
};

static rq_status serve(follower *f, rq_error *err)
{
    const rq_channel_options channel = {STDIN_FILENO, STDOUT_FILENO,
                                        f->options->connection ? PATIENCE : 0, note_break, f};
    RQ_TRY(describe_machine(f, err));
    RQ_TRY(rq_channel_open(&f->channel, &channel, err));
    for (int due = RQ_COMMAND_OPEN;; due += due < RQ_COMMAND_PASS) {
        int kind;
        rq_fields in;
        RQ_TRY(take_turn(&kind, &in, f, err));
        if (due < RQ_COMMAND_PASS ? kind != due : kind < due || kind >= (int)RQ_COUNT(HANDLERS))
            return rq_fail(err, RQ_ERR_FORMAT, "a command of kind %d is unknown, or out of turn",
                           kind);
        RQ_TRY(HANDLERS[kind](f, &in, err));
    }
}

void rq_worker_serve(const rq_worker_options *options)
{
    follower f = {.options = options};
    rq_error failure;
    serve(&f, &failure);
    options->quit(&failure);
}
