/* A block takes one tile of one matrix at a time. The bus wants wide loads, many at once, and
 * packing reads single bytes; so the block first copies the tile's rows to a *landing* of its own,
 * which stays in L2. */
#include "backend/cuda/experts/fetch.cuh"

#include "backend/cuda/weights/pack.cuh"

namespace rq::cuda
{
namespace
{

constexpr int WARPS = 8;
constexpr int THREADS = WARPS * WARP;
constexpr int BLOCKS = 128; /* together they ask for far more than the bus can have in flight */
constexpr int MATRICES = 3;

/* One of an expert's matrices. */
struct Part {
    Matrix layout;
    rq_tensor tile;              /* but for its addresses */
    int codes_at, scales_at;     /* within the expert's copy */
    int code_bytes, scale_bytes; /* of a tile; for FP8, of the square that it lies in */
    int end;                     /* of its tiles, among the expert's */
};

struct Job {
    Part parts[MATRICES];
    FetchMemory memory;
    Faults *faults;
    uint32_t *nanoseconds;
};

/* `bytes` is a multiple of 16. A copy changes between launches, so no cache may serve it. */
RQ_DEVICE void land(uint8_t *to, const uint8_t *from, int bytes)
{
    constexpr int IN_FLIGHT = 6;
    const int chunks = bytes / sizeof(uint4);
    for (int first = threadIdx.x; first < chunks; first += IN_FLIGHT * THREADS) {
        uint4 v[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < chunks)
                v[i] = __ldcv(reinterpret_cast<const uint4 *>(from) + first + i * THREADS);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; i++)
            if (first + i * THREADS < chunks)
                reinterpret_cast<uint4 *>(to)[first + i * THREADS] = v[i];
    }
}

RQ_DEVICE void fetch_tile(const Part &part, Fetch expert, int index, uint8_t *landing,
                          Faults *faults)
{
    const Matrix &m = part.layout;
    rq_tensor tile = part.tile;
    tile.data = landing;
    tile.scales = landing + part.code_bytes;
    land(landing, expert.from + part.codes_at + index * part.code_bytes, part.code_bytes);
    const uint8_t *scales = expert.from + part.scales_at;
    if (tile.type == RQ_FP8) {
        scales += index * TILE_ROWS / rq_fp8_tile(&tile) * part.scale_bytes;
        for (int i = threadIdx.x; i < part.scale_bytes; i += THREADS)
            landing[part.code_bytes + i] = __ldcv(scales + i);
    } else {
        land(landing + part.code_bytes, scales + index * part.scale_bytes, part.scale_bytes);
    }
    __syncthreads(); /* the tile has landed */

    uint8_t *to = const_cast<uint8_t *>(m.tile(expert.origin, index));
    for (int step = warp_id(); step < m.steps(); step += WARPS) {
        const PackedStep at = {0, step / PANEL_STEPS, step % PANEL_STEPS};
        if (m.codec == Codec::BLOCKS)
            pack_blocks_step(to, tile, at, m.panel_bytes());
        else
            with_codec(m.codec, [&](auto c) { pack_step<decltype(c)>(to, tile, at, m, faults); });
    }
    __syncthreads(); /* the landing is free again */
}

__global__ void __launch_bounds__(THREADS, 2)
    fetch_kernel(Turn turn, const __grid_constant__ Job job)
{
    turn.admit_next();
    turn.await();
    const uint64_t start = nanoseconds_now();
    const FetchList &list = *job.memory.list;
    const int tiles = job.parts[MATRICES - 1].end, items = list.count * tiles;
    uint8_t *landing = job.memory.landings + blockIdx.x * (job.memory.landing_bytes / BLOCKS);
    for (int item = blockIdx.x; item < items; item += BLOCKS) {
        const int tile = item % tiles;
        const Part &part = job.parts[(tile >= job.parts[0].end) + (tile >= job.parts[1].end)];
        fetch_tile(part, list.items[item / tiles], tile - (part.end - part.layout.tiles()), landing,
                   job.faults);
    }
    if (blockIdx.x < items && threadIdx.x == 0) /* the last block to end has the last word */
        *job.nanoseconds = static_cast<uint32_t>(nanoseconds_now() - start);
}

rq_tensor first_tile(const rq_tensor &matrix)
{
    return rq_tensor_rows(&matrix, 0, TILE_ROWS);
}

} // namespace

size_t fetch_landing_bytes(const rq_network &network)
{
    size_t bytes = 0;
    for (int i = 0; i < network.layer_count; i++) {
        const rq_expert &any = *rq_network_experts(&network, i);
        for (const rq_tensor &tile :
             {first_tile(any.gate), first_tile(any.up), first_tile(any.down)})
            bytes = std::max(bytes, rq_tensor_bytes(&tile));
    }
    return BLOCKS * RQ_ROUND_UP(bytes, Arena::ALIGNMENT);
}

void fetch(Queue &queue, const FetchMemory &memory, const LayerWeights &layout,
           const rq_expert &any, uint32_t *nanoseconds)
{
    Job job = {{}, memory, queue.faults(), nanoseconds};
    const rq_tensor *matrices[] = {&any.gate, &any.up, &any.down};
    for (int i = 0, end = 0; i < MATRICES; i++) {
        const rq_tensor tile = first_tile(*matrices[i]);
        const Matrix &m = layout[EXPERT_ROLES[i]];
        job.parts[i] = {m,
                        tile,
                        static_cast<int>(tile.data - any.gate.data),
                        static_cast<int>(tile.scales ? tile.scales - any.gate.data : 0),
                        static_cast<int>(TILE_ROWS * rq_tensor_row_bytes(&tile)),
                        static_cast<int>(rq_tensor_scale_bytes(&tile)),
                        end += m.tiles()};
    }
    queue.launch(fetch_kernel, {BLOCKS, THREADS}, job);
}

} // namespace rq::cuda
