/* The two ends of a step: describing the batch to the device, and turning its rows into tokens. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

bool is_decode_step(const rq_batch &batch)
{
    return batch.rows <= RQ_DECODE_ROWS &&
           std::all_of(batch.spans, batch.spans + batch.span_count,
                       [](const rq_span &span) { return span.rows <= RQ_DECODE_SPAN; });
}

bool can_join_chain(const Operation &operation)
{
    return std::holds_alternative<rq_multiply_args>(operation) ||
           std::holds_alternative<rq_route_args>(operation) ||
           std::holds_alternative<SumExperts>(operation) ||
           std::holds_alternative<rq_mix_args>(operation);
}

/* Grids are sized for a position at or above the highest, so that one recording serves many steps.
 */
int rounded_reach(int position, int context)
{
    int reach = 2047;
    while (reach < position)
        reach = 2 * reach + 1;
    return std::min(reach, context - 1);
}

/* The type in which rows of the embedding table cross the bus. */
rq_type crossing_type(const rq_tensor &table)
{
    return table.type == RQ_F16 || table.type == RQ_BF16 ? table.type : RQ_F32;
}

} // namespace

/* Writes the pinned copy of Rows, and returns its size in words. */
size_t Backend::describe_rows(const rq_batch &batch)
{
    RowInfo *info = reinterpret_cast<RowInfo *>(row_words_);
    int words = static_cast<int>(batch.rows * sizeof *info / sizeof(int)), row = 0;
    drafting_ = rq_is_for_drafter(&batch);
    reach_ = 0;
    mean_position_ = 0;
    for (const rq_span *span = batch.spans; span < batch.spans + batch.span_count; span++) {
        for (int i = 0; i < span->rows; i++, row++)
            info[row] = {span->position + i,
                         batch.tokens[row],
                         span->tail,
                         words,
                         i,
                         span->rows - 1 - i,
                         rq_window_of(&network_, span, span->position + i)};
        const int last = span->position + span->rows - 1;
        const int pages = drafting_ ? 0 : last / RQ_PAGE_TOKENS + 1;
        std::copy_n(span->pages, pages, row_words_ + words);
        words += pages;
        reach_ = std::max(reach_, last);
        mean_position_ += (span->position + last) / 2.0 * span->rows / batch.rows;
    }
    return words;
}

/* The table stays on the host: a step reads a few rows of its gigabyte. */
void Backend::look_up_embeddings(int first_row, int rows)
{
    auto look_up = [&](size_t i) {
        const rq_tensor &table = network_.weights[RQ_W_EMBEDDING];
        const size_t row = first_row + i, bytes = rq_tensor_row_bytes(&table);
        if (crossing_type(table) == table.type)
            memcpy(reinterpret_cast<uint8_t *>(embedded_) + row * bytes,
                   table.data + batch_->tokens[row] * bytes, bytes);
        else
            rq_tensor_row(embedded_ + row * shape_.width, &table, batch_->tokens[row]);
    };
    const rq_task task = [](void *context, size_t i, int) {
        (*static_cast<decltype(look_up) *>(context))(i);
    };
    if (rows > RQ_DECODE_SPAN)
        rq_pool_for(pool_, rows, task, &look_up);
    else
        for (int i = 0; i < rows; i++)
            look_up(i);
}

bool Backend::begin(const rq_batch *batch, int replay_key)
{
    if (host_) {
        host_->review();
        host_->expect(*batch);
    }
    batch_ = batch;
    rows_ = batch->rows;
    decoding_ = is_decode_step(*batch);
    path_ = options_.exact ? Path::EXACT : rows_ <= RQ_DECODE_ROWS ? Path::DECODE : Path::PREFILL;
    queue_.stages().clear();
    queue_.set_overlap(path_ == Path::DECODE || (path_ == Path::PREFILL && !host_ && !ranks_));

    queue_.check(cudaEventSynchronize(inputs_read_));
    queue_.copy(scratch_.row_words, row_words_, describe_rows(*batch) * sizeof(int));
    queue_.check(cudaEventRecord(inputs_read_, queue_.stream()));
    if (decoding_) /* a replayed step launches nothing, so this cannot wait until it does */
        look_up_embeddings(0, rows_);
    if (drafting_) /* its stages see a window and no further */
        reach_ = RQ_WINDOW;
    else if (decoding_)
        reach_ = rounded_reach(reach_, options_.context);
    on_record_ = decoding_ && replay_key;
    ngrams_gathered_ = on_record_;
    if (on_record_ && !drafting_)
        ngrams_.gather_all(batch);
    if (host_)
        host_->begin(rows_, decoding_, on_record_);
    return on_record_ && recordings_.begin(queue_, {replay_key, rows_, reach_});
}

