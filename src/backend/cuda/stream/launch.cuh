/* Streamed products: what the host plans, and the kernels then do.
 *
 * A block works on *tasks*: some consecutive tiles of one product, against one bundle of rows. Its
 * warps take the tiles' runs, as Product::split cuts them, and each streams its weights through a
 * ring of its own in shared memory. The rings are filled before a task's input is ready, which
 * across the card is up to 20 MB fetched while the small stages run.
 */
#pragma once

#include "backend/cuda/codec/blocks.cuh"
#include "backend/cuda/products.cuh"

namespace rq::cuda::stream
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

/* Where things are in a block's shared memory. IQ2_XXS's table, if there is one, comes first. */
struct Layout {
    bool has_table, has_blocks;
    BookRange book_range;    /* of the code books that are copied */
    int books_at;            /* where all of them would start */
    int input_at, row_bytes; /* [rows of a bundle] */
    int sums_at;             /* [run][row of the bundle][pair of weight rows] */
    int rings_at, ring_bytes;
    const rq_codebooks *books;
};

/* With a few rows, each block has at most one task in each of one or two stages. All the rows are a
 * dense product's one bundle, and each pick of a routed one is a bundle of its own. */
struct LoneLaunch {
    static constexpr int MAX_JOBS = MAX_PRODUCTS + 2;

    Layout layout;
    int rows;
    unsigned *barrier; /* between the stages; null if there is only one */
    Turn second_turn;
    int last_blocks[2][MAX_JOBS]; /* one past each job's; 0 for the jobs of the other stage */
    Job jobs[MAX_JOBS];
};

/* With more, a launch is one product, with a block for each task that it could have. */
struct CrowdLaunch {
    Layout layout;
    int rows;
    Job job;
};

void launch_lone(Queue &queue, Turn turn, const LoneLaunch &launch, int blocks,
                 size_t shared_bytes);
void launch_crowd(Queue &queue, const CrowdLaunch &launch, int blocks, size_t shared_bytes);

} // namespace rq::cuda::stream
