/* A chain: several stages of a decode step in one launch, for up to FEW_ROWS rows. They are
 * products, and the routing between them.
 *
 * There is a block on each SM, and it goes through all the stages. Where one needs another's
 * results, the blocks meet at a barrier. The weights do not wait for that: they stream into shared
 * memory ahead of their use, from the end of one product straight on to the start of the next.
 *
 * This is what the host plans, and the kernel then does.
 */
#pragma once

#include "backend/cuda/products/products.cuh"
#include "backend/cuda/stages.cuh"
#include "backend/cuda/weights/codec/blocks.cuh"

namespace rq::cuda::chain
{

/* A product falls into *segments*, each with an input of its own: its picks, or its groups. Their
 * tiles are numbered straight through, a gate's tile and its `up` counting as one. Each of the
 * job's blocks has a *task* of consecutive tiles, which may lie across several segments. */
struct alignas(64) Job {
    size_t weights_at[2]; /* the second is that of `up`; both as in Matrix */
    Operand input, output;
    Swiglu scales; /* if it is not gated, only the first counts */
    int pitch, weight_rows;
    int tiles, segment_tiles, task_tiles;
    int rows;               /* of a segment's input */
    int row_bytes, sums_at; /* in shared memory */
    uint16_t first_block, blocks;
    uint16_t first_late, late_blocks; /* of those: they start late, and are spared some tiles */
    uint16_t spared_tiles;
    uint16_t panels, unit_bytes; /* a *unit* is a panel, or half of a large one */
    uint8_t panel_units;
    uint8_t split_bits, gate_bits; /* log2 of Product::split, and of a tile's matrices */
    uint8_t picks_per_input;       /* 0 if it is dense */
    Codec codec;
    uint8_t type;
    bool weighted;
    bool fills_table; /* its codec has one, which may not be in place */
    /* See ring.cuh. A round has the beats that its longest run needs. */
    uint8_t beat_units;
    uint8_t early_beats; /* those of a task that may be sent before it starts */
    uint8_t early_in_flight, in_flight;
    uint16_t round_beats;

    __host__ __device__ bool routed() const { return picks_per_input; }
    __host__ __device__ int tile_bits() const { return split_bits + gate_bits; }

    /* Where the task of the job's block `index` starts, and so where the one before it ends. */
    __host__ __device__ int first_tile(int index) const
    {
        const int late_before = RQ_MIN(RQ_MAX(index - first_late, 0), int{late_blocks});
        return RQ_MIN(index * task_tiles - late_before * spared_tiles, tiles);
    }
};

static_assert(sizeof(Job) == CACHE_LINE);

enum class Work : uint8_t {
    PRODUCTS,
    ROUTE, /* every block makes all the picks for itself, which saves a barrier */
    PICKS, /* or reads those that an earlier launch made */
};

/* A barrier is in two halves: every block signals at the end of one stage, and waits at the start
 * of a later one. The first stage waits for the launches before it. */
struct Stage {
    Turn turn;    /* for the profile */
    int notes_at; /* in shared memory: see notes.cuh */
    Work work;
    bool waits, signals;
    uint8_t first_job, end_job;
};

/* Where things are in a block's shared memory. A codec's table, if any has one, comes first. */
struct Layout {
    BookRange book_range; /* of the code books that are copied */
    int books_at;         /* where all of them would start */
    /* A task's inputs, [segment][row], and then its sums, [run][row][pair of weight rows]. Routing
     * borrows it. */
    int input_at;
    int rings_at, ring_bytes;
};

struct Launch {
    static constexpr int MAX_STAGES = 6, MAX_JOBS = MAX_PRODUCTS;

    int rows, stage_count, job_count;
    int admitting;     /* the stage from which on the next launch may start */
    Codec first_table; /* HALVES if no job has one */
    unsigned *barrier; /* a word that began as 0 */
    const rq_codebooks *books;
    Layout layout;
    Stage stages[MAX_STAGES];
    Job jobs[MAX_JOBS];
    RouteArgs route;

    bool has_picks() const { return route.used > 0; }
};

/* The kernel's own shared memory, and the driver's, beside a plan's. */
constexpr int STATIC_BYTES = 4 << 10;

} // namespace rq::cuda::chain
