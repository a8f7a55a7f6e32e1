#include "backend/cuda/chain/chain.cuh"

#include <algorithm>

#include "backend/cuda/chain/plan.cuh"
#include "backend/cuda/products/decode/many_rows.cuh"

namespace rq::cuda::chain
{
namespace
{

/* The kernel has integer products for one row. */
bool suits(const Product &p, int rows)
{
    return decode::can_stream(p) &&
           (p.routed() ? !p.grouped : rows == 1 || !takes_integers(p.weights.codec));
}

} // namespace

Chain::Chain(const Card &card, int rows, const rq_codebooks *books) : card_(card)
{
    launch_.rows = rows;
    launch_.books = books;
}

size_t Chain::shared_bytes() const
{
    return launch_.layout.rings_at + CREWS * launch_.layout.ring_bytes;
}

/* A chain that starts early has not waited for the launches before it, which later stages need. */
bool Chain::can_grow() const
{
    const int count = launch_.stage_count;
    return count == 0 || (count < Launch::MAX_STAGES && launch_.stages[0].waits);
}

/* The new stage needs the results of that many earlier ones. */
void Chain::append(Work work, int needed_stages, int jobs)
{
    const int index = launch_.stage_count++;
    Stage &stage = launch_.stages[index];
    stage.work = work;
    stage.first_job = launch_.job_count;
    stage.end_job = launch_.job_count += jobs;
    stage.waits = index == 0 || needed_stages > awaited_stages_;
    if (index > 0 && stage.waits) {
        launch_.stages[needed_stages - 1].signals = true;
        launch_.admitting = index;
        awaited_stages_ = needed_stages;
    }
}

void Chain::deal_last_stage(bool from_last_block)
{
    const int index = launch_.stage_count - 1;
    const Stage *stages = launch_.stages;
    Job *const jobs = launch_.jobs + stages[index].first_job;
    const int count = stages[index].end_job - stages[index].first_job;
    const int blocks = deal_blocks(jobs, count, card_.processors);
    /* The experts, after the router, the shared expert and the routing. */
    if (count == 1 && index >= 3 && stages[index - 1].work == Work::ROUTE &&
        !stages[index - 2].waits)
        spare_late_blocks(*jobs, launch_.jobs[stages[index - 3].end_job - 1],
                          launch_.jobs[stages[index - 2].first_job], card_.processors);
    int block = from_last_block ? card_.processors - blocks : 0;
    for (Job *job = jobs; job < jobs + count; block += job++->blocks)
        job->first_block = block;
    blocks_ = std::max(blocks_, block);
}

/* If it returns false, the chain is spoilt. */
bool Chain::add_stage(const Products &products, Start start)
{
    const auto is_routed = [](const Product &p) { return p.routed(); };
    const Product *routed = std::find_if(products.begin(), products.end(), is_routed);
    const bool lacks_picks = routed != products.end() && !launch_.has_picks();
    if (launch_.rows > FEW_ROWS || !can_grow() ||
        launch_.job_count + products.count > Launch::MAX_JOBS ||
        (lacks_picks && launch_.stage_count > 0) ||
        !std::all_of(products.begin(), products.end(),
                     [&](const Product &p) { return suits(p, launch_.rows); }))
        return false;

    if (lacks_picks) {
        launch_.route.routing = routed->routing;
        launch_.route.used = routed->picks_per_row;
        append(Work::PICKS, 0);
    }
    std::transform(products.begin(), products.end(), launch_.jobs + launch_.job_count,
                   [&](const Product &p) { return make_job(p, launch_.rows); });

    /* What the experts read is older than their picks. */
    const int index = launch_.stage_count;
    const bool early = start == Start::EARLY;
    const bool follows_picks = index > 0 && launch_.stages[index - 1].work != Work::PRODUCTS;
    append(Work::PRODUCTS, early || follows_picks ? 0 : index, products.count);
    launch_.stages[index].waits &= !early;
    /* An early stage takes the blocks that the one before it is the least likely to have. */
    deal_last_stage(early && index > 0);
    return lay_out(launch_, card_);
}

/* Of the last stage. Long tasks need room for their rings, and for the sums of several rows. */
bool Chain::shares_well(const Products &two) const
{
    const Job *jobs = launch_.jobs + launch_.job_count - two.count;
    const bool both_large = std::min(jobs[0].tiles, jobs[1].tiles) >= card_.processors;
    return !(launch_.rows > 1 && both_large) && !is_cramped(jobs[0], launch_.layout) &&
           !is_cramped(jobs[1], launch_.layout);
}

/* Two products share the blocks out, or else take turns with all of them. */
bool Chain::add(const Products &products, Start start)
{
    Chain together = *this, in_turn = *this;
    const bool fit = together.add_stage(products, start);
    const bool takes_turns = products.count == 2 && !(fit && together.shares_well(products)) &&
                             in_turn.add_stage(products.items[0], start) &&
                             in_turn.add_stage(products.items[1], Start::EARLY);
    if (!fit && !takes_turns)
        return false;
    const int first_added = launch_.stage_count;
    *this = takes_turns ? in_turn : together;
    first_added_ = first_added;
    last_is_early_ = start == Start::EARLY && !takes_turns;
    return true;
}

bool Chain::add(const RouteArgs &args)
{
    const int index = launch_.stage_count;
    if (index == 0 || !can_grow() || launch_.has_picks() || args.bundle_size > 1)
        return false;
    Chain longer = *this;
    longer.launch_.route = args;
    longer.append(Work::ROUTE, index - last_is_early_);
    if (!lay_out(longer.launch_, card_))
        return false;
    *this = longer;
    first_added_ = index;
    return true;
}

} // namespace rq::cuda::chain
