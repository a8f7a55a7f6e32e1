#include "ranks/member.h"

#include "model/memory/costs.h"
#include "model/memory/plan.h"
#include "ranks/nccl.h"
#include "ranks/sums.h"

static rq_status open_link(rq_link **out, const rq_member_options *o, rq_error *err)
{
    const rq_load_command *load = &o->load;
    if (!o->device->is_host)
        return rq_nccl_open(out,
                            &(rq_nccl_options){o->device, load->options.device_number, load->rank,
                                               load->count, load->shared_cards, o->listener},
                            err);
    return rq_sums_open(out,
                        &(rq_sums_options){o->program, load->rank, load->count,
                                           o->whole->shape.width, load->options.max_rows,
                                           load->options.exact, o->listener},
                        err);
}

rq_status rq_member_open(rq_member *out, const rq_member_options *options, rq_error *err)
{
    const rq_load_command *load = &options->load;
    rq_backend_options backend = load->options;
    *out = (rq_member){0};
    RQ_TRY(open_link(&out->link, options, err));
    RQ_TRY(rq_shard_lay_out(&out->shard, options->whole, load->range, load->rank == 0, err));
    RQ_TRY(rq_shard_fill(&out->shard, rq_columns_to_copy(options->device, &backend),
                         backend.threads, err));
    rq_model_release_files(options->model); /* the pages that columns were copied from */
    out->alone = rq_without_drafter(&out->shard.network);

    backend.peers = &out->link->peers;
    RQ_TRY(options->device->open(&out->be, &out->shard.network, &backend, err));
    if (backend.experts.on_host && backend.experts.copied == backend.experts.on_host)
        rq_model_release_files(options->model); /* and those of the experts' copies */
    return RQ_OK;
}

void rq_member_close(rq_member *member)
{
    if (member->be)
        member->be->ops->close(member->be);
    if (member->link)
        member->link->ops->close(member->link);
    rq_shard_close(&member->shard);
}
