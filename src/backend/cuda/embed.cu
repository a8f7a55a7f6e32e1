/* The way into the layers and the way out of them. */
#include <algorithm>

#include "backend/cuda/stages.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 256;

/* Four neighbouring values. */
RQ_DEVICE float4 load_embedded(const EmbedArgs &a, size_t quad)
{
    if (a.type == RQ_F32)
        return static_cast<const float4 *>(a.embedded)[quad];
    const uint2 words = static_cast<const uint2 *>(a.embedded)[quad];
    const auto pair = [&](uint32_t word) {
        return a.type == RQ_F16 ? from_halves(word) : from_bfloats(word);
    };
    return {pair(words.x).x, pair(words.x).y, pair(words.y).x, pair(words.y).y};
}

/* Also works out each row's rotations, once for all the layers. */
__global__ void __launch_bounds__(THREADS) embed_kernel(Turn turn, EmbedArgs a)
{
    turn.await();
    turn.admit_next();
    const size_t row = a.first_row + blockIdx.x;
    const int quads = a.width / 4, quad = blockIdx.y * THREADS + threadIdx.x;
    if (quad < quads) {
        const float4 v = load_embedded(a, row * quads + quad);
        for (int stream = 0; stream < RQ_STREAMS; stream++)
            reinterpret_cast<float4 *>(a.streams)[(row * RQ_STREAMS + stream) * quads + quad] = v;
    }
    if (blockIdx.y == 0)
        for (size_t table = warp_id(); table < a.tables; table += THREADS / WARP) {
            float2 &out = a.turns[(table * a.table_rows + row) * RQ_ROPE_PAIRS + lane_id()];
            sincosf(a.rows[row].position * a.rates[table * RQ_ROPE_PAIRS + lane_id()], &out.y,
                    &out.x);
        }
}

struct RowList {
    int32_t rows[RQ_MAX_LOGIT_ROWS];
};

__global__ void __launch_bounds__(THREADS)
    gather_kernel(Turn turn, Operand to, Operand from, const __grid_constant__ RowList list,
                  int width)
{
    turn.admit_next();
    turn.await();
    const int pair = blockIdx.y * THREADS + threadIdx.x;
    if (2 * pair < width)
        to.store(blockIdx.x, pair, from.load(list.rows[blockIdx.x], pair));
}

} // namespace

void embed(Queue &queue, const EmbedArgs &args, int rows)
{
    queue.launch(embed_kernel, {dim3(rows, RQ_CEIL_DIV(args.width, 4 * THREADS)), THREADS}, args);
}

void gather_rows(Queue &queue, Operand to, Operand from, const int32_t *rows, int count, int width)
{
    RowList list{};
    std::copy_n(rows, count, list.rows);
    queue.launch(gather_kernel, {dim3(count, RQ_CEIL_DIV(width, 2 * THREADS)), THREADS}, to, from,
                 list, width);
}

} // namespace rq::cuda
