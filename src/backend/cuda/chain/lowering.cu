/* Which of a decode step's operations become stages of a chain, and in what order. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

using chain::Chain, chain::Start;

/* Some products, as those that give one activation and the others. */
struct Parted {
    Products urgent, rest;

    Parted(const Products &all, const rq_multiply_args &args, rq_activation which)
    {
        for (int i = 0; i < all.count; i++)
            (args.products[i].to == which ? urgent : rest).add(all.items[i]);
    }
};

} // namespace

void Backend::end_chain()
{
    if (chain_)
        chain_->run(queue_, mailboxes_);
    chain_.reset();
}

/* Where launches overlap, a hyper-connection's kernels get what they need by post, and so can work
 * while the launch before them is still ending. With several rows, asking costs more than that. */
void Backend::end_chain_for(MixArgs &mix)
{
    const chain::Extent dense = {mix.dense, 1}, routed = {mix.routed, mix.routed_parts};
    const chain::Extent input = {mix.input, 1};
    const size_t streams = RQ_STREAMS * sizeof(float) * mix.width;
    const size_t sums = MIX_SUMS * sizeof(float) * RQ_CEIL_DIV(mix.width, MIX_COLS);
    const size_t last_pre = RQ_STREAMS * sizeof(float);
    size_t bytes = 0;
    for (const size_t part : {streams, sums, last_pre, input.bytes})
        bytes += RQ_ROUND_UP(part, CACHE_LINE);
    if (!chain_ || !queue_.card().overlaps || !mix.write_back || !mix.mixer.norm || rows_ > 1 ||
        !chain_->post({dense, routed}, bytes))
        return end_chain();

    chain_->run(queue_, mailboxes_);
    mix.dense.data = chain_->copy_of(dense);
    mix.routed.data = chain_->copy_of(routed);
    mix.posted_streams = mailboxes_.take<float>(streams);
    mix.sums = mailboxes_.take<float>(sums);
    mix.last_pre = mailboxes_.take<float>(last_pre);
    mix.posted_input = mailboxes_.take(input.bytes);
    posted_input_ = {input, mix.posted_input};
    chain_.reset();
}

Chain Backend::new_chain() const
{
    return {queue_.card(), rows_, weights_.books, posted_input_};
}

void Backend::multiply_in_chain(const char *stage, const Products &products)
{
    if (path_ == Path::DECODE && !(chain_ && chain_->add(products))) {
        end_chain();
        if (Chain fresh = new_chain(); fresh.add(products))
            chain_ = fresh;
    }
    if (!chain_)
        return multiply(stage, products, rows_, path_);
    name_stage(stage, products, rows_);
    chain_->time_as(queue_.next_turn());
}

/* The shared expert runs beside the router and the routing, which need few blocks. */
bool Backend::launch_before_routing(const rq_multiply_args &args)
{
    const Products all = resolve(args, true);
    const Parted parts(all, args, RQ_ACT_ROUTER);
    Chain router = new_chain();
    if (!parts.urgent.count || !parts.rest.count || !router.add(parts.urgent) ||
        !Chain(router).add(parts.rest, Start::EARLY))
        return false;
    end_chain();
    name_stage(args.name, all, rows_);
    router.time_as(queue_.next_turn());
    router.add(parts.rest, Start::EARLY);
    chain_ = router;
    return true;
}

/* The indexer is several small kernels that read little. Attention's queries are made meanwhile, if
 * they leave its last kernel an SM for each row. */
bool Backend::launch_around_selection(const rq_multiply_args &args, const rq_select_args &select)
{
    const Parted parts(resolve(args, true), args, RQ_ACT_INDEX_QUERIES);
    const Card &card = queue_.card();
    Chain beside(card, rows_, weights_.books);
    if (!card.overlaps || !parts.urgent.count || !parts.rest.count ||
        !beside.add(parts.rest, Start::EARLY) || beside.blocks() + rows_ > card.processors)
        return false;
    multiply_in_chain(args.name, parts.urgent);
    end_chain();
    launch(select);
    name_stage(args.name, parts.rest, rows_);
    beside.time_as(queue_.next_turn());
    beside.run(queue_, mailboxes_);
    return true;
}

/* Launches the products that are collected at `first`, if they go better in another order with what
 * follows. Returns how many operations that took, which may be none. */
size_t Backend::launch_reordered(size_t first)
{
    const auto *products = std::get_if<rq_multiply_args>(&collected_[first]);
    if (!products || path_ != Path::DECODE || rows_ > FEW_ROWS || first + 1 == collected_.size())
        return 0;
    const Operation &next = collected_[first + 1];
    if (const auto *select = std::get_if<rq_select_args>(&next))
        return launch_around_selection(*products, *select) ? 2 : 0;
    return std::holds_alternative<rq_route_args>(next) && launch_before_routing(*products);
}

} // namespace rq::cuda
