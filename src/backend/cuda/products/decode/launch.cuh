/* Streamed products: what the host plans, and the kernels then do.
 *
 * A block works on *tasks*: some consecutive tiles of one product, against one bundle of rows. Its
 * warps take the tiles' runs, as Product::split cuts them, and each streams its weights through a
 * ring of its own in shared memory. The rings are filled before a task's input is ready, which
 * across the card is up to 20 MB fetched while the small stages run.
 */
#pragma once

#include <optional>

#include "backend/cuda/products/decode/many_rows.cuh"
#include "backend/cuda/products/products.cuh"
#include "backend/cuda/weights/codec/blocks.cuh"

namespace rq::cuda::decode
{

/* A product falls into *segments*, each with an input of its own: its bundles, or its groups. */
struct Job {
    Product product;
    int split_bits;
    int groups, segment_tiles; /* a gate's tile and its `up` count as one */
    int task_tiles, segment_tasks;
    int first_block;
    int bundles, bundle_rows; /* the most that there are */
    int panel_bytes, panel_units;
    int slots,
        eager; /* of a ring, and how many of them are in flight while it waits for its input */
};

/* Where things are in a block's shared memory. The task's table, if it has one, comes first. */
struct Layout {
    bool has_rare;           /* codecs */
    BookRange book_range;    /* of the code books that are copied */
    int books_at;            /* where all of them would start */
    int input_at, row_bytes; /* [rows of a bundle] */
    int sums_at;             /* [run][row of the bundle][pair of weight rows] */
    int rings_at, ring_bytes;
    const rq_codebooks *books;
};

/* With a few rows, each block has at most one task in each of one or two stages. All the rows are a
 * dense product's one bundle, and each pick of a routed one is a bundle of its own. */
struct FewRowsLaunch {
    static constexpr int MAX_JOBS = MAX_PRODUCTS + 2;

    Layout layout;
    int rows;
    unsigned *barrier; /* between the stages, a word that began as 0; null if there is only one */
    Turn second_turn;
    int last_blocks[2][MAX_JOBS]; /* one past each job's; 0 for the jobs of the other stage */
    Job jobs[MAX_JOBS];
};

/* The kernels' own shared memory, and the driver's, beside a plan's. */
constexpr int STATIC_BYTES = 3 << 10;

template <class Launch>
struct Plan {
    Launch launch;
    int blocks;
    size_t shared_bytes;
};
using FewRowsPlan = Plan<FewRowsLaunch>;

/* All of a stage's products, in launches that fit the card. */
struct StagePlan {
    std::vector<ManyRowsPlan> many_rows;
    std::vector<FewRowsPlan> few_rows;
    Products rest; /* for matvec */

    bool is_one_launch() const { return few_rows.size() == 1 && many_rows.empty() && !rest.count; }
};

/* Planning needs no GPU. */
StagePlan plan_stage(const Card &card, int rows, const rq_codebooks *books,
                     const Products &products);
/* One launch for a whole stage, if the card has room for it. A second stage may share the launch,
 * so that its weights arrive while the first ends. */
std::optional<FewRowsPlan> plan_few_rows(const Card &card, int rows, const rq_codebooks *books,
                                         const Products &first, const Products &second = {});

void launch_few_rows(Queue &queue, Turn turn, const FewRowsPlan &plan);

} // namespace rq::cuda::decode
