#include "backend/cuda/ngram_rows.cuh"

namespace rq::cuda
{

rq_status NgramRows::open(const rq_network &network, const rq_backend_options &options,
                          rq_error *err)
{
    RQ_TRY(rq_engram_open(&reader_, &network, &options, err));
    if (!reader_)
        return RQ_OK;
    type_ = options.exact ? RQ_F32 : RQ_BF16;
    tables_.resize(network.layer_count);
    const size_t bytes = static_cast<size_t>(options.max_rows) * (options.exact ? 4 : 2) *
                         rq_widest_activation(&network, RQ_ACT_NGRAMS);
    const auto plan = [&](Arena arena) {
        for (int layer = 0; layer < network.layer_count; layer++)
            if (rq_plan_of_layer(&network, layer)->engram.rows)
                tables_[layer].rows = arena.take<uint8_t>(bytes);
        return arena.size();
    };
    queue_.check(allocate(memory_, plan(Arena())));
    plan(Arena(memory_.get()));
    for (Table &table : tables_)
        if (table.rows)
            queue_.check(cudaEventCreateWithFlags(&table.read, cudaEventDisableTiming));
    return queue_.finish(err);
}

NgramRows::~NgramRows()
{
    for (const Table &table : tables_)
        if (table.read)
            cudaEventDestroy(table.read);
    rq_engram_close(reader_);
}

void NgramRows::gather(int layer, const rq_batch *batch)
{
    rq_error why;
    queue_.check(cudaEventSynchronize(tables_[layer].read));
    const rq_status status =
        rq_engram_gather(tables_[layer].rows, type_, reader_, layer, batch, &why);
    if (status != RQ_OK)
        queue_.fail_step(status, why);
}

void NgramRows::gather_all(const rq_batch *batch)
{
    for (size_t layer = 0; layer < tables_.size(); layer++)
        if (tables_[layer].rows)
            gather(static_cast<int>(layer), batch);
}

void NgramRows::release(int layer)
{
    queue_.check(cudaEventRecord(tables_[layer].read, queue_.stream()));
}

} // namespace rq::cuda
