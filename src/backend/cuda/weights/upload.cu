/* Streaming the weights to the device.
 *
 * A copy from pageable memory is ten times slower than the bus, so each thread copies a piece from
 * the mapped file into pinned memory of its own and sends it on from there. The threads overlap one
 * another's waits, and the host never holds more than their pieces.
 */
#include <atomic>

#include "backend/cuda/weights/weights.cuh"

extern "C" {
#include "base/watch.h"
}

namespace rq::cuda
{
namespace
{

constexpr int PIECE_STEP =
    RQ_FP8_TILE; /* pieces start at multiples of it, and so at a row of scales */

cudaError_t send(cudaStream_t stream, size_t to, const void *from, size_t bytes)
{
    return bytes ? cudaMemcpyAsync(reinterpret_cast<void *>(to), from, bytes,
                                   cudaMemcpyHostToDevice, stream)
                 : cudaSuccess;
}

struct Piece {
    const Upload *upload;
    int first_row, rows;
};

std::vector<Piece> cut(const std::vector<Upload> &uploads)
{
    std::vector<Piece> pieces;
    for (const Upload &u : uploads) {
        int step = u.tensor.rows;
        if (u.kind == Upload::MATRIX) {
            const size_t block_bytes =
                RQ_CEIL_DIV(u.bytes, u.tensor.rows) * PIECE_STEP + Arena::ALIGNMENT;
            step = static_cast<int>(std::max<size_t>(UPLOAD_PIECE_BYTES / block_bytes, 1)) *
                   PIECE_STEP;
        }
        int row = 0;
        do
            pieces.push_back({&u, row, std::min(step, u.tensor.rows - row)});
        while ((row += step) < u.tensor.rows);
    }
    return pieces;
}

class Loader
{
public:
    Loader(const std::vector<Upload> &uploads, uint8_t *scratch, Faults *faults, bool evict,
           rq_progress progress)
        : pieces_(cut(uploads)), scratch_(scratch), faults_(faults), evict_(evict),
          progress_(progress)
    {
        check(cudaGetDevice(&device_));
        for (const Upload &u : uploads)
            total_ += u.bytes;
    }

    rq_status run(rq_pool *pool, rq_error *err)
    {
        const size_t lanes =
            std::min({static_cast<size_t>(rq_pool_threads(pool)), size_t{UPLOAD_THREADS},
                      RQ_CEIL_DIV(total_, UPLOAD_PIECE_BYTES)});
        check(allocate(pinned_, lanes * UPLOAD_PIECE_BYTES));
        if (failure_ == cudaSuccess) {
            rq_pool_for(
                pool, lanes,
                [](void *self, size_t lane, int worker) {
                    static_cast<Loader *>(self)->work(lane, worker == 0);
                },
                this);
        }
        if (failure_ != cudaSuccess)
            return rq_fail(err, RQ_ERR_DEVICE, "copying the weights to the GPU failed: %s",
                           cudaGetErrorString(failure_));
        report(total_);
        return RQ_OK;
    }

private:
    struct Lane {
        cudaStream_t stream;
        uint8_t *pinned, *device;
    };

    void check(cudaError_t result)
    {
        if (result != cudaSuccess)
            failure_ = result;
    }

    void report(size_t done) const
    {
        if (progress_.report)
            progress_.report(progress_.user, done, total_);
    }

    void work(size_t index, bool reporting)
    {
        Lane lane = {nullptr, pinned_.get() + index * UPLOAD_PIECE_BYTES,
                     scratch_ + index * UPLOAD_PIECE_BYTES};
        check(cudaSetDevice(device_));
        check(cudaStreamCreateWithFlags(&lane.stream, cudaStreamNonBlocking));
        for (size_t i; failure_ == cudaSuccess && (i = next_++) < pieces_.size();) {
            const Piece &piece = pieces_[i];
            done_ += piece.upload->kind == Upload::MATRIX ? send_matrix(lane, piece)
                                                          : send_small(lane, *piece.upload);
            check(cudaStreamSynchronize(lane.stream));
            if (reporting)
                report(done_);
        }
        cudaStreamDestroy(lane.stream);
    }

