/* Streaming the weights to the device.
 *
 * A copy from pageable memory is ten times slower than the bus, so each thread copies a piece from
 * the mapped file into pinned memory of its own and sends it on from there. The threads overlap one
 * another's waits, and the host never holds more than their pieces.
 */
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>

#include "backend/cuda/weights.cuh"

namespace rq::cuda
{
namespace
{

constexpr int FP8_BLOCK = 128; /* pieces start at multiples of it, and so at a row of scales */

struct Piece {
    const Upload *upload;
    int first_row, rows;
};

/* The piece's rows of its tensor. */
rq_tensor slice(const Piece &piece)
{
    rq_tensor before = piece.upload->tensor, part = before;
    before.rows = piece.first_row;
    part.rows = piece.rows;
    part.data += piece.first_row * rq_tensor_row_bytes(&part);
    if (part.scales)
        part.scales += rq_tensor_scale_bytes(&before);
    return part;
}

std::vector<Piece> cut(const std::vector<Upload> &uploads)
{
    std::vector<Piece> pieces;
    for (const Upload &u : uploads) {
        int step = u.tensor.rows;
        if (u.kind == Upload::MATRIX) {
            const size_t block_bytes =
                RQ_CEIL_DIV(u.bytes, u.tensor.rows) * FP8_BLOCK + Arena::ALIGNMENT;
            step =
                static_cast<int>(std::max<size_t>(UPLOAD_PIECE_BYTES / block_bytes, 1)) * FP8_BLOCK;
        }
        int row = 0;
        do
            pieces.push_back({&u, row, std::min(step, u.tensor.rows - row)});
        while ((row += step) < u.tensor.rows);
    }
    return pieces;
}

/* One call maps a file's pages faster than a fault for each would. It is only a hint. */
void copy_from_mapping(uint8_t *to, const uint8_t *from, size_t bytes)
{
    const size_t offset = reinterpret_cast<size_t>(from) % getpagesize();
    madvise(const_cast<uint8_t *>(from - offset), offset + bytes, MADV_POPULATE_READ);
    memcpy(to, from, bytes);
}

class Loader
{
public:
    Loader(const std::vector<Upload> &uploads, uint8_t *scratch, rq_progress progress)
        : pieces_(cut(uploads)), scratch_(scratch), progress_(progress)
    {
        for (const Upload &u : uploads)
            total_ += u.bytes;
    }

    rq_status run(rq_pool *pool, rq_error *err)
    {
        const size_t lanes =
            std::min({static_cast<size_t>(rq_pool_threads(pool)), size_t{UPLOAD_THREADS},
                      RQ_CEIL_DIV(total_, UPLOAD_PIECE_BYTES)});
        check(allocate(pinned_, lanes * UPLOAD_PIECE_BYTES + sizeof(int)));
        if (failure_ == cudaSuccess) {
            misfit_ = reinterpret_cast<int *>(pinned_.get() + lanes * UPLOAD_PIECE_BYTES);
            *misfit_ = 0;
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
        if (*misfit_)
            return rq_fail(
                err, RQ_ERR_UNSUPPORTED,
                "some weights are not finite, or lie outside the range of the GPU's 16-bit "
                "products; check the file, or use --exact or --device cpu");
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

    void send(const Lane &lane, size_t to, const void *from, size_t bytes)
    {
        check(cudaMemcpyAsync(reinterpret_cast<void *>(to), from, bytes, cudaMemcpyHostToDevice,
                              lane.stream));
    }

    size_t send_matrix(const Lane &lane, const Piece &piece)
    {
        const Upload &u = *piece.upload;
        const Matrix &m = u.matrix;
        rq_tensor part = slice(piece);
        const size_t code_bytes = part.rows * rq_tensor_row_bytes(&part),
                     scale_bytes = rq_tensor_scale_bytes(&part);
        const size_t scales_at = RQ_ROUND_UP(code_bytes, sizeof(float));
        if (scales_at + scale_bytes > UPLOAD_PIECE_BYTES) {
            check(cudaErrorInvalidValue);
            return 0;
        }
        copy_from_mapping(lane.pinned, part.data, code_bytes);
        if (scale_bytes)
            copy_from_mapping(lane.pinned + scales_at, part.scales, scale_bytes);

        if (m.codec == Codec::AS_FILED) {
            send(lane, u.to + m.at + (part.data - u.tensor.data), lane.pinned, code_bytes);
            send(lane, u.to + m.scales_at + (part.scales - u.tensor.scales),
                 lane.pinned + scales_at, scale_bytes);
        } else {
            send(lane, reinterpret_cast<size_t>(lane.device), lane.pinned, scales_at + scale_bytes);
            part.data = lane.device;
            part.scales = lane.device + scales_at;
            const size_t to =
                u.to + m.at + static_cast<size_t>(piece.first_row / TILE_ROWS) * m.pitch;
            check(pack(lane.stream, reinterpret_cast<uint8_t *>(to), part, m.codec, misfit_));
        }
        return code_bytes + scale_bytes;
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
        send(lane, u.to, u.kind == Upload::BYTES ? static_cast<const void *>(t.data) : words.data(),
             u.bytes);
        return u.bytes;
    }

    const std::vector<Piece> pieces_;
    uint8_t *const scratch_;
    const rq_progress progress_;
    size_t total_ = 0;
    PinnedMemory pinned_;
    int *misfit_ = nullptr;
    std::atomic<size_t> next_{0}, done_{0};
    std::atomic<cudaError_t> failure_{cudaSuccess};
};

} // namespace

rq_status upload(const std::vector<Upload> &uploads, uint8_t *scratch, rq_pool *pool,
                 rq_progress progress, rq_error *err)
{
    return Loader(uploads, scratch, progress).run(pool, err);
}

} // namespace rq::cuda
