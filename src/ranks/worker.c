#include "ranks/worker.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/clock.h"
#include "base/host.h"
#include "base/os.h"
#include "model/forward.h"
#include "ranks/channel.h"
#include "ranks/fingerprint.h"
#include "ranks/member.h"
#include "ranks/nccl.h"

/* In seconds: the silence after which a worker gives up a leader on another machine, and the time
 * that it leaves the leader to notice for itself that a third rank has gone. */
enum { PATIENCE = 30, BLAME_SECONDS = 4 };
/* The same for the silence of a machine at the other end of the link. */
enum { LINK_PATIENCE = 10 };

typedef struct {
    const rq_worker_options *options;
    rq_channel *channel;
    rq_buffer command, answer;
    rq_model *model;
    rq_member member;
    bool on_gpu, networked; /* the second: its link leaves the machine */
    double limited_at;      /* when limit_silences() last did */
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
    if (peer == RQ_UNKNOWN_RANK)
        rq_error_set(&failure, RQ_ERR_IO, "cannot reach the other ranks: %s", reason);
    else
        rq_error_set(&failure, RQ_ERR_IO, "cannot reach rank %d: %s", peer, reason);
    sleep(BLAME_SECONDS);
    f->options->quit(&failure);
}

/* The leader hears every worker, but cannot see a cut between two of them. The system can, and the
 * link then fails. Neither Gloo nor NCCL shows its sockets, but a worker has no others. NCCL opens
 * more as it goes, and leaves data waiting for as long as a rank computes. */
static void limit_silences(follower *f)
{
    enum { MOST_DESCRIPTORS = 2048 };
    if (!f->networked || (f->limited_at && rq_seconds() - f->limited_at < LINK_PATIENCE))
        return;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++)
        rq_socket_limit_silence(fd, LINK_PATIENCE, !f->on_gpu);
    f->limited_at = rq_seconds();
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

static rq_status find_card(const rq_device **out, rq_device_info *info, int number, rq_error *err)
{
    return rq_device_find(out, info, rq_path_format("cuda:%d", number).text, err);
}

static rq_status describe_cards(follower *f, rq_fields *in, rq_error *err)
{
    const uint64_t wanted = rq_take_number(in, "cards", INT64_MIN, INT64_MAX);
    RQ_TRY(rq_fields_end(in, err));
    rq_cards cards = {0};
    for (int number = 0, end = RQ_MAX_CARDS;
         number < RQ_MIN(end, RQ_MAX_CARDS) && cards.count < RQ_MAX_RANKS; number++) {
        const rq_device *device;
        rq_error why;
        if (!(wanted >> number & 1))
            continue;
        if (find_card(&device, &cards.of[cards.count], number, &why) == RQ_OK)
            end = cards.of[cards.count++].count;
        else if (!cards.refusal[0])
            snprintf(cards.refusal, sizeof cards.refusal, "%.399s", why.message);
    }
    rq_put_cards(&f->answer, &cards);
    return cards.count ? rq_nccl_find(err) : RQ_OK;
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
    rq_member_options own = {.program = f->options->program,
                             .model = f->model,
                             .whole = rq_model_network(f->model),
                             .listener = {note_lost_peer, f}};
    rq_take_load(&own.load, in, own.whole);
    RQ_TRY(rq_fields_end(in, err));
    rq_device_info info;
    f->on_gpu = own.load.on_gpu;
    RQ_TRY(f->on_gpu ? find_card(&own.device, &info, own.load.options.device_number, err)
                     : rq_device_find(&own.device, &info, "cpu", err));
    own.load.options.unified = info.unified;
    RQ_TRY(rq_member_open(&f->member, &own, err));
    return rq_command_room_init(&f->room, &f->member.shard.network, &own.load.options, err);
}

static rq_status listen_for_ranks(follower *f, rq_fields *in, rq_error *err)
{
    rq_link *link = f->member.link;
    rq_address address;
    rq_interface_name named;
    rq_endpoint own[RQ_MAX_RANKS] = {{0}};
    rq_take_address(&address, in);
    rq_take_text(named.text, sizeof named.text, in, "interface");
    RQ_TRY(rq_fields_end(in, err));
    if (named.text[0])
        RQ_TRY(rq_interface_address(&address, named.text, err));
    f->networked = strcmp(address.text, RQ_LOOPBACK) != 0;
    RQ_TRY(link->ops->listen(link, own, address.text, err));
    rq_put_endpoints(&f->answer, own, link->peers.count);
    return RQ_OK;
}

static rq_status connect_to_ranks(follower *f, rq_fields *in, rq_error *err)
{
    rq_link *link = f->member.link;
    rq_endpoint theirs[RQ_MAX_RANKS];
    rq_take_endpoints(theirs, link->peers.count, in);
    RQ_TRY(rq_fields_end(in, err));
    link->ops->connect(link, theirs);
    return rq_link_time(&(rq_sum_times){0}, link, f->member.be, &f->room.options, err);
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
    const rq_forward_options unusual = {.skips = pass.kind == RQ_PASS_SKIPS};
    limit_silences(f);
    if (pass.kind == RQ_PASS_DRAFTER)
        RQ_TRY(rq_forward_drafter(NULL, f->member.be, network, &f->room.batch, NULL, err));
    else
        rq_forward(f->member.be, network, &f->room.batch, pass.replays ? NULL : &unusual);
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
    [RQ_COMMAND_SURVEY] = describe_cards,
};

/* NCCL logs to the standard output, so the channel moves to a descriptor of its own. */
static rq_status open_channel(follower *f, rq_error *err)
{
    const int out = dup(STDOUT_FILENO), nowhere = open("/dev/null", O_WRONLY);
    if (out < 0 || nowhere < 0 || dup2(nowhere, STDOUT_FILENO) < 0)
        return rq_fail(err, RQ_ERR_IO, "cannot move the standard output");
    close(nowhere);
    const rq_channel_options channel = {STDIN_FILENO, out, f->options->connection ? PATIENCE : 0,
                                        note_break, f};
    return rq_channel_open(&f->channel, &channel, err);
}

static bool is_in_turn(int kind, int due)
{
    if (due < RQ_COMMAND_PASS)
        return kind == due || (due == RQ_COMMAND_OPEN && kind == RQ_COMMAND_SURVEY);
    return kind >= RQ_COMMAND_PASS && kind < RQ_COMMAND_SURVEY;
}

static rq_status serve(follower *f, rq_error *err)
{
    RQ_TRY(describe_machine(f, err));
    RQ_TRY(open_channel(f, err));
    for (int due = RQ_COMMAND_OPEN, kind;; due += kind == due && due < RQ_COMMAND_PASS) {
        rq_fields in;
        RQ_TRY(take_turn(&kind, &in, f, err));
        if (!is_in_turn(kind, due))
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
