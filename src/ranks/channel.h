/* Messages between the leader and one worker, over that worker's standard input and output.
 *
 * Each side first writes a line that names its version. Then come messages: a kind and a size, as
 * 32-bit numbers, and that many bytes. Each side also sends an empty one of kind 0 twice a second,
 * from a thread that does all the reading, so a peer that is only busy never falls silent. */
#ifndef RQ_RANKS_CHANNEL_H
#define RQ_RANKS_CHANNEL_H

#include "base/buffer.h"
#include "base/error.h"

/* The number rises with every change to the messages. */
#define RQ_GREETING "rorqual " RQ_VERSION " protocol 2"

enum { RQ_MAX_MESSAGE_BYTES = 8 << 20 };

typedef enum {
    RQ_CHANNEL_ENDED, /* the peer closed it */
    RQ_CHANNEL_SILENT,
    RQ_CHANNEL_GARBLED,
} rq_channel_fault;

typedef struct {
    int in, out;     /* they may be one descriptor, and are left open */
    double patience; /* the seconds of silence that break it; 0 for no limit */
    /* Called once, on the channel's thread, before any send or receive fails. `reason` continues a
     * sentence about the peer. */
    void (*broken)(void *user, rq_channel_fault fault, const char *reason);
    void *user;
} rq_channel_options;

typedef struct rq_channel rq_channel;

rq_status rq_channel_open(rq_channel **out, const rq_channel_options *options, rq_error *err);
/* Waits for the channel to break, which shutting its socket down brings about. Accepts NULL. */
void rq_channel_close(rq_channel *channel);

/* One thread at a time may call these. Both wait, and return false if it is broken. */
bool rq_channel_send(rq_channel *channel, int kind, const rq_buffer *body);
/* Frees what `body` held before. */
bool rq_channel_receive(rq_channel *channel, int *kind, rq_buffer *body);

#endif
