/* Opening a back end on the GPU, and the C table in front of that. */
#include <exception>
#include <type_traits>

#include "backend/cuda/backend.cuh"

extern "C" {
#include "backend/devices.h"
}

namespace rq::cuda
{
namespace
{

/* A method as an entry of the C table. No exception may pass it. */
template <auto METHOD>
struct Entry;
template <class Result, class... Args, Result (Backend::*METHOD)(Args...)>
struct Entry<METHOD> {
    static Result call(rq_backend *be, Args... args) noexcept
    {
        Backend &backend = *static_cast<Backend *>(be);
        backend.lower();
        if constexpr (!std::is_same_v<Entry, Entry<&Backend::head>>)
            backend.repeat_if_abandoned();
        return (backend.*METHOD)(args...);
    }
};

/* The same for an operation that is only collected. */
template <class Args>
void collect(rq_backend *be, const Args *args) noexcept
{
    static_cast<Backend *>(be)->collect(*args);
}

constexpr rq_backend_ops make_ops()
{
    rq_backend_ops ops{};
    ops.close = [](rq_backend *be) { delete static_cast<Backend *>(be); };
    ops.embed = [](rq_backend *be) { static_cast<Backend *>(be)->collect(Embed{}); };
    ops.sum_experts = [](rq_backend *be) { static_cast<Backend *>(be)->collect(SumExperts{}); };
    ops.sum = [](rq_backend *be) { static_cast<Backend *>(be)->sum(); };
    ops.expect = [](rq_backend *be, const rq_batch *batch) {
        static_cast<Backend *>(be)->expect(batch);
    };
    ops.mix = collect, ops.multiply = collect, ops.store = collect, ops.select = collect;
    ops.attend = collect, ops.route = collect;
    ops.tap = collect, ops.join = collect, ops.remember = collect;
    ops.store_index = collect, ops.look_up = collect, ops.recall = collect;
#define RQ_ENTRY(name) ops.name = Entry<&Backend::name>::call
    RQ_ENTRY(begin), RQ_ENTRY(end), RQ_ENTRY(head), RQ_ENTRY(draw), RQ_ENTRY(logits);
    RQ_ENTRY(finish), RQ_ENTRY(guess), RQ_ENTRY(get), RQ_ENTRY(put);
    RQ_ENTRY(cache_read), RQ_ENTRY(cache_write), RQ_ENTRY(cache_copy);
    RQ_ENTRY(bandwidth), RQ_ENTRY(profile), RQ_ENTRY(traffic);
#undef RQ_ENTRY
    return ops;
}

constexpr rq_backend_ops OPS = make_ops();

rq_footprint footprint(const rq_network *network, const rq_backend_options *options) noexcept
{
    Arena weight_arena, scratch_arena;
    Weights weights;
    weights.plan(weight_arena, *network, *options, nullptr);
    Scratch{}.plan(scratch_arena, *network, *options, weights.rope_tables);
    return {weight_arena.size(), std::max(scratch_arena.size(), UPLOAD_SCRATCH_BYTES),
            rq_host_experts_bytes(network, options->experts.on_host)};
}

rq_status open(rq_backend **out, const rq_network *network, const rq_backend_options *options,
               rq_error *err)
{
    *out = nullptr;
    try {
        auto backend = std::make_unique<Backend>(*network, *options);
        RQ_TRY(backend->open(err));
        *out = backend.release();
        return RQ_OK;
    } catch (const std::exception &failure) { /* of memory, or of threads */
        return rq_fail(err, RQ_ERR_MEMORY, "cannot open the GPU: %s", failure.what());
    }
}

/* A gate and an `up` of unlike types take Codec::BLOCKS, which has no place for separate scales. */
rq_status check_types(const std::vector<Upload> &uploads, rq_error *err)
{
    for (const Upload &u : uploads)
        if (u.kind == Upload::MATRIX && u.matrix.codec == Codec::BLOCKS && u.tensor.scales)
            return rq_fail(
                err, RQ_ERR_UNSUPPORTED,
                "an expert has %s in only one of its gate and up matrices, which the GPU "
                "cannot run fast; use --exact or --device cpu",
                rq_type_describe(u.tensor.type)->name);
    return RQ_OK;
}

/* In unified memory the driver may refuse what only the page cache holds, and after a download that
 * is the model itself. */
void make_room(const rq_network &network, size_t wanted_bytes)
{
    size_t free_bytes = 0, total_bytes = 0;
    cudaMemGetInfo(&free_bytes, &total_bytes);
    if (free_bytes < wanted_bytes)
        rq_network_visit(
            &network, [](void *, const rq_tensor *tensor, rq_weight_role) { evict(*tensor); },
            nullptr);
}

/* One of two parts of loading, reported as a stretch of the whole. */
struct Stretch {
    rq_progress whole;
    uint64_t before, after;

