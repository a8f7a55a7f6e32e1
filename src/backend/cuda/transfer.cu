/* Copying logits, activations and the cache between the device and the host. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

/* A host copy of some rows of an operand, and the conversion of its values. */
class Mirror
{
public:
    Mirror(Operand on_device, size_t rows)
        : device_(on_device), bytes_(rows * on_device.stride * on_device.value_bytes()),
          host_(on_device)
    {
        host_.data = bytes_.data();
    }

    rq_status read(Queue &queue, rq_error *err)
    {
        queue.copy(host_.data, device_.data, bytes_.size());
        return queue.finish(err);
    }

    rq_status write(Queue &queue, rq_error *err) const
    {
        queue.copy(device_.data, host_.data, bytes_.size());
        return queue.finish(err);
    }

    /* Integers pass through as the bits of a float. */
    float get(size_t row, int col) const
    {
        if (host_.format == Format::F32)
            return host_.row<float>(row)[col];
        return host_.format == Format::BF16
                   ? rq_bf16_to_float(narrow(row, col))
                   : rq_f16_to_float(narrow(row, col)) * power_of_two(host_.exponent);
    }

    void set(size_t row, int col, float value)
    {
        if (host_.format == Format::F32)
            host_.row<float>(row)[col] = value;
        else
            narrow(row, col) = host_.format == Format::BF16
                                   ? rq_float_to_bf16(value)
                                   : rq_float_to_f16(value * power_of_two(-host_.exponent));
    }

private:
    uint16_t &narrow(size_t row, int col) const
    {
        return host_.row<uint16_t>(row)[2 * host_.place(col / 2) + col % 2];
    }

    Operand device_;
    std::vector<uint8_t> bytes_;
    Operand host_;
};

/* An activation as the operand has it. */
struct Extent {
    size_t rows;
    int cols;

    Extent(const rq_shape &shape, const rq_layer_plan &plan, rq_activation which, int batch_rows)
    {
        const int parts = is_by_pick(which) ? rq_experts_used_of(&shape, &plan) : 1;
        rows = static_cast<size_t>(batch_rows) * parts;
        cols = rq_activation_width(&shape, &plan, which) / parts;
    }
};

} // namespace

rq_status Backend::logits(float *out, int first, int count, rq_error *err)
{
    const size_t pitch = logit_pitch(shape_.vocab), bytes = shape_.vocab * sizeof(float);
    queue_.check(cudaMemcpy2DAsync(out, bytes, scratch_.logits + first * pitch,
                                   pitch * sizeof(float), bytes, count, cudaMemcpyDeviceToHost,
                                   queue_.stream()));
    return finish(err);
}

rq_status Backend::get(void *out, int layer, rq_activation which, rq_error *err)
{
    const rq_layer_plan &plan = *rq_plan_of_layer(&network_, layer);
    const Extent extent(shape_, plan, which, rows_);
    const int parts = which == RQ_ACT_OUTPUT ? routed_parts_ : 0;
    Mirror mirror(act(which, plan), extent.rows),
        routed(act(RQ_ACT_EXPERT_OUTPUTS), extent.rows * parts);
    RQ_TRY(mirror.read(queue_, err));
    RQ_TRY(routed.read(queue_, err));
    float *values = static_cast<float *>(out);
    for (size_t row = 0; row < extent.rows; row++)
        for (int col = 0; col < extent.cols; col++, values++) {
            *values = mirror.get(row, col);
            for (int part = 0; part < parts; part++)
                *values += routed.get(row * parts + part, col);
        }
    return RQ_OK;
}

rq_status Backend::put(const void *in, int layer, rq_activation which, rq_error *err)
{
    const rq_layer_plan &plan = *rq_plan_of_layer(&network_, layer);
    const Extent extent(shape_, plan, which, rows_);
    Mirror mirror(act(which, plan), extent.rows);
    const float *values = static_cast<const float *>(in);
    for (size_t row = 0; row < extent.rows; row++)
        for (int col = 0; col < extent.cols; col++)
            mirror.set(row, col, *values++);
    if (which == RQ_ACT_OUTPUT)
        routed_parts_ = 0;
    return mirror.write(queue_, err);
}

uint8_t *Backend::cache_at(rq_cache_part part, int index) const
{
    return part == RQ_TAILS ? tails_.get() + index * cache_sizes_.tail_bytes
                            : pages_.get() + index * cache_sizes_.page_bytes;
}

void Backend::cache_read(void *out, rq_cache_range range)
{
    queue_.copy(out, cache_at(range.part, range.index) + range.offset, range.size);
}

void Backend::cache_write(const void *in, rq_cache_range range)
{
    queue_.copy(cache_at(range.part, range.index) + range.offset, in, range.size);
}

void Backend::cache_copy(rq_cache_part part, int to, int from)
{
    queue_.copy(cache_at(part, to), cache_at(part, from),
                part == RQ_TAILS ? cache_sizes_.tail_bytes : cache_sizes_.page_bytes);
}

} // namespace rq::cuda
