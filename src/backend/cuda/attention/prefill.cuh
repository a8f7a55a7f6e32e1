/* Attention for a prefill batch.
 *
 * All heads share each key, and a key is its own value, so one token is a matrix problem whose rows
 * are its heads. Unpacking a key costs more than multiplying it, so the keys that a span may need
 * are unpacked to F16 once, beforehand. They then pass through shared memory a *tile* at a time.
 *
 * The kernel for Hopper is in prefill_teams.cu, and that for other cards in prefill_warps.cu. */
#pragma once

#include "backend/cuda/primitives/tensor_core.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda::attending
{

constexpr int SLABS = RQ_HEAD_DIM / SLAB_VALUES;
constexpr int KEY_CHUNKS =
    SLABS * SLAB_CHUNKS; /* a quad has a head's chunk, a pair for each lane */
constexpr int FIRST_ROPE_CHUNK = KEY_CHUNKS - SLAB_CHUNKS;

/* The softmax runs in base 2. Its weights may reach 2^SLACK before the sums are rescaled, which
 * makes that rare. */
constexpr float SLACK = 8;

void launch_teams(Queue &queue, const AttendArgs &args, Span span, bool gives_way);
void launch_warps(Queue &queue, const AttendArgs &args, Span span);

/* The unpacked keys are the window rows from 127 before the span to its end, then all the
 * compressed rows. */
__host__ __device__ inline int window_lines(Span span)
{
    return RQ_WINDOW - 1 + span.rows;
}

/* Lines are counted from here, the first compressed row. */
RQ_DEVICE const uint4 *line_zero(const AttendArgs &a, Span span)
{
    return static_cast<const uint4 *>(a.scratch) + window_lines(span) * KEY_CHUNKS;
}

/* For the span's token of that number. A key past its last is the last. */
RQ_DEVICE int line_of(const AttendArgs &a, Span span, int token, int key)
{
    const Keys keys(span.position + token, a.state.plan);
    key = min(key, keys.count - 1);
    return key < keys.window ? token + RQ_WINDOW - keys.window + key - window_lines(span)
                             : keys.compressed(a.state, span.first_row + token, key);
}

/* Of this lane's pair of a chunk that rotates. */
RQ_DEVICE float2 turn_of(const AttendArgs &a, int row, int chunk)
{
    return a.state
        .turns[row * RQ_ROPE_PAIRS + (chunk - FIRST_ROPE_CHUNK) * QUAD + lane_id() % QUAD];
}

/* In F16_PAIRS, a lane's pairs of chunks b, b + 4, b + 8 and b + 12 of a step lie together, as its
 * *piece* 4 step + b. */
RQ_DEVICE int chunk_of(int piece, int word)
{
    return piece / 4 * 16 + piece % 4 + 4 * word;
}

/* A lane's pair of a chunk of its row g, or g + 8. */
RQ_DEVICE uint32_t &word_in(Fragment *fragments, int i, int chunk)
{
    Fragment &f = fragments[chunk / 2];
    return chunk % 2 ? (i ? f.w : f.z) : (i ? f.y : f.x);
}

} // namespace rq::cuda::attending
