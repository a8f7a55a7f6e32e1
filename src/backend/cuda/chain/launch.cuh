/* A chain: several stages of a decode step in one launch, for up to FEW_ROWS rows. They are
 * products, and the routing between them.
 *
 * There is a block on each SM, and it goes through all the stages. Where one needs another's
 * results, they come by mail. The weights do not wait for that: they stream into shared
 * memory ahead of their use, from the end of one product straight on to the start of the next.
 *
 * This is what the host plans, and the kernel then does.
 */
#pragma once

#include "backend/cuda/chain/mail.cuh"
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
    uint8_t *mail; /* where the output is also posted, or null */
    Swiglu scales; /* if it is not gated, only the first counts */
    int pitch, weight_rows;
    int tiles, segment_tiles, task_tiles;
    /* In shared memory: where its inputs start, and the size of one, and of a panel's columns of
     * it. */
    int input_at, row_bytes;
    uint16_t piece_bytes;
    uint16_t first_block, blocks;
    uint16_t full_blocks;        /* the others' tasks have a tile less */
    uint16_t panels, unit_bytes; /* a *unit* is a panel, or half of a large one */
    uint8_t panel_units;
    uint8_t rows;                  /* of a segment's input */
    uint8_t split_bits, gate_bits; /* log2 of Product::split, and of a tile's matrices */
    uint8_t picks_per_input;       /* 0 if it is dense */
    Codec codec;
    uint8_t type;
    bool by_post; /* its input comes by post */
    bool weighted;
    /* See ring.cuh. A round has the beats that its longest run needs. */
    uint8_t beat_units;
    uint8_t early_beats; /* those of a task that may be sent before it starts */
    uint8_t early_in_flight, in_flight;
    uint16_t round_beats;

    __host__ __device__ bool routed() const { return picks_per_input; }
    __host__ __device__ int tile_bits() const { return split_bits + gate_bits; }

    /* That share an input: a segment's, or those of all a row's picks. */
    __host__ __device__ int input_tiles() const
    {
        return segment_tiles * RQ_MAX(int{picks_per_input}, 1);
    }

    /* Where the task of the job's block `index` starts, and so where the one before it ends. */
    __host__ __device__ int first_tile(int index) const
    {
        return RQ_MIN(index * task_tiles - RQ_MAX(index - full_blocks, 0), tiles);
    }
};

static_assert(sizeof(Job) == CACHE_LINE);

constexpr int MOST_EXPERTS = 384; /* among which it has the registers to pick */
constexpr int MOST_PICKS = FEW_ROWS * RQ_MAX_EXPERTS_USED;

/* How a block gets the picks, before a stage. */
enum class Picking : uint8_t {
    NONE,
    ROUTE, /* the first blocks make them, a row each, and post them */
    READ,  /* an earlier launch made them */
};

/* The last may have no jobs, and only pick. */
struct Stage {
    Turn turn;                                  /* for the profile */
    int notes_at, pieces_at, runs_at, lines_at; /* in shared memory: see notes.cuh */
    Picking picking;
    uint8_t first_job, end_job;
};

/* Where things are in a block's shared memory. It starts with a task's table, if it has one, and
 * its inputs. */
struct Layout {
    BookRange book_range; /* of the code books that are copied */
    int books_at;         /* where all of them would start */
    int sums_at;          /* [run][row][pair of weight rows] */
    int rings_at, ring_bytes;
};

struct Launch {
    static constexpr int MAX_STAGES = 5, MAX_JOBS = MAX_PRODUCTS;

    int rows, stage_count, job_count;
    bool waits;       /* for the launches before it, at its start */
    UsedBox to_blank; /* see mail.cuh */
    const rq_codebooks *books;
    Layout layout;
    Stage stages[MAX_STAGES];
    Job jobs[MAX_JOBS];
    RouteArgs route;
    /* Where the picks are found, each a bundle of its own. */
    Bundle *picks;
    float *pick_weights;

    __host__ __device__ bool has_picks() const { return route.used > 0; }
};

/* The kernel's own shared memory, and the driver's, beside a plan's. */
constexpr int STATIC_BYTES = 4 << 10;

} // namespace rq::cuda::chain
