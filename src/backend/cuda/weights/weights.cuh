/* The network's weights in device memory, and their way there. */
#pragma once

#include <array>
#include <vector>

#include "backend/cuda/runtime/arena.cuh"
#include "backend/cuda/stages.cuh"

extern "C" {
#include "backend/offload/host_experts.h"
}

namespace rq::cuda
{

/* By role. What is not a product's matrix has only an address and a magnitude. A routed expert's
 * matrices are placed within any one expert. */
using RoleMatrices = std::array<Matrix, RQ_W_COUNT>;

constexpr rq_weight_role EXPERT_ROLES[] = {RQ_W_EXPERT_GATE, RQ_W_EXPERT_UP, RQ_W_EXPERT_DOWN};

struct LayerWeights {
    RoleMatrices roles; /* those outside the layers too */
    int rope_table;
    size_t *origins; /* [experts] on the device: where each one starts */
    size_t slots_at,
        slot_bytes; /* of the experts that are resident: see backend/offload/placement.h */
    int resident;

    const Matrix &operator[](rq_weight_role role) const { return roles[role]; }

    /* Null for a role that is absent. */
    template <class T = float>
    const T *values(rq_weight_role role) const
    {
        return reinterpret_cast<const T *>(roles[role].at);
    }
};

/* Something to be copied to the device. */
struct Upload {
    enum Kind {
        MATRIX,   /* `tensor` into the layout of `matrix`, whose `at` counts from `to` */
        FLOATS,   /* `tensor` as F32, followed by zeros up to `bytes` */
        INTEGERS, /* `tensor` as I32 */
        BYTES,    /* `bytes` from `tensor.data` */
    } kind;
    size_t to, bytes;
    rq_tensor tensor;
    Matrix matrix;
};

struct Weights {
    std::vector<LayerWeights> layers;
    const rq_codebooks *books;
    const float *rope_rates; /* [rope_tables][32], each distinct set once */
    int rope_tables;

    /* The staging buffer for the host's experts, one layer's at a time. It follows all other
     * weights. */
    size_t staging_at, staging_bytes;
    int model_layers;

    std::vector<Upload> uploads;
    std::vector<float> host_rope_rates; /* what `uploads` points to */
    std::vector<size_t> host_origins;

    /* Gives everything its place in `arena`, and lists the uploads. Without a placement, expert i
     * has slot i. An arena that only measures has no weight read, and leaves all magnitudes at 1.
     */
    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
              const rq_placement *placement);

    /* The address of the expert in that slot, or its place in the staging buffer. A drafter's
     * stages are never staged, so theirs share one. */
    size_t origin(int layer, int slot) const
    {
        const LayerWeights &w = layers[layer];
        if (slot < w.resident)
            return w.slots_at + slot * w.slot_bytes;
        return staging_at + (layer < model_layers ? slot - w.resident : 0) * w.slot_bytes;
    }
};

/* The device memory that `upload` borrows. */
constexpr int UPLOAD_THREADS = 16;
constexpr size_t UPLOAD_PIECE_BYTES = 8 << 20;
constexpr size_t UPLOAD_SCRATCH_BYTES = UPLOAD_THREADS * UPLOAD_PIECE_BYTES;

/* Streams the uploads through pinned memory on all of the pool's threads. With `evict`, what has
 * been sent leaves the page cache. */
rq_status upload(const std::vector<Upload> &uploads, uint8_t *scratch, Faults *faults, bool evict,
                 rq_pool *pool, rq_progress progress, rq_error *err);

/* Drops a matrix from the page cache, if it is in a file. */
void evict(const rq_tensor &tensor);

/* Sends the rows of a matrix from `first_row` on, which rq_copy_matrix() has put in pinned memory,
 * through as much device memory at `landing`. */
cudaError_t send_rows(cudaStream_t stream, uint8_t *landing, size_t origin, const Matrix &m,
                      int first_row, rq_tensor rows, Faults *faults);

/* How a tensor of that magnitude is kept in that codec. It has no address yet. */
Matrix describe_matrix(const rq_tensor &tensor, Codec codec, float magnitude);

/* Rearranges `tensor`, some rows of `m` that are on the device, into tiles at `to`. */
cudaError_t pack(cudaStream_t stream, uint8_t *to, const rq_tensor &tensor, const Matrix &m,
                 Faults *faults);

} // namespace rq::cuda
