/* The operation `sum`, of tensor parallelism. What each rank exchanges depends only on the batch
 * and on exact mode, never on its card or its shard, or the ranks would wait for one another. */
#include <utility>

#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

constexpr char SUM_STAGE[] = "sum over ranks";
/* Products of fewer rows than a chunk's least would leave much of the card idle. */
constexpr int LEAST_CHUNK_ROWS = 512, CHUNK_ROWS_STEP = 256;

int chunk_rows_of(int rows)
{
    const int chunks = std::clamp(rows / LEAST_CHUNK_ROWS, 1, RankSums::MOST_CHUNKS);
    return RQ_ROUND_UP(RQ_CEIL_DIV(rows, chunks), CHUNK_ROWS_STEP);
}

bool is_dense_product(const Operation &operation)
{
    const auto *args = std::get_if<rq_multiply_args>(&operation);
    return args && std::none_of(args->products, args->products + rq_product_count(args),
                                [](const rq_product &p) { return rq_is_routed(p.weights); });
}

} // namespace

void Backend::sum()
{
    if (ranks_)
        collect(SumRanks{});
}

RankOutput Backend::take_output()
{
    return {act(RQ_ACT_OUTPUT), act(RQ_ACT_EXPERT_OUTPUTS), std::exchange(routed_parts_, 0)};
}

/* Of a batch that the decode kernels could take. launch_around_sum() takes a larger one's. */
void Backend::launch(SumRanks)
{
    queue_.stage(SUM_STAGE);
    ranks_->add_in_order(take_output(), rows_);
}

/* Launches a `mix` or a dense product as if these rows were the whole batch. */
void Backend::launch_rows(const Operation &operation, int first, int count)
{
    const auto *mixing = std::get_if<rq_mix_args>(&operation);
    const auto *products = std::get_if<rq_multiply_args>(&operation);
    const rq_layer_plan &plan = mixing ? *mixing->plan : *products->plan;
    const Scratch whole = scratch_;
    const int rows = std::exchange(rows_, count);
    for (int which = 0; which < RQ_ACT_COUNT; which++)
        scratch_.activations[which] = act(static_cast<rq_activation>(which), plan).row(first);
    scratch_.last_pre += static_cast<size_t>(first) * RQ_STREAMS;
    mixing ? launch(*mixing) : launch(*products);
    scratch_ = whole;
    rows_ = rows;
}

/* A large batch's sum, with the operations around it that treat each row apart: the dense products
 * before, and the `mix` and those after. They run a chunk of rows at a time, so that one chunk
 * travels while others are computed. Returns how many it launched from `first` on, which may be
 * none. */
size_t Backend::launch_around_sum(size_t first)
{
    size_t sum = first;
    while (sum < collected_.size() && is_dense_product(collected_[sum]))
        sum++;
    if (sum == collected_.size() || !std::holds_alternative<SumRanks>(collected_[sum]))
        return 0;
    size_t end = sum + 1;
    while (end < collected_.size() && (std::holds_alternative<rq_mix_args>(collected_[end]) ||
                                       is_dense_product(collected_[end])))
        end++;

    const RankOutput output = take_output();
    const int step = chunk_rows_of(rows_);
    for (int row = 0; row < rows_; row += step) {
        const int count = std::min(step, rows_ - row);
        for (size_t i = first; i < sum; i++)
            launch_rows(collected_[i], row, count);
        queue_.stage(SUM_STAGE);
        ranks_->start_reducing(row / step, output.from_row(row), count);
    }
    for (int row = 0; row < rows_; row += step) {
        queue_.stage(SUM_STAGE);
        ranks_->await(row / step);
        for (size_t i = sum + 1; i < end; i++)
            launch_rows(collected_[i], row, std::min(step, rows_ - row));
    }
    return end - first;
}

} // namespace rq::cuda
