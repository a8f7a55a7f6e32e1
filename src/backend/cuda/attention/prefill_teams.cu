/* Prefill attention on Hopper.
 *
 * A block stays on its SM and takes one token after another. A token's queries, and then its keys,
 * pass through a ring of tiles. The queries alone fill a team's
 * registers, and the output those of two, so the three teams have different roles:
 *
 *   - the *scorers* hold the queries, and turn each tile of keys into softmax weights;
 *   - each team of *summers* holds half of the output's 512 values. It adds the weighted keys, and
 *     then refills its half of the tile's stage.
 *
 * So the tensor cores work for the summers while the scorers are busy with the softmax.
 */
#include <algorithm>

#include "backend/cuda/attention/prefill.cuh"
#include "backend/cuda/primitives/handover.cuh"

namespace rq::cuda::attending
{
namespace
{

constexpr int HEADS = TEAM_WARPS * MMA_ROWS;
constexpr int THREADS = 3 * TEAM;
constexpr int HALF_SLABS = SLABS / 2, HALF_CHUNKS = KEY_CHUNKS / 2;
constexpr int KEYS = 32, STAGES = 6;
constexpr int DEPTHS = KEYS / MMA_DEPTH, SLAB_BYTES = KEYS * SLAB_LINE;
constexpr int QUERY_TILES = HEADS / KEYS;

/* What the scorers say of a quad's two heads, along with a tile's weights. */
struct alignas(16) Factors {
    float before[2]; /* for the sums so far */
    float after[2];  /* for the finished sums; only with a token's last tile */
};

/* A block's shared memory. */
struct Ring {
    uint8_t tiles[STAGES][SLABS][KEYS * SLAB_LINE]; /* a line for each key, or head */
    Fragment weights[STAGES][KEYS / MMA_DEPTH][TEAM];
    Factors factors[STAGES][TEAM / QUAD];
    Signals<STAGES> filled; /* by the summers */
    Signals<STAGES> scored; /* the weights are there, or the queries have been taken */
};

using Stage = Slot<STAGES>;

/* 64 heads of one token. A block takes every gridDim.x-th. */
struct Task {
    const AttendArgs &a;
    const Span &span;
    int number = blockIdx.x;

    RQ_DEVICE bool exists() const { return number < span.rows; }
    RQ_DEVICE Task next() const { return {a, span, number + static_cast<int>(gridDim.x)}; }
    RQ_DEVICE void advance() { number += gridDim.x; }

    RQ_DEVICE int row() const { return span.first_row + number; }
    RQ_DEVICE Keys keys() const { return {span.position + number, a.state.plan}; }

    /* Where one of the 64 starts in `queries`, in chunks. Heads that the model lacks are its last.
     */
    RQ_DEVICE uint32_t head_chunks(int head) const
    {
        return row() * (a.queries.stride / GROUP_COLS) + real_head(head) * KEY_CHUNKS;
    }
    RQ_DEVICE int real_head(int head) const { return min(blockIdx.y * HEADS + head, a.heads - 1); }
    RQ_DEVICE bool has_head(int head) const { return blockIdx.y * HEADS + head < a.heads; }
    RQ_DEVICE float2 turn(int chunk) const { return turn_of(a, row(), chunk); }
};

/* The head that is this lane's row g, or g + 8. Neighbouring quads are four lines apart, and so
 * read their queries from different banks. */
RQ_DEVICE int lane_head(int i)
{
    const int g = lane_id() / QUAD;
    return warp_id() % TEAM_WARPS * MMA_ROWS + 8 * i + g % 2 * 4 + g / 2;
}

/* ---- The scorers ---- */

struct Queries {
    Fragment fragments[KEY_CHUNKS / 2]; /* rotated, but not normed */

    RQ_DEVICE void load(const uint8_t (&tile)[SLABS][SLAB_BYTES])
    {
        /* The compiler does not know its value, so each word is moved into its fragment here, and
         * not again for every tile. */
        const uint32_t zero = blockIdx.z;
#pragma unroll
        for (int piece = 0; piece < KEY_CHUNKS / 4; piece++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const uint4 words = load_weights16(
                    shared_address(tile[piece / 2]) +
                    slab_offset(lane_head(i) % KEYS, piece % 2 * QUAD + lane_id() % QUAD));
#pragma unroll
                for (int w = 0; w < 4; w++)
                    word_in(fragments, i, chunk_of(piece, w)) = word_of(words, w) ^ zero;
            }
    }

