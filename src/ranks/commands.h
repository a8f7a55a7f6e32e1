/* What the leader asks of a worker. Each command is written and read side by side in commands.c,
 * and reading checks every value against what the worker holds. */
#ifndef RQ_RANKS_COMMANDS_H
#define RQ_RANKS_COMMANDS_H

#include "backend/backend.h"
#include "model/model.h"
#include "model/shard.h"
#include "ranks/carrier.h"
#include "ranks/fields.h"
#include "ranks/interfaces.h"

/* The kinds of message, and what a worker answers to each. Its first answer comes unasked, and
 * describes its machine. A worker that cannot go on says why on its standard error, and exits. */
typedef enum {
    RQ_ANSWER = 1,

    /* Each comes once, in this order. */
    RQ_COMMAND_OPEN,    /* the model's fingerprint */
    RQ_COMMAND_LOAD,    /* nothing, once its shard is loaded */
    RQ_COMMAND_LISTEN,  /* its endpoints */
    RQ_COMMAND_CONNECT, /* nothing, once the link has been timed */

    /* The answer to these is the text of a failure that spoils only that step, or empty. */
    RQ_COMMAND_PASS,
    RQ_COMMAND_ANNOUNCE,
    RQ_COMMAND_CACHE_WRITE,
    RQ_COMMAND_CACHE_COPY,

    RQ_COMMAND_BANDWIDTH, /* in bytes a second */

    /* Only before RQ_COMMAND_OPEN. It has a bit for each card that is asked about. */
    RQ_COMMAND_SURVEY, /* those that can be used */
} rq_message_kind;

/* Refuses one that stands for all interfaces. */
void rq_take_address(rq_address *out, rq_fields *in);

typedef struct {
    int threads;
    size_t free_bytes;
    rq_address own, leader; /* the two ends of its SSH connection, or else loopback */
} rq_machine;

void rq_put_machine(rq_buffer *out, const rq_machine *machine);
void rq_take_machine(rq_machine *out, rq_fields *in);

enum { RQ_MAX_CARDS = 64 };

typedef struct {
    int count;
    rq_device_info of[RQ_MAX_RANKS]; /* only what a plan needs */
    char refusal[400];               /* why the first of the others cannot be used, or empty */
} rq_cards;

void rq_put_cards(rq_buffer *out, const rq_cards *cards);
void rq_take_cards(rq_cards *out, rq_fields *in);

typedef struct {
    rq_origin origin;
    rq_drafter_kind drafter;
    rq_path drafter_path; /* empty for the model's own */
} rq_open_command;

void rq_put_open(rq_buffer *out, const rq_open_command *command);
void rq_take_open(rq_open_command *out, rq_fields *in);

typedef struct {
    int rank, count;
    rq_shard_range range;
    rq_backend_options options; /* without those for the eyes of the leader's user */
    bool on_gpu, shared_cards;  /* the second as in rq_nccl_options */
} rq_load_command;

void rq_put_load(rq_buffer *out, const rq_load_command *command);
void rq_take_load(rq_load_command *out, rq_fields *in, const rq_network *network);

void rq_put_endpoints(rq_buffer *out, const rq_endpoint *endpoints, int count);
void rq_take_endpoints(rq_endpoint *out, int count, rq_fields *in);

/* What a worker holds, and room for the batch that a command brings. */
typedef struct {
    const rq_network *network;
    rq_backend_options options;
    rq_cache_sizes sizes;

    rq_batch batch;
    rq_span spans[RQ_DECODE_ROWS];
    int32_t earlier[RQ_DECODE_ROWS][RQ_NGRAM - 1];
    int32_t *tokens; /* [max_rows] */
    int32_t *pages;  /* [RQ_DECODE_ROWS][those of a context] */
} rq_command_room;

/* Free it even if this fails. */
rq_status rq_command_room_init(rq_command_room *out, const rq_network *network,
                               const rq_backend_options *options, rq_error *err);
void rq_command_room_free(rq_command_room *room);

typedef enum {
    RQ_PASS_MODEL,
    RQ_PASS_SKIPS,
    RQ_PASS_DRAFTER,
} rq_pass_kind;

typedef struct {
    rq_pass_kind kind;
    bool with_drafter; /* which `bench` leaves out of some passes */
    bool replays;      /* as in the back end's `lead` */
} rq_pass_command;

void rq_put_pass(rq_buffer *out, rq_pass_command command, const rq_network *network,
                 const rq_batch *batch);
rq_pass_command rq_take_pass(rq_command_room *room, rq_fields *in);

/* As in rq_announce(), for at most a batch of tokens. */
void rq_put_announcement(rq_buffer *out, const rq_span *span, const int32_t *tokens);
void rq_take_announcement(rq_command_room *room, rq_fields *in);

void rq_put_cache_write(rq_buffer *out, rq_cache_range range, const void *bytes);
/* Returns the bytes, which lie in the message. */
const void *rq_take_cache_write(rq_cache_range *out, const rq_command_room *room, rq_fields *in);

typedef struct {
    rq_cache_part part;
    int to, from;
} rq_copy_command;

void rq_put_cache_copy(rq_buffer *out, rq_copy_command command);
rq_copy_command rq_take_cache_copy(const rq_command_room *room, rq_fields *in);

#endif