    size_t send_matrix(const Lane &lane, const Piece &piece)
    {
        const Upload &u = *piece.upload;
        const rq_tensor part = rq_tensor_rows(&u.tensor, piece.first_row, piece.rows);
        if (rq_copied_bytes(&part) > UPLOAD_PIECE_BYTES) {
            check(cudaErrorInvalidValue);
            return 0;
        }
        check(send_rows(lane.stream, lane.device, u.to, u.matrix, piece.first_row,
                        rq_copy_matrix(lane.pinned, &part, nullptr), faults_));
        if (evict_)
            evict(part);
        return rq_tensor_bytes(&part);
    }

    /* These are a thousandth of the bytes, and go from pageable memory. */
    size_t send_small(const Lane &lane, const Upload &u)
    {
        const rq_tensor &t = u.tensor;
        std::vector<uint32_t> words(u.kind == Upload::BYTES ? 0 : u.bytes / sizeof(uint32_t));
        for (size_t row = 0; row < static_cast<size_t>(t.rows); row++) {
            if (u.kind == Upload::FLOATS)
                rq_tensor_row(reinterpret_cast<float *>(&words[row * t.cols]), &t,
                              static_cast<int>(row));
            for (int col = 0; u.kind == Upload::INTEGERS && col < t.cols; col++)
                words[row * t.cols + col] =
                    static_cast<uint32_t>(rq_tensor_integer(&t, static_cast<int>(row), col));
        }
        check(send(lane.stream, u.to,
                   u.kind == Upload::BYTES ? static_cast<const void *>(t.data) : words.data(),
                   u.bytes));
        return u.bytes;
    }

    const std::vector<Piece> pieces_;
    uint8_t *const scratch_;
    Faults *const faults_;
    const bool evict_;
    const rq_progress progress_;
    int device_ = 0; /* the caller's, for the pool's threads */
    size_t total_ = 0;
    PinnedMemory pinned_;
    std::atomic<size_t> next_{0}, done_{0};
    std::atomic<cudaError_t> failure_{cudaSuccess};
};

} // namespace

void evict(const rq_tensor &tensor)
{
    const rq_tensor wide = rq_tensor_widened(&tensor);
    rq_file_evict(wide.data, wide.rows * rq_tensor_row_bytes(&wide));
    rq_file_evict(wide.scales, rq_tensor_scale_bytes(&wide));
}

cudaError_t send_rows(cudaStream_t stream, uint8_t *landing, size_t origin, const Matrix &m,
                      int first_row, rq_tensor rows, Faults *faults)
{
    const size_t code_bytes = rows.rows * rq_tensor_row_bytes(&rows);
    const size_t scale_bytes = rq_tensor_scale_bytes(&rows);
    if (m.codec == Codec::AS_FILED) {
        rq_tensor before = rows;
        before.rows = first_row;
        const cudaError_t result =
            send(stream, origin + m.at + static_cast<size_t>(first_row) * m.pitch, rows.data,
                 code_bytes);
        return result ? result
                      : send(stream, origin + m.scales_at + rq_tensor_scale_bytes(&before),
                             rows.scales, scale_bytes);
    }
    const size_t scales_at = scale_bytes ? rows.scales - rows.data : code_bytes;
    const cudaError_t result =
        send(stream, reinterpret_cast<size_t>(landing), rows.data, scales_at + scale_bytes);
    rows.data = landing;
    rows.scales = landing + scales_at;
    const size_t to = origin + m.at + static_cast<size_t>(first_row / TILE_ROWS) * m.pitch;
    return result ? result : pack(stream, reinterpret_cast<uint8_t *>(to), rows, m, faults);
}

rq_status upload(const std::vector<Upload> &uploads, uint8_t *scratch, Faults *faults, bool evict,
                 rq_pool *pool, rq_progress progress, rq_error *err)
{
    return Loader(uploads, scratch, faults, evict, progress).run(pool, err);
}

} // namespace rq::cuda
