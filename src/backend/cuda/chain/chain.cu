#include "backend/cuda/chain/chain.cuh"

#include <algorithm>

#include "backend/cuda/chain/plan.cuh"
#include "backend/cuda/products/decode/many_rows.cuh"

namespace rq::cuda::chain
{
namespace
{

/* One row's small kernels start the sooner on SMs that no chain has. */
constexpr int SPARE_PROCESSORS = 4;

/* The kernel has integer products for one row. */
bool suits(const Product &p, int rows)
{
    return decode::can_stream(p) &&
           (p.routed() ? !p.grouped : rows == 1 || !takes_integers(p.weights.codec));
}

int output_rows(const Job &job)
{
    return job.routed() ? job.tiles / job.segment_tiles : job.rows;
}

Extent read_by(const Job &job)
{
    return {job.input, output_rows(job) / std::max<int>(job.picks_per_input, 1)};
}

Extent written_by(const Job &job)
{
    return {job.output, output_rows(job)};
}

} // namespace

Chain::Chain(const Card &card, int rows, const rq_codebooks *books, Posted posted)
    : card_(card), posted_(posted)
{
    if (card.overlaps && rows == 1)
        card_.processors -= SPARE_PROCESSORS;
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
    return count == 0 || (count < Launch::MAX_STAGES && launch_.waits);
}

/* A stage that so far only picks takes the jobs. */
Stage &Chain::append(int jobs)
{
    const int count = launch_.stage_count;
    const bool is_open = count && launch_.stages[count - 1].first_job == launch_.job_count;
    Stage &stage = launch_.stages[is_open ? count - 1 : launch_.stage_count++];
    stage.first_job = launch_.job_count;
    stage.end_job = launch_.job_count += jobs;
    return stage;
}

/* The one of the first few jobs that writes any of it, or null. */
const Job *Chain::writer_of(Extent read, int jobs) const
{
    const Job *end = launch_.jobs + jobs;
    const Job *found = std::find_if(launch_.jobs, end,
                                    [&](const Job &job) { return read.overlaps(written_by(job)); });
    return found == end ? nullptr : found;
}

/* Where in the mailbox that will be, if the job writes just that, and there is room. */
std::optional<int> Chain::post_output(const Job &job, Extent read)
{
    if (!(read == written_by(job)) || RQ_ROUND_UP(job.weight_rows, 2) != job.output.stride)
        return {};
    std::optional<int> &at = mail_[&job - launch_.jobs].output;
    if (!at)
        at = std::exchange(mail_bytes_, mail_bytes_ + RQ_ROUND_UP(read.bytes, CACHE_LINE));
    return mail_bytes_ <= Mailboxes::BOX_BYTES ? at : std::nullopt;
}

/* Mail is all that orders two stages, so a job must write nothing that an earlier one uses. */
bool Chain::link(int index, int earlier_jobs)
{
    Job &job = launch_.jobs[index];
    if (const Job *writer = writer_of(read_by(job), earlier_jobs)) {
        mail_[index].input = post_output(*writer, read_by(job));
        if (!mail_[index].input)
            return false;
        job.by_post = hands_over_ = true;
    } else if (posted_.copy && read_by(job) == posted_.original) {
        job.input.data = posted_.copy;
        job.by_post = true;
    }
    return std::none_of(launch_.jobs, launch_.jobs + earlier_jobs, [&](const Job &other) {
        return written_by(job).overlaps(read_by(other)) ||
               written_by(job).overlaps(written_by(other));
    });
}

bool Chain::post(std::initializer_list<Extent> results, int spare_bytes)
{
    Chain posting = *this;
    const auto can_post = [&](Extent some) {
        const Job *writer = posting.writer_of(some, launch_.job_count);
        return !some.bytes || (writer && posting.post_output(*writer, some));
    };
    if (!launch_.waits || !std::all_of(results.begin(), results.end(), can_post) ||
        posting.mail_bytes_ + spare_bytes > Mailboxes::BOX_BYTES)
        return false;
    *this = posting;
    return true;
}

void *Chain::copy_of(Extent results) const
{
    const Job *writer = writer_of(results, launch_.job_count);
    return writer ? box_ + *mail_[writer - launch_.jobs].output : nullptr;
}

Launch Chain::addressed(Mailboxes &mailboxes)
{
    Launch launch = launch_;
    if (!mail_bytes_)
        return launch;
    launch.to_blank = mailboxes.turn();
    box_ = mailboxes.take(mail_bytes_);
    for (int i = 0; i < launch.job_count; i++) {
        if (mail_[i].input)
            launch.jobs[i].input.data = box_ + *mail_[i].input;
        if (mail_[i].output)
            launch.jobs[i].mail = box_ + *mail_[i].output;
    }
    if (logits_mail_) {
        launch.route.logits.data = box_ + *logits_mail_;
        launch.picks = reinterpret_cast<Bundle *>(box_ + picks_mail_);
        launch.pick_weights = reinterpret_cast<float *>(launch.picks + MOST_PICKS);
    }
    return launch;
}

void Chain::deal_last_stage(bool from_last_block)
{
    const int index = launch_.stage_count - 1;
    const Stage *stages = launch_.stages;
    Job *const jobs = launch_.jobs + stages[index].first_job;
    const int count = stages[index].end_job - stages[index].first_job;
    /* The shared expert leaves the router its few blocks. */
    const bool beside = from_last_block && count == 1 && 3 * blocks_ <= card_.processors;
    const int blocks = count == 1 ? deal_evenly(*jobs, card_.processors - (beside ? blocks_ : 0))
                                  : deal_blocks(jobs, count, card_.processors);
    int block = from_last_block ? card_.processors - blocks : 0;
    for (Job *job = jobs; job < jobs + count; block += job++->blocks)
        job->first_block = block;
    blocks_ = std::max(blocks_, block);
}

/* If it returns false, the chain is spoilt. */
bool Chain::add_stage(const Products &products, Start start, int earlier_jobs)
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
        launch_.picks = routed->routing.bundles;
        launch_.pick_weights = routed->routing.weights;
        launch_.route.used = routed->picks_per_row;
        append(0).picking = Picking::READ;
    }
    for (int i = 0; i < products.count; i++) {
        launch_.jobs[launch_.job_count + i] = make_job(products.items[i], launch_.rows);
        if (!link(launch_.job_count + i, earlier_jobs))
            return false;
    }

    const bool early = start == Start::EARLY;
    const int index = &append(products.count) - launch_.stages;
    launch_.waits |= !early || lacks_picks;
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
    const int earlier_jobs = launch_.job_count;
    const bool fit = together.add_stage(products, start, earlier_jobs);
    /* The shared expert fills the time that the routed ones' inputs take to come. */
    const bool swaps = products.count == 2 && launch_.has_picks() && launch_.rows > 1;
    const bool takes_turns = products.count == 2 &&
                             (swaps || !(fit && together.shares_well(products))) &&
                             in_turn.add_stage(products.items[swaps], start, earlier_jobs) &&
                             in_turn.add_stage(products.items[!swaps], Start::EARLY, earlier_jobs);
    if (!fit && !takes_turns)
        return false;
    *this = takes_turns ? in_turn : together;
    first_added_ = launch_.stage_count - (takes_turns ? 2 : 1);
    return true;
}

bool Chain::add(const RouteArgs &args)
{
    const Extent logits = {args.logits, launch_.rows};
    Chain longer = *this;
    const Job *router = longer.writer_of(logits, launch_.job_count);
    if (!router || !can_grow() || launch_.has_picks() || args.bundle_size > 1 ||
        args.experts > MOST_EXPERTS)
        return false;
    longer.launch_.route = args;
    longer.launch_.route.by_post = longer.hands_over_ = true;
    longer.append(0).picking = Picking::ROUTE;
    longer.picks_mail_ = longer.mail_bytes_;
    longer.mail_bytes_ += MOST_PICKS * (sizeof(Bundle) + sizeof(float));
    longer.logits_mail_ = longer.post_output(*router, logits);
    if (!longer.logits_mail_ || !lay_out(longer.launch_, card_))
        return false;
    *this = longer;
    return true;
}

} // namespace rq::cuda::chain