    rq_progress progress()
    {
        const auto report = [](void *user, uint64_t done, uint64_t total) {
            const Stretch &s = *static_cast<const Stretch *>(user);
            s.whole.report(s.whole.user, s.before + done, s.before + total + s.after);
        };
        return whole.report ? rq_progress{report, this} : whole;
    }
};

} // namespace

Backend::Backend(const rq_network &network, const rq_backend_options &options)
    : rq_backend{&OPS}, network_(network), shape_(network.shape), options_(options),
      layer_caches_(rq_layers_and_stages(&network)), stores_(layer_caches_.size()),
      index_norms_(layer_caches_.size())
{
    constexpr int LAYER_OPERATIONS = 16; /* at most */
    collected_.reserve((layer_caches_.size() + 1) * LAYER_OPERATIONS);
    magnitudes_.fill(1);
    cache_sizes_ = rq_cache_layout(layer_caches_.data(), &network, options.exact);
}

Backend::~Backend()
{
    lower();
    repeat_if_abandoned();
    finish(nullptr);
    host_.reset();
    if (inputs_read_)
        cudaEventDestroy(inputs_read_);
    rq_pool_close(pool_);
}

rq_status Backend::open(rq_error *err)
{
    RQ_TRY(rq_pool_open(&pool_, options_.threads, err));
    Card card;
    RQ_TRY(describe_card(&card, options_, err));
    queue_.open(card, options_.profile);
    if (options_.fp8 && card.hopper)
        queue_.expect_fp8();
    else if (options_.fp8 && options_.notify)
        options_.notify("--fp8 changes nothing on this GPU; it is for the H100 and the H200");
    queue_.check(cudaEventCreateWithFlags(&inputs_read_, cudaEventDisableTiming));
    if (options_.experts.on_host)
        RQ_TRY(host_.emplace(queue_, network_, options_, weights_).assign_slots(err));
    if (options_.peers)
        ranks_.emplace(queue_, *options_.peers, shape_.width);
    RQ_TRY(take_memory(err));
    RQ_TRY(ngrams_.open(network_, options_, err));
    return load_weights(err);
}

rq_status Backend::take_memory(rq_error *err)
{
    const rq_footprint bytes = footprint(&network_, &options_);
    scratch_bytes_ = bytes.scratch;
    weight_bytes_ = bytes.weights;
    if (options_.unified)
        make_room(network_, bytes.weights + bytes.scratch +
                                options_.tails * cache_sizes_.tail_bytes +
                                options_.pages * cache_sizes_.page_bytes);
    queue_.check(allocate(weight_memory_, bytes.weights));
    queue_.check(allocate(scratch_memory_, bytes.scratch));
    queue_.check(allocate(tails_, options_.tails * cache_sizes_.tail_bytes));
    queue_.check(allocate(pages_, options_.pages * cache_sizes_.page_bytes));
    RQ_TRY(queue_.finish(err));

    Arena weight_arena(weight_memory_.get()), scratch_arena(scratch_memory_.get());
    weights_.plan(weight_arena, network_, options_, host_ ? &host_->placement() : nullptr);
    scratch_.plan(scratch_arena, network_, options_, weights_.rope_tables);
    if (!options_.exact)
        RQ_TRY(check_types(weights_.uploads, err));

    const auto plan_pinned = [&](Arena arena) {
        row_words_ = arena.take<int>(max_row_words(options_));
        embedded_ = arena.take<float>(static_cast<size_t>(options_.max_rows) * shape_.width);
        draw_pinned_ = arena.take<uint8_t>(scratch_.draw.pinned_bytes());
        guesses_ = arena.take<rq_guess>(RQ_DECODE_ROWS);
        return arena.size();
    };
    queue_.check(allocate(pinned_memory_, plan_pinned(Arena())));
    RQ_TRY(queue_.finish(err));
    plan_pinned(Arena(pinned_memory_.get()));
    return RQ_OK;
}

rq_status Backend::load_weights(rq_error *err)
{
    const rq_expert_options &experts = options_.experts;
    Stretch to_device = {options_.progress, 0,
                         rq_host_copies_bytes(&network_, experts.on_host, experts.copied)};
    Stretch to_host = {options_.progress, 0, 0};
    for (const Upload &u : weights_.uploads)
        to_host.before += u.bytes;
    RQ_TRY(upload(weights_.uploads, scratch_memory_.get(), queue_.faults(),
                  options_.unified || experts.on_disk, pool_, to_device.progress(), err));
    weights_.uploads = {};
    queue_.check(cudaMemsetAsync(scratch_memory_.get(), 0, scratch_bytes_, queue_.stream()));
    queue_.check(cudaMemsetAsync(reinterpret_cast<void *>(weights_.staging_at), 0,
                                 weights_.staging_bytes, queue_.stream()));
    RQ_TRY(queue_.finish(err));
    if (queue_.faults()->tiny_weights && options_.notify)
        options_.notify("some weights are so much smaller than the rest of their matrix that the "
                        "GPU rounds them to zero; 'rorqual check -m' shows whether that matters");
    return host_ ? host_->open(scratch_.host, pool_, to_host.progress(), err) : RQ_OK;
}

} // namespace rq::cuda

const rq_device rq_cuda_device = {"cuda", rq::cuda::probe, rq::cuda::footprint, rq::cuda::open,
                                  true};