    /* A head's sum of squares is on the diagonal of the queries' product with themselves. */
    RQ_DEVICE float2 squares() const
    {
        constexpr int CHAINS = 2;
        float upper[CHAINS][4] = {}, lower[CHAINS][4] = {};
#pragma unroll
        for (int d = 0; d < KEY_CHUNKS / 2; d++) {
            const Fragment &f = fragments[d];
            mma(upper[d % CHAINS], f, f.x, f.z);
            mma(lower[d % CHAINS], f, f.y, f.w);
        }
        const int g = lane_id() / QUAD;
        const auto diagonal = [&](const float(&sums)[CHAINS][4], int at) {
            const float mine =
                g % 2 ? sums[0][at + 1] + sums[1][at + 1] : sums[0][at] + sums[1][at];
            return __shfl_sync(ALL_LANES, mine, g * QUAD + g / 2);
        };
        return {diagonal(upper, 0), diagonal(lower, 2)};
    }

    RQ_DEVICE void rotate(const float2 (&turns)[SLAB_CHUNKS])
    {
#pragma unroll
        for (int n = 0; n < 2 * SLAB_CHUNKS; n++) {
            uint32_t &pair = word_in(fragments, n % 2, FIRST_ROPE_CHUNK + n / 2);
            const float2 v = rotated(from_halves(pair), turns[n / 2]);
            pair = to_halves(v.x, v.y);
        }
    }
};

/* A running softmax for each of a lane's two heads. */
struct Softmax {
    float logit_factors[2];
    float largest[2] = {-INFINITY, -INFINITY};
    float total[2] = {}; /* over this lane's keys */

    /* Turns the dot products of a tile, of which `keys` or more are real, into weights. Returns
     * what the earlier sums must be multiplied by. */
    RQ_DEVICE float2 weigh(Fragment (&weights)[DEPTHS][TEAM], float (&dots)[KEYS / 2], int keys)
    {
#pragma unroll
        for (int n = 0; n < KEYS / 2; n++)
            dots[n] *= logit_factors[n / 2 % 2];
        if (keys < KEYS)
#pragma unroll
            for (int n = 0; n < KEYS / 2; n++)
                if (n / 4 * MMA_COLS + n % 2 >= keys - lane_id() % QUAD * 2)
                    dots[n] = -INFINITY;
        float peak[2] = {-INFINITY, -INFINITY}, rescale[2] = {1, 1};
#pragma unroll
        for (int n = 0; n < KEYS / 2; n++)
            peak[n / 2 % 2] = fmaxf(peak[n / 2 % 2], dots[n]);
        if (__any_sync(ALL_LANES, peak[0] > largest[0] + SLACK || peak[1] > largest[1] + SLACK))
#pragma unroll
            for (int i = 0; i < 2; i++) {
                const float before = largest[i];
                largest[i] = fmaxf(before, lanes_max<QUAD>(peak[i]));
                rescale[i] = fast_exp2(before - largest[i]);
                total[i] *= rescale[i];
            }
#pragma unroll
        for (int d = 0; d < DEPTHS; d++) {
            uint32_t words[4];
#pragma unroll
            for (int n = 0; n < 4; n++) {
                const float2 w = {fast_exp2(dots[8 * d + 2 * n] - largest[n % 2]),
                                  fast_exp2(dots[8 * d + 2 * n + 1] - largest[n % 2])};
                total[n % 2] += w.x + w.y;
                words[n] = to_halves(w.x, w.y);
            }
            weights[d][threadIdx.x] = {words[0], words[1], words[2], words[3]};
        }
        return {rescale[0], rescale[1]};
    }

