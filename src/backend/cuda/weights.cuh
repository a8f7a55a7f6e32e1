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
    size_t *origins;              /* [experts] on the device: where each one starts */
    size_t seats_at, seat_bytes;  /* of the experts that are resident: see backend/placement.h */
    int resident;
};

/* rq_draft_network, likewise. `markov_in` is a table, and stays as filed. */
struct DraftWeights {
    Mixer head_mixer;
    Matrix state, token, markov_in, markov_out;
    const float *state_norm, *token_norm, *confidence;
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
    DraftWeights draft;
    const rq_codebooks *books;
    const float *rope_rates; /* [rope_tables][32], each distinct set once */
    int rope_tables;

    /* Where the host's experts visit, one layer's at a time. It follows all other weights. */
    size_t guests_at, guest_bytes;
    int model_layers;

    std::vector<Upload> uploads;
    std::vector<float> host_rope_rates; /* what `uploads` points to */
    std::vector<size_t> host_origins;

    /* Gives everything its place in `arena`, and lists the uploads. Without a placement, expert i
     * has seat i. */
    void plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
              const rq_placement *placement);

    /* The address of the expert in that seat, or its place as a guest. A drafter's stages never
     * have guests, so theirs share one. */
    size_t origin(int layer, int seat) const
    {
        const LayerWeights &w = layers[layer];
        if (seat < w.resident)
            return w.seats_at + seat * w.seat_bytes;
        return guests_at + (layer < model_layers ? seat - w.resident : 0) * w.seat_bytes;
    }
};

/* The device memory that `upload` borrows. */
constexpr int UPLOAD_THREADS = 16;
constexpr size_t UPLOAD_PIECE_BYTES = 8 << 20;
constexpr size_t UPLOAD_SCRATCH_BYTES = UPLOAD_THREADS * UPLOAD_PIECE_BYTES;

/* Streams the uploads through pinned memory on all of the pool's threads. */
rq_status upload(const std::vector<Upload> &uploads, uint8_t *scratch, int *misfit, rq_pool *pool,
                 rq_progress progress, rq_error *err);

/* Sends the rows of a matrix from `first_row` on, which rq_copy_matrix() has put in pinned memory,
 * through as much device memory at `landing`. */
cudaError_t send_rows(cudaStream_t stream, uint8_t *landing, size_t origin, const Matrix &m,
                      int first_row, rq_tensor rows, int *misfit);

/* Bytes from one tile to the next, for that tensor in that codec. */
int tile_pitch(Codec codec, const rq_tensor &tensor);

/* Rearranges `tensor`, which is on the device, into tiles at `to`. Sets *misfit, in memory that the
 * device can write, if F16 cannot hold its values. */
cudaError_t pack(cudaStream_t stream, uint8_t *to, const rq_tensor &tensor, Codec codec,
                 int *misfit);

} // namespace rq::cuda
