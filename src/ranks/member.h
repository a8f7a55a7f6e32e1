/* What every rank holds, be it the leader or a worker: its shard, its sums and its back end. */
#ifndef RQ_RANKS_MEMBER_H
#define RQ_RANKS_MEMBER_H

#include "ranks/commands.h"
#include "ranks/sums.h"

typedef struct {
    const rq_device *device;
    const rq_carrier *carrier;
    const rq_model *model;
    const rq_network *whole; /* the model's, with or without its drafter */
    rq_load_command load;
    void (*lost)(void *user, int peer, const char *reason); /* as in rq_sums_options */
    void *user;
} rq_member_options;

/* It must not move. */
typedef struct {
    rq_shard shard;
    rq_network alone; /* the shard without its drafter */
    rq_sums *sums;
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
