/* The network's weights in device memory, and their way there. */
#pragma once

#include <vector>

#include "backend/cuda/arena.cuh"
#include "backend/cuda/stages.cuh"

namespace rq::cuda
{

struct CompressorWeights {
    Matrix value, gate;
    const float *ape, *norm;
};

struct ExpertWeights {
    Matrix gate, up, down;
};

/* rq_layer, member for member. */
struct LayerWeights {
    int rope_table;
    Mixer attention_mixer, expert_mixer;
    Matrix q_a, q_b, kv, out_a, out_b, index_q, index_weights, router;
    const float *q_norm, *kv_norm, *sinks, *router_bias;
    const int32_t *token_routes;
    CompressorWeights compressor, index_compressor;
    ExpertWeights shared, routed; /* `routed` is the layout within any one expert */
    const size_t *origins;        /* [experts] on the device: where each one starts */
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
    Matrix head;
    Mixer head_mixer;
    const rq_codebooks *books;
    const float *rope_rates; /* [rope_tables][32], each distinct set once */
    int rope_tables;

    std::vector<Upload> uploads;
    std::vector<float> host_rope_rates; /* what `uploads` points to */
    std::vector<size_t> host_origins;

    /* Gives everything its place in `arena`, and lists the uploads. */
    void plan(Arena &arena, const rq_network &network, bool exact);
};

/* The device memory that `upload` borrows. */
constexpr int UPLOAD_THREADS = 16;
constexpr size_t UPLOAD_PIECE_BYTES = 8 << 20;
constexpr size_t UPLOAD_SCRATCH_BYTES = UPLOAD_THREADS * UPLOAD_PIECE_BYTES;

/* Streams the uploads through pinned memory on all of the pool's threads. */
rq_status upload(const std::vector<Upload> &uploads, uint8_t *scratch, rq_pool *pool,
                 rq_progress progress, rq_error *err);

/* Bytes from one tile to the next, for that tensor in that codec. */
int tile_pitch(Codec codec, const rq_tensor &tensor);

/* Rearranges `tensor`, which is on the device, into tiles at `to`. Sets *misfit, in memory that the
 * device can write, if F16 cannot hold its values. */
cudaError_t pack(cudaStream_t stream, uint8_t *to, const rq_tensor &tensor, Codec codec,
                 int *misfit);

} // namespace rq::cuda
