/* A drafter's way out. Each token of a DSpark block changes the next one's logits, so they are
 * drawn one *slot* after another, for all the spans together, and without the host in between. */
#include "backend/cuda/backend.cuh"

namespace rq::cuda
{
namespace
{

constexpr int THREADS = 1024;

/* One slot of some spans. Block x takes span x of them. */
struct Slot {
    int first_row, block_size; /* span x has it in row first_row + x block_size of the batch */
    Operand logits;            /* a row for each span, like the next two */
    Operand markov_rows, markov_terms;
    const uint64_t *candidates; /* of the latest draw */
    int vocab;

    RQ_DEVICE int row() const { return first_row + blockIdx.x * block_size; }

    /* Any warp can ask. */
    RQ_DEVICE int32_t drawn() const { return winner(candidates + blockIdx.x * DRAW_BLOCKS); }
};

/* Looks up the Markov row of the token before the slot: the span's own, or the last one drawn. */
__global__ void __launch_bounds__(WARP)
    markov_kernel(Turn turn, const __grid_constant__ Slot slot, Rows rows, Matrix table,
                  const rq_codebooks *books)
{
    turn.admit_next();
    turn.await();
    const RowInfo info = rows[slot.row()];
    const int32_t token = info.before ? slot.drawn() : info.token;
    const rq_tensor tensor = table.as_filed(0);
    for (int col = lane_id() * GROUP_COLS; col < table.cols; col += WARP * GROUP_COLS) {
        float v[GROUP_COLS];
        rq_tensor_decode8(v, &tensor, token, col, books);
#pragma unroll
        for (int i = 0; i < GROUP_COLS; i += 2)
            slot.markov_rows.store(blockIdx.x, (col + i) / 2, {v[i], v[i + 1]});
    }
}

__global__ void __launch_bounds__(THREADS)
    add_terms_kernel(Turn turn, const __grid_constant__ Slot slot)
{
    turn.admit_next();
    turn.await();
    const int token = blockIdx.y * THREADS + threadIdx.x;
    if (token < slot.vocab)
        slot.logits.row<float>(blockIdx.x)[token] +=
            slot.markov_terms.row<float>(blockIdx.x)[token];
}

/* What DSpark's confidence head reads. */
struct Confidence {
    const float *weights; /* [width + rank] */
    Operand streams, controls;
    int width;
    float mix_eps;
};

/* The head's input is the blend of the streams before its norm, and then the Markov row. */
__global__ void __launch_bounds__(THREADS)
    stated_confidence_kernel(Turn turn, const __grid_constant__ Slot slot, Confidence c,
                             rq_guess *out)
{
    turn.admit_next();
    turn.await();
    const float *streams = c.streams.row<float>(slot.row());
    float sum = 0;
#pragma unroll
    for (int i = 0; i < RQ_STREAMS; i++) {
        const float pre = sigmoid(c.controls.row<float>(slot.row())[i]) + c.mix_eps;
#pragma unroll 4
        for (int col = threadIdx.x; col < c.width; col += THREADS)
            sum += pre * streams[i * c.width + col] * c.weights[col];
    }
    for (int pair = threadIdx.x; pair < slot.markov_rows.stride / 2; pair += THREADS) {
        const float2 v = slot.markov_rows.load(blockIdx.x, pair);
        sum += v.x * c.weights[c.width + 2 * pair] + v.y * c.weights[c.width + 2 * pair + 1];
    }
    const rq_guess guess = {slot.drawn(), sigmoid(block_sum(sum))};
    if (threadIdx.x == 0)
        out[slot.row()] = guess;
}

__global__ void __launch_bounds__(THREADS)
    probability_kernel(Turn turn, const __grid_constant__ Slot slot, rq_guess *out)
{
    turn.admit_next();
    turn.await();
    const float *logits = slot.logits.row<float>(blockIdx.x);
    const int32_t token = slot.drawn();
    const float own = logits[token];
    float sum = 0;
#pragma unroll 16
    for (int other = threadIdx.x; other < slot.vocab; other += THREADS)
        sum += __expf(logits[other] - own);
    sum = block_sum(sum);
    if (threadIdx.x == 0)
        out[slot.row()] = {token, 1 / sum};
}

} // namespace

void Backend::guess_slots(const rq_guess_args &args, int first_span, const Drawing &drawing)
{
    const Matrix &table = outside(args.markov_in);
    const int spans = drawing.count(), size = network_.draft.block_size;
    const Operand all_logits = logit_rows();
    const Confidence confidence = {weights_.layers[0].values(args.confidence), act(RQ_ACT_STREAMS),
                                   act(RQ_ACT_CONTROLS), shape_.width, shape_.mix_eps};
    for (int i = 0; i < size; i++) {
        const int first_row = first_span * size + i;
        const Slot slot = {
            first_row,
            size,
            {all_logits.row(first_row), size * all_logits.stride, Format::F32},
            Operand{scratch_.head_input, table.cols, input_format(path_)}.for_magnitude(
                table.magnitude),
            {scratch_.draft.markov_terms, all_logits.stride, Format::F32},
            scratch_.draft.candidates,
            shape_.vocab};
        if (args.markov_out) {
            queue_.stage("Markov terms");
            queue_.launch(markov_kernel, {spans, WARP}, slot, Rows{scratch_.row_words}, table,
                          weights_.books);
            multiply("Markov terms",
                     {dense(outside(args.markov_out), slot.markov_rows, slot.markov_terms)}, spans,
                     path_);
            queue_.launch(add_terms_kernel,
                          {dim3(spans, RQ_CEIL_DIV(shape_.vocab, THREADS)), THREADS}, slot);
        }
        drawing.launch(slot.logits, i, scratch_.draft.candidates, nullptr);
        if (args.confidence)
            queue_.launch(stated_confidence_kernel, {spans, THREADS}, slot, confidence, guesses_);
        else
            queue_.launch(probability_kernel, {spans, THREADS}, slot, guesses_);
    }
}

rq_status Backend::guess(rq_guess *out, const rq_guess_args *args, const rq_draw *draws,
                         rq_error *err)
{
    const int spans = rows_ / network_.draft.block_size;
    multiply("head", {dense(outside(RQ_W_HEAD), act(RQ_ACT_INPUT), logit_rows())}, rows_, path_);
    for (int done = 0; done < spans;) {
        const Drawing drawing(queue_, scratch_.draw, draw_pinned_, draws + done, spans - done);
        guess_slots(*args, done, drawing);
        queue_.pause();
        RQ_TRY(finish(err));
        done += drawing.count();
    }
    std::copy_n(guesses_, rows_, out);
    return RQ_OK;
}

} // namespace rq::cuda
