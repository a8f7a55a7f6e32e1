/* What every rank holds, be it the leader or a worker: its shard, its link and its back end. */
#ifndef RQ_RANKS_MEMBER_H
#define RQ_RANKS_MEMBER_H

#include "ranks/commands.h"
#include "ranks/link.h"

typedef struct {
    const rq_device *device;
    const char *program; /* `rorqual`, on this machine */
    const rq_model *model;
    const rq_network *whole; /* the model's, with or without its drafter */
    rq_load_command load;
    rq_link_listener listener;
} rq_member_options;

/* It must not move. */
typedef struct {
    rq_shard shard;
    rq_network alone; /* the shard without its drafter */
    rq_link *link;
    rq_backend *be;
} rq_member;

/* Loads the weights, and connects to nobody yet. Close `out` even if this fails. */
rq_status rq_member_open(rq_member *out, const rq_member_options *options, rq_error *err);
/* Accepts a zeroed one. */
void rq_member_close(rq_member *member);

static inline const rq_network *rq_member_network(const rq_member *member, bool with_drafter)
{
    return with_drafter ? &member->shard.network : &member->alone;
}

#endif