    RQ_DEVICE float inverse_total(int i, float sink) const
    {
        return __fdividef(1, lanes_sum<QUAD>(total[i]) + fast_exp2(sink * LOG2_E - largest[i]));
    }
};

/* Each warp finds its heads in one of the tiles of queries, and lets the others pass. */
RQ_DEVICE void take_queries(Queries &queries, Ring &ring, Stage &slot)
{
    const auto pass = [&](int tiles) {
#pragma unroll 1
        for (int i = 0; i < tiles; i++, slot.advance()) {
            ring.filled.await(slot);
            ring.scored.arrive(slot);
        }
    };
    const int mine = uniform_warp_id() * MMA_ROWS / KEYS;
    pass(mine);
    ring.filled.await(slot);
    queries.load(ring.tiles[slot.index]);
    ring.scored.arrive(slot);
    slot.advance();
    pass(QUERY_TILES - 1 - mine);
}

RQ_DEVICE void score(Ring &ring, Task task)
{
    const AttendArgs &a = task.a;
    const float sinks[] = {a.sinks[task.real_head(lane_head(0))],
                           a.sinks[task.real_head(lane_head(1))]};
    for (Stage slot; task.exists(); task.advance()) {
        if (const int head = warp_id() * MMA_ROWS; task.next().exists() && task.has_head(head))
            prefetch_run(a.queries.row(0) + task.next().head_chunks(head) * sizeof(uint4),
                         (task.real_head(head + MMA_ROWS - 1) - task.real_head(head) + 1) *
                             KEY_CHUNKS * sizeof(uint4));
        Queries queries;
        take_queries(queries, ring, slot);
        float2 turns[SLAB_CHUNKS];
#pragma unroll
        for (int i = 0; i < SLAB_CHUNKS; i++)
            turns[i] = task.turn(FIRST_ROPE_CHUNK + i);
        const float2 squares = a.normalises ? queries.squares() : float2{};
        queries.rotate(turns);
        Softmax softmax = {{a.logit_factor(squares.x), a.logit_factor(squares.y)}};

        Stage last = slot;
        bool first = true;
#pragma unroll 1
        for (int left = task.keys().count; left > 0; left -= KEYS, first = false) {
            float dots[1][KEYS / 2] = {};
            ring.filled.await(slot);
            pin_sums(dots);
            begin_products();
#pragma unroll
            for (int d = 0; d < KEY_CHUNKS / 2; d++)
                slab_product<KEYS>(dots, {queries.fragments[d]},
                                   shared_address(ring.tiles[slot.index][d / 4]), d % 4);
            commit_products();
            /* The summers get the last tile only now, so that their products queue behind these
             * and run during the softmax. */
            if (!first)
                ring.scored.arrive(last);
            await_products<0>();
            pin_sums(dots);

            const float2 rescale = softmax.weigh(ring.weights[slot.index], dots[0], left);
            Factors factors = {{first ? 1 : rescale.x, first ? 1 : rescale.y}};
            if (left <= KEYS)
#pragma unroll
                for (int i = 0; i < 2; i++)
                    factors.after[i] = softmax.inverse_total(i, sinks[i]);
            if (lane_id() % QUAD == 0)
                ring.factors[slot.index][threadIdx.x / QUAD] = factors;
            if (left <= KEYS)
                ring.scored.arrive(slot);
            last = slot;
            slot.advance();
        }
    }
}

/* ---- The summers ---- */

/* Copies one half of every tile of the block's tasks, in order. A warp has a quarter of the lines.
 * Its lanes look up one each, a tile early. */
class Gatherer
{
public:
    RQ_DEVICE explicit Gatherer(Task task) : task_(task) { look_up(); }

    RQ_DEVICE void fill(Ring &ring, Stage slot, int half)
    {
        if (!task_.exists())
            return;
        const uint4 *from =
            key_ < 0 ? task_.a.queries.row<uint4>(0) : line_zero(task_.a, task_.span);
        from += half * HALF_CHUNKS + lane_id() % SLAB_CHUNKS;
        const uint32_t slabs = shared_address(ring.tiles[slot.index][half * HALF_SLABS]);
#pragma unroll
        for (int i = 0; i < WARP_LINES; i += WARP / SLAB_CHUNKS) {
            const int line = i + lane_id() / SLAB_CHUNKS;
            const uint4 *source =
                from + ptrdiff_t{__shfl_sync(ALL_LANES, line_, line)} * KEY_CHUNKS;
            const uint32_t to = slabs + slab_offset(first_line() + line, lane_id() % SLAB_CHUNKS);
#pragma unroll
            for (int slab = 0; slab < HALF_SLABS; slab++)
                copy_async(to + slab * SLAB_BYTES, source + slab * SLAB_CHUNKS);
        }
        ring.filled.arrive_after_copies(slot);
        key_ += KEYS;
        if (key_ >= task_.keys().count) {
            task_.advance();
            key_ = -HEADS;
        }
        look_up();
    }

private:
    static constexpr int WARP_LINES = KEYS / TEAM_WARPS;

    static RQ_DEVICE int first_line()
    {
        return warp_id() % TEAM_WARPS * WARP_LINES;
    }

    RQ_DEVICE void look_up()
    {
        const int key = key_ + first_line() + lane_id() % WARP_LINES;
        if (task_.exists())
            line_ = key < 0 ? task_.head_chunks(HEADS + key) / KEY_CHUNKS
                            : line_of(task_.a, task_.span, task_.number, key);
    }

    Task task_;
    int key_ = -HEADS; /* the next tile's first. The queries count as the keys before 0 */
    int line_;         /* among all heads of the batch, or among the keys */
};

struct Output {
    float sums[HALF_SLABS / 2][SLAB_VALUES] = {};

    RQ_DEVICE float &value(int i, int chunk, int odd)
    {
        return sums[chunk / (2 * SLAB_CHUNKS)][chunk % (2 * SLAB_CHUNKS) * 4 + 2 * i + odd];
    }

    RQ_DEVICE void scale(const float (&factors)[2])
    {
#pragma unroll
        for (int n = 0; n < 4 * HALF_CHUNKS; n++)
            value(n / 2 % 2, n / 4, n % 2) *= factors[n / 2 % 2];
    }

