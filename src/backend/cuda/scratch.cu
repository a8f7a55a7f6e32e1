#include "backend/cuda/scratch.cuh"

#include "backend/cuda/chain/mail.cuh"

namespace rq::cuda
{
namespace
{

Format format_of(rq_activation which, Path path)
{
    switch (which) {
    case RQ_ACT_INPUT:
    case RQ_ACT_LATENT:
    case RQ_ACT_QUERIES:
    case RQ_ACT_INDEX_QUERIES:
    case RQ_ACT_HEADS:
    case RQ_ACT_GROUPS:
    case RQ_ACT_SHARED_HIDDEN:
    case RQ_ACT_HIDDEN:
    case RQ_ACT_MEMO:
    case RQ_ACT_POOLED:
    case RQ_ACT_NGRAMS:
        return input_format(path);
    case RQ_ACT_ENGRAM:
    case RQ_ACT_EXPERT_OUTPUTS:
    case RQ_ACT_OUTPUT: /* no norm has bounded these, so they may be too large for F16 */
        return path == Path::PREFILL ? Format::BF16 : Format::F32;
    default:
        return Format::F32;
    }
}

/* Products write pairs, so the two widths that may be odd are padded. */
int stride_of(rq_activation which, int width)
{
    return which == RQ_ACT_ROUTER || which == RQ_ACT_INDEX_WEIGHTS ? RQ_ROUND_UP(width, 2) : width;
}

/* All but the queries and the scores, which share their memory. */
void plan_choices(IndexScratch &index, Arena &arena, const rq_network &network, int rows,
                  int most_scored)
{
    const int blocks = rq_widest_activation(&network, RQ_ACT_CANDIDATES);
    index.weights = arena.take<float>(static_cast<size_t>(rows) * RQ_MAX_INDEX_HEADS);
    index.score_capacity = index_score_capacity(rows, most_scored);
    index.block_scores = arena.take<float>(blocks ? index.score_capacity / RQ_CANDIDATE_ROWS : 0);
    index.winner_capacity =
        std::max(top_k_winner_capacity(most_scored, network.shape.top_k),
                 top_k_winner_capacity(RQ_CEIL_DIV(most_scored, RQ_CANDIDATE_ROWS), blocks));
    index.winner_scores = arena.take<float>(RQ_DECODE_ROWS * index.winner_capacity);
    index.winner_rows = arena.take<int32_t>(RQ_DECODE_ROWS * index.winner_capacity);
}

} // namespace

Format input_format(Path path)
{
    return path == Path::EXACT    ? Format::F32
           : path == Path::DECODE ? Format::F16_CHUNKS
                                  : Format::F16_PAIRS;
}

size_t max_row_words(const rq_backend_options &options)
{
    const size_t spans = std::min(options.tails, options.max_rows);
    return options.max_rows * sizeof(RowInfo) / sizeof(int) +
           spans * RQ_CEIL_DIV(options.context, RQ_PAGE_TOKENS);
}

Operand Scratch::operand(const rq_shape &shape, const rq_layer_plan &plan, rq_activation which,
                         Path path) const
{
    const int width = rq_activation_width(&shape, &plan, which);
    return {activations[which],
            stride_of(which, is_by_pick(which) ? width / rq_experts_used_of(&shape, &plan) : width),
            format_of(which, path)};
}

void DraftScratch::plan(Arena &arena, const rq_network &network, const rq_backend_options &options)
{
    const rq_draft_network &draft = network.draft;
    if (!draft.stages)
        return;
    const size_t spans = RQ_DECODE_ROWS / draft.block_size;
    const size_t input_bytes =
        static_cast<size_t>(options.max_rows) * network.shape.width * (options.exact ? 4 : 2);
    features = arena.take<uint8_t>((draft.pairs_with_previous ? RQ_STREAMS : draft.tap_count) *
                                   input_bytes);
    exponents = arena.take<int>(static_cast<size_t>(options.max_rows) * RQ_MAX_TAPS);
    token_features = arena.take<uint8_t>(input_bytes);
    markov_terms =
        arena.take<float>(draft.markov_rank ? spans * logit_pitch(network.shape.vocab) : 0);
    candidates = arena.take<uint64_t>(spans * DRAW_BLOCKS);
}

void Scratch::plan(Arena &arena, const rq_network &network, const rq_backend_options &options,
                   int rope_tables)
{
    const rq_shape &shape = network.shape;
    const size_t rows = options.max_rows, picks = rows * shape.experts_used;
    const auto row_bytes = [&](rq_activation which, Path path) {
        return static_cast<size_t>(stride_of(which, rq_widest_activation(&network, which))) *
               (format_of(which, path) == Format::F32 ? 4 : 2);
    };
    const auto bytes = [&](rq_activation which) {
        return std::max(rows * row_bytes(which, options.exact ? Path::EXACT : Path::PREFILL),
                        RQ_DECODE_ROWS * row_bytes(which, Path::DECODE));
    };
    const auto take = [&](std::initializer_list<rq_activation> list) {
        for (const rq_activation which : list)
            activations[which] = arena.take<uint8_t>(bytes(which));
    };

    take({RQ_ACT_STREAMS, RQ_ACT_CONTROLS, RQ_ACT_INPUT, RQ_ACT_OUTPUT, RQ_ACT_ROUTER, RQ_ACT_PICKS,
          RQ_ACT_PICK_WEIGHTS, RQ_ACT_SELECTION, RQ_ACT_CANDIDATES, RQ_ACT_INDEX_WEIGHTS});
    row_words = arena.take<int>(max_row_words(options));
    turns = arena.take<float2>(rope_tables * rows * RQ_ROPE_PAIRS);
    mix_sums = arena.take<float>(rows * RQ_CEIL_DIV(shape.width, MIX_COLS) * MIX_SUMS);
    last_pre = arena.take<float>(rows * RQ_STREAMS);
    routing = {static_cast<int32_t *>(activations[RQ_ACT_PICKS]),
               static_cast<float *>(activations[RQ_ACT_PICK_WEIGHTS]),
               arena.take<int>(picks),
               arena.take<Bundle>(picks),
               arena.take<int>(1),
               arena.take<unsigned>(1)};
    mailboxes = arena.take<uint8_t>(chain::Mailboxes::BYTES);
    head_input = arena.take<float>(static_cast<size_t>(RQ_MAX_LOGIT_ROWS) * shape.width);
    logits = arena.take<float>(static_cast<size_t>(RQ_MAX_LOGIT_ROWS) * logit_pitch(shape.vocab));
    draw.plan(arena, shape.vocab);
    draft.plan(arena, network, options);
    activations[RQ_ACT_MEMO] = draft.token_features; /* which are used up before there is a memo */
    host.plan(arena, network, options);
    if (options.fp8) {
        const size_t most = std::max({bytes(RQ_ACT_INPUT), bytes(RQ_ACT_LATENT),
                                      bytes(RQ_ACT_GROUPS), bytes(RQ_ACT_HIDDEN)});
        fp8 = {arena.take<uint8_t>(most / sizeof(__half)), arena.take<float>(picks)};
    }

    /* Engram, the experts and attention take turns, so they share the rest. But the products of
     * all three use the start of `work`. */
    const size_t shared = arena.mark();
    arena.take_bytes(MATVEC_SCRATCH_BYTES);
    const size_t beside_products = arena.mark();
    take({RQ_ACT_NGRAMS, RQ_ACT_ENGRAM});

    arena.rewind(beside_products);
    take({RQ_ACT_SHARED_HIDDEN, RQ_ACT_HIDDEN, RQ_ACT_EXPERT_OUTPUTS});

    arena.rewind(shared);
    const rq_row_counts most = rq_most_rows(&network, options.context);
    work = arena.take<uint8_t>(std::max(
        {MATVEC_SCRATCH_BYTES, index_score_capacity(options.max_rows, most.scored) * sizeof(float),
         attend_decode_scratch(shape.heads),
         attend_prefill_scratch(options.max_rows, most.visible)}));
    take({RQ_ACT_RAW_LATENT, RQ_ACT_RAW_KV, RQ_ACT_POOL, RQ_ACT_INDEX_POOL, RQ_ACT_LATENT,
          RQ_ACT_POOLED, RQ_ACT_RAW_INDEX_ROW, RQ_ACT_QUERIES});
    activations[RQ_ACT_HEADS] = activations[RQ_ACT_QUERIES];
    fresh_rows = arena.take<uint8_t>(rows * RQ_MAX_ROW_BYTES);
    plan_choices(index, arena, network, options.max_rows, most.scored);
    index.scores = static_cast<float *>(work);

    /* The indexer is done with its queries before there are any groups. */
    const size_t late = arena.mark();
    take({RQ_ACT_INDEX_QUERIES});
    index.queries =
        arena.take<uint8_t>(rows * RQ_MAX_INDEX_HEADS * RQ_INDEX_DIM * (options.exact ? 4 : 2));
    arena.rewind(late);
    take({RQ_ACT_GROUPS});
}

} // namespace rq::cuda
