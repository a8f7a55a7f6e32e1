/* A chain on the host, where it grows a stage at a time. Planning needs no GPU. */
#pragma once

#include <optional>

#include "backend/cuda/chain/launch.cuh"

namespace rq::cuda::chain
{

/* When a stage of products may start. */
enum class Start {
    IN_TURN,
    EARLY, /* it needs nothing of the stage or launch before it */
};

/* The memory that a product reads or writes. */
struct Extent {
    uintptr_t first;
    size_t bytes;

    Extent() = default;
    Extent(const Operand &of, int rows)
        : first(reinterpret_cast<uintptr_t>(of.data)),
          bytes(static_cast<size_t>(rows) * of.stride * of.value_bytes())
    {
    }

    bool overlaps(const Extent &other) const
    {
        return first < other.first + other.bytes && other.first < first + bytes;
    }
    bool operator==(const Extent &other) const
    {
        return first == other.first && bytes == other.bytes;
    }
};

/* An activation, and the copy of it that comes by post. */
struct Posted {
    Extent original;
    void *copy;
};

class Chain
{
public:
    /* `posted` is from the launch just before. */
    Chain(const Card &card, int rows, const rq_codebooks *books = nullptr, Posted posted = {});

    /* Each returns false, and changes nothing, if the stage cannot join. Routing never begins a
     * chain, since it has a kernel of its own. */
    bool add(const Products &products, Start start = Start::IN_TURN);
    bool add(const RouteArgs &args);

    /* Has some of its results posted for the next launch, if it can. Then that many bytes of its
     * mailbox are still free. */
    bool post(std::initializer_list<Extent> results, int spare_bytes);

    /* Gives what was added last its place in the profile. */
    void time_as(Turn turn) { launch_.stages[first_added_].turn = turn; }

    const Launch &launch() const { return launch_; }
    int blocks() const { return blocks_; }
    size_t shared_bytes() const;

    /* In kernel.cu. */
    void run(Queue &queue, Mailboxes &mailboxes);
    /* Once it has run: where some results were posted. */
    void *copy_of(Extent results) const;

private:
    /* Of a job, in bytes from the start of the mailbox. */
    struct Mail {
        std::optional<int> input, output;
    };

    bool can_grow() const;
    Stage &append(int jobs);
    const Job *writer_of(Extent read, int jobs) const;
    std::optional<int> post_output(const Job &job, Extent read);
    bool link(int index, int earlier_jobs);
    Launch addressed(Mailboxes &mailboxes);
    void deal_last_stage(bool from_last_block);
    bool add_stage(const Products &products, Start start, int earlier_jobs);
    bool shares_well(const Products &two) const;

    Card card_;
    Posted posted_;
    Launch launch_{};
    int blocks_ = 0;
    int first_added_ = 0; /* the stage with which the last addition began */

    Mail mail_[Launch::MAX_JOBS];
    std::optional<int> logits_mail_;
    int picks_mail_ = 0;
    int mail_bytes_ = 0;
    bool hands_over_ = false; /* some stage waits for another's results */
    uint8_t *box_ = nullptr;
};

} // namespace rq::cuda::chain
