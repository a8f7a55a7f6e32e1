#include "ranks/member.h"

#include "model/memory/costs.h"

rq_status rq_member_open(rq_member *out, const rq_member_options *options, rq_error *err)
{
    const rq_load_command *load = &options->load;
    rq_backend_options backend = load->options;
    *out = (rq_member){0};
    RQ_TRY(rq_shard_lay_out(&out->shard, options->whole, load->range, load->rank == 0, err));
    RQ_TRY(rq_shard_fill(&out->shard, backend.threads, err));
    rq_model_release_files(options->model); /* the pages that columns were copied from */
    out->alone = rq_without_drafter(&out->shard.network);

    const rq_sums_options sums = {.carrier = options->carrier,
                                  .rank = load->rank,
                                  .count = load->count,
                                  .width = options->whole->shape.width,
                                  .max_rows = backend.max_rows,
                                  .exact = backend.exact,
                                  .lost = options->lost,
                                  .user = options->user};
    RQ_TRY(rq_sums_open(&out->sums, &sums, err));
    backend.peers = rq_sums_peers(out->sums);
    return options->device->open(&out->be, &out->shard.network, &backend, err);
}

void rq_member_close(rq_member *member)
{
    if (member->be)
        member->be->ops->close(member->be);
    rq_sums_close(member->sums);
    rq_shard_close(&member->shard);
}