void Backend::lower()
{
    queue_.check(cudaSetDevice(options_.device_number));
    if (on_record_ && !collected_.empty())
        recordings_.operations() = collected_;
    if (path_ == Path::DECODE && rows_ <= FEW_ROWS && !collected_.empty())
        mailboxes_.open(queue_, scratch_.mailboxes);
    for (size_t i = 0, taken; i < collected_.size(); i += taken) {
        if (!can_join_chain(collected_[i]))
            end_chain();
        if (i == 0 || !std::holds_alternative<rq_mix_args>(collected_[i - 1]) ||
            !std::holds_alternative<rq_multiply_args>(collected_[i]))
            posted_input_ = {};
        taken = ranks_ && rows_ > RQ_DECODE_ROWS ? launch_around_sum(i) : launch_reordered(i);
        if (taken)
            continue;
        std::visit([&](const auto &args) { launch(args); }, collected_[i]);
        taken = 1;
    }
    end_chain();
    collected_.clear();
}

void Backend::launch(Embed)
{
    queue_.stage("embed", 1.0 * rows_ * RQ_STREAMS * shape_.width * sizeof(float));
    /* The device reads one run of a prompt's rows while the host looks up the next. */
    constexpr int RUN = 1024;
    for (int first = 0; first < rows_; first += RUN) {
        const int rows = std::min(RUN, rows_ - first);
        if (!decoding_)
            look_up_embeddings(first, rows);
        embed(queue_,
              {act(RQ_ACT_STREAMS).row<float>(0),
               scratch_.turns,
               embedded_,
               crossing_type(network_.weights[RQ_W_EMBEDDING]),
               weights_.rope_rates,
               {scratch_.row_words},
               shape_.width,
               weights_.rope_tables,
               options_.max_rows,
               first},
              rows);
    }
    if (!on_record_) /* the host can prepare the next batch while this one runs */
        queue_.check(cudaEventRecord(inputs_read_, queue_.stream()));
}

void Backend::end()
{
    queue_.pause();
    if (on_record_) {
        recordings_.end(queue_, magnitudes_);
        queue_.check(cudaEventRecord(inputs_read_, queue_.stream()));
    }
    if (host_)
        host_->end();
}

/* A decode step writes only to slots of the cache that it does not read first, so it can be done
 * over. Its launches need nothing from the caller's batch. */
bool Backend::repeat_if_abandoned()
{
    if (!host_ || !host_->await_step())
        return false;
    queue_.check(cudaStreamSynchronize(queue_.stream()));
    queue_.faults()->not_finite = false; /* it ran on without some experts */
    queue_.stages().clear();
    on_record_ = false;
    collected_ = recordings_.operations();
    host_->begin(rows_, true, false);
    lower();
    end();
    return true;
}

/* Logits always come from the decode kernels, so they do not depend on how many are asked for.
 * They are enqueued before the step is awaited: waking this thread takes as long as they do. */
void Backend::head(const int32_t *rows, int count)
{
    const Path path = options_.exact ? Path::EXACT : Path::DECODE;
    const Operand input =
        Operand{scratch_.head_input, shape_.width, input_format(path)}.for_magnitude(
            magnitudes_[RQ_ACT_INPUT]);
    do {
        queue_.stage("head");
        gather_rows(queue_, input, act(RQ_ACT_INPUT), rows, count, shape_.width);
        multiply("head", {dense(outside(RQ_W_HEAD), input, logit_rows())}, count, path);
        queue_.pause();
    } while (repeat_if_abandoned());
}

rq_status Backend::draw(int32_t *tokens, const rq_draw *draws, int count, rq_error *err)
{
    return cuda::draw(queue_, scratch_.draw, draw_pinned_, logit_rows(), tokens, draws, count, err);
}

} // namespace rq::cuda
