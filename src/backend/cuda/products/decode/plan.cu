#include "backend/cuda/products/decode/launch.cuh"

namespace rq::cuda::decode
{
namespace
{

std::optional<chain::Chain> plan_chain(const Card &card, int rows, const rq_codebooks *books,
                                       const Products &products)
{
    chain::Chain chain(card, rows, books);
    return chain.add(products) ? std::optional(chain) : std::nullopt;
}

} // namespace

/* What does not fit in one launch is split up. One row's products share as few launches as hold
 * them, and a product that none holds goes the way of many rows. */
StagePlan plan_stage(const Card &card, int rows, const rq_codebooks *books,
                     const Products &products)
{
    StagePlan plan;
    if (const auto whole = plan_chain(card, rows, books, products)) {
        plan.chains.push_back(*whole);
        return plan;
    }
    Products sharing; /* those of the last launch */
    for (const Product &p : products) {
        Products more = sharing;
        more.add(p);
        const auto alone = rows == 1 ? plan_chain(card, rows, books, p) : std::nullopt;
        const auto shared =
            alone && sharing.count ? plan_chain(card, rows, books, more) : std::nullopt;
        if (shared) {
            plan.chains.back() = *shared;
            sharing = more;
        } else if (alone) {
            plan.chains.push_back(*alone);
            sharing = p;
        } else if (const auto many = plan_many_rows(card, rows, books, p)) {
            plan.many_rows.push_back(*many);
        } else {
            plan.rest.add(p);
        }
    }
    return plan;
}

} // namespace rq::cuda::decode
