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
        chain_->run(queue_, scratch_.barrier);
    chain_.reset();
}

void Backend::multiply_in_chain(const char *stage, const Products &products)
{
    if (path_ == Path::DECODE && !(chain_ && chain_->add(products))) {
        end_chain();
        if (Chain fresh(queue_.card(), rows_, weights_.books); fresh.add(products))
            chain_ = fresh;
    }
    if (!chain_)
        return multiply(stage, products, rows_, path_);
    name_stage(stage, products, rows_);
    chain_->time_as(queue_.next_turn());
}

/* The shared expert fills the time that the router's results take to reach every block. */
bool Backend::launch_before_routing(const rq_multiply_args &args)
{
    const Products all = resolve(args, true);
    const Parted parts(all, args, RQ_ACT_ROUTER);
    Chain router(queue_.card(), rows_, weights_.books);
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
    beside.run(queue_, scratch_.barrier);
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
