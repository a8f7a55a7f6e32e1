/* Unpacking a span's keys, and choosing the kernel that attends to them. */
#include "backend/cuda/attention/prefill.cuh"

namespace rq::cuda
{
namespace
{

using namespace attending;

constexpr int UNPACK_THREADS = 256;

__global__ void __launch_bounds__(UNPACK_THREADS)
    unpack_kernel(Turn turn, const __grid_constant__ AttendArgs a, Span span, int lines)
{
    turn.await();
    turn.admit_next();
    const int line = (blockIdx.x * UNPACK_THREADS + threadIdx.x) / KEY_CHUNKS,
              chunk = threadIdx.x % KEY_CHUNKS;
    const int position = span.position - (RQ_WINDOW - 1) + line;
    const bool in_window = line < window_lines(span);
    if (line >= lines || (in_window && position < 0))
        return;
    const RowInfo info = a.state.rows[span.first_row];
    const PackedRow row =
        in_window ? PackedRow{a.state.window_row(span.first_row, info, position), a.state.at.format}
                  : PackedRow{a.state.compressed_row(info, line - window_lines(span)),
                              a.state.at.compressed_format};
    static_cast<uint4 *>(a.scratch)[static_cast<size_t>(line) * KEY_CHUNKS + chunk] =
        row.chunk(chunk, a.state.key_factor);
}

} // namespace

size_t attend_prefill_scratch(int max_rows, int most_visible)
{
    return (RQ_WINDOW + max_rows + most_visible) * size_t{KEY_CHUNKS * sizeof(uint4)};
}

void attend_prefill(Queue &queue, const AttendArgs &args, Span span, bool gives_way)
{
    const int lines = window_lines(span) + args.state.plan.visible(span.position + span.rows - 1);
    queue.launch(unpack_kernel, {RQ_CEIL_DIV(lines, UNPACK_THREADS / KEY_CHUNKS), UNPACK_THREADS},
                 args, span, lines);
    if (queue.card().hopper)
        launch_teams(queue, args, span, gives_way);
    else
        launch_warps(queue, args, span);
}

} // namespace rq::cuda