    RQ_DEVICE void add(const Fragment (&weights)[DEPTHS][TEAM], uint32_t slabs)
    {
#pragma unroll
        for (int d = 0; d < DEPTHS; d++) { /* one at a time, for want of registers */
            const Fragment left = weights[d][threadIdx.x % TEAM];
            pin_sums(sums);
            begin_products();
#pragma unroll
            for (int i = 0; i < HALF_SLABS / 2; i++)
                slab_product_across<KEYS>(sums[i], left, slabs + 2 * i * SLAB_BYTES, d);
            commit_products();
            await_products<0>();
            pin_sums(sums);
        }
    }

    RQ_DEVICE void rotate_back(const Task &task)
    {
#pragma unroll
        for (int chunk = FIRST_ROPE_CHUNK; chunk < KEY_CHUNKS; chunk++)
#pragma unroll
            for (int i = 0; i < 2; i++) {
                float &x = value(i, chunk - HALF_CHUNKS, 0), &y = value(i, chunk - HALF_CHUNKS, 1);
                const float2 v = rotated_back({x, y}, task.turn(chunk));
                x = v.x, y = v.y;
            }
    }

    RQ_DEVICE void store(const Task &task, int half, const float (&factors)[2])
    {
#pragma unroll
        for (int i = 0; i < 2; i++) {
            uint4 *to = task.a.queries.row<uint4>(0) +
                        (task.head_chunks(lane_head(i)) + half * HALF_CHUNKS + lane_id() % QUAD);
#pragma unroll
            for (int piece = 0; piece < HALF_CHUNKS / 4; piece++) {
                uint32_t words[4];
#pragma unroll
                for (int w = 0; w < 4; w++)
                    words[w] = to_halves(value(i, chunk_of(piece, w), 0) * factors[i],
                                         value(i, chunk_of(piece, w), 1) * factors[i]);
                if (task.has_head(lane_head(i)))
                    to[piece * QUAD] = {words[0], words[1], words[2], words[3]};
            }
        }
    }
};

RQ_DEVICE void sum(Ring &ring, Task task, int half)
{
    Gatherer gatherer(task);
#pragma unroll 1
    for (Stage slot; !slot.lap; slot.advance())
        gatherer.fill(ring, slot, half);

    for (Stage slot; task.exists(); task.advance()) {
#pragma unroll 1
        for (int i = 0; i < QUERY_TILES; i++, slot.advance()) {
            ring.scored.await(slot);
            gatherer.fill(ring, slot, half);
        }
        Output output;
        Factors factors;
#pragma unroll 1
        for (int left = task.keys().count; left > 0; left -= KEYS, slot.advance()) {
            ring.scored.await(slot);
            factors = ring.factors[slot.index][threadIdx.x % TEAM / QUAD];
            if (__any_sync(ALL_LANES, factors.before[0] != 1 || factors.before[1] != 1))
                output.scale(factors.before);
            output.add(ring.weights[slot.index],
                       shared_address(ring.tiles[slot.index][half * HALF_SLABS]));
            sync_team(); /* no warp still reads this half of the tile */
            gatherer.fill(ring, slot, half);
        }
        if (half)
            output.rotate_back(task);
        output.store(task, half, factors.after);
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    attend_kernel(Turn turn, const __grid_constant__ AttendArgs a,
                  const __grid_constant__ Span span)
{
    if constexpr (ASYNC_PRODUCTS) {
        extern __shared__ uint8_t dynamic[];
        Ring &ring = *reinterpret_cast<Ring *>(align_slabs(dynamic));
        if (threadIdx.x == 0) {
            ring.filled.init(2 * TEAM);
            ring.scored.init(TEAM);
        }
        __syncthreads(); /* the signals are ready */
        turn.await();
        turn.admit_next();
        if (const int team = team_id(); team == 0) {
            set_team_registers<184>();
            score(ring, {a, span});
        } else {
            set_team_registers<160>();
            sum(ring, {a, span}, team - 1);
        }
    }
}

} // namespace

void launch_teams(Queue &queue, const AttendArgs &args, Span span, bool gives_way)
{
    constexpr int BRIEF_TOKENS = 2; /* for a block that gives way */
    const int parts = RQ_CEIL_DIV(args.heads, HEADS);
    const int at_once = std::max(queue.card().processors / parts, 1);
    const int rounds = gives_way ? RQ_CEIL_DIV(span.rows, at_once * BRIEF_TOKENS) : 1;
    const dim3 blocks(std::min(rounds * at_once, span.rows), parts);
    queue.launch(attend_kernel, {blocks, THREADS, SLAB_ALIGNMENT + sizeof(Ring)}, args, span);
}

} // namespace rq::cuda::attending
