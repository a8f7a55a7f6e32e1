/* From logits to tokens and guesses. The device draws where nothing is filtered or adjusted.
 * Otherwise the host reads the logits back, and draws with the CPU back end's sampler. */
#include "backend/cpu/sample.h"
#include "backend/vulkan/state.h"
#include "base/clock.h"

/* Draw i is from logit row `first_row` + i `stride`. */
typedef struct {
    rq_vk *vk;
    int32_t *tokens;
    const rq_draw *draws;
    int count, first_row, stride;
    rq_vk_address terms; /* [count][vocab], that the logits gain first; or 0 */
    rq_vk_address alarm;
} draw_list;

static bool is_unfiltered(const rq_draw *draw)
{
    return !draw->adjustment_count && !draw->allowed &&
           (draw->temperature == 0 || (!draw->top_k && draw->top_p == 1 && draw->min_p == 0));
}

static rq_vk_address logits_of(const draw_list *d, size_t i)
{
    return d->vk->scratch.logits +
           sizeof(float) * (d->first_row + i * d->stride) * d->vk->shape.vocab;
}

/* A filtered draw has no use for the candidates, but needs the terms and the alarm too. */
static void add_draw(const draw_list *d, size_t i)
{
    rq_vk *vk = d->vk;
    const int count = rq_vk_candidates_a_row(vk);
    const rq_vk_draw_row args = {
        .logits = logits_of(d, i),
        .terms = d->terms ? d->terms + sizeof(float) * i * vk->shape.vocab : 0,
        .to = vk->scratch.candidates + sizeof(rq_vk_candidate) * i * count,
        .alarm = d->alarm,
        .key = rq_draw_key(d->draws[i].seed, d->draws[i].position),
        .vocab = vk->shape.vocab,
        .temperature = d->draws[i].temperature,
    };
    RQ_VK_RUN(vk, draw, RQ_VK_THREADS, ((rq_vk_grid){count, 1, 1}), args);
}

/* The lowest id on a tie. */
static int32_t best_candidate(const rq_vk *vk, size_t i)
{
    const int count = rq_vk_candidates_a_row(vk);
    const rq_vk_candidate *all = vk->host.candidates + i * count, *best = all;
    for (int j = 1; j < count; j++)
        best = all[j].key > best->key ? &all[j] : best;
    return best->token;
}

static void finish_draw(void *context, size_t i, int worker)
{
    const draw_list *d = context;
    const rq_vk_host_scratch *host = &d->vk->host;
    const size_t vocab = d->vk->shape.vocab;
    d->tokens[i] = is_unfiltered(&d->draws[i])
                       ? best_candidate(d->vk, i)
                       : rq_sample(host->logits + i * vocab, (int)vocab, &d->draws[i],
                                   host->draws + 2 * vocab * worker);
}

static void draw_all(draw_list d)
{
    rq_vk *vk = d.vk;
    const size_t vocab = vk->shape.vocab;
    for (int i = 0; i < d.count; i++)
        add_draw(&d, i);
    rq_vk_download(&vk->queue, vk->host.candidates, vk->scratch.candidates,
                   sizeof(rq_vk_candidate) * d.count * rq_vk_candidates_a_row(vk));
    for (int i = 0; i < d.count; i++)
        if (!is_unfiltered(&d.draws[i]))
            rq_vk_download(&vk->queue, vk->host.logits + i * vocab, logits_of(&d, i),
                           sizeof(float) * vocab);
    rq_vk_wait(&vk->queue);
    const double start = rq_seconds();
    rq_pool_for(vk->pool, d.count, finish_draw, &d);
    rq_vk_stopwatch_add(&vk->watch, "draw", rq_seconds() - start);
}

void rq_vk_draw(rq_vk *vk, int32_t *tokens, const rq_draw *draws, int count)
{
    draw_all((draw_list){vk, tokens, draws, count, .stride = 1, .alarm = rq_vk_alarm(&vk->queue)});
}

/* ---- A drafter's guesses ---- */

static void multiply(rq_vk *vk, rq_vk_address to, rq_weight_role role, rq_vk_address from, int rows)
{
    rq_vk_lap_begin(&vk->watch, "guess");
    rq_vk_add_product(vk, to, vk->shape.vocab, &vk->layers->weights[role], from, rows);
    rq_vk_end_stage(vk);
    rq_vk_lap_end(&vk->watch);
}

/* The host looks up the Markov row of each token `before`, as it does an embedding. The rows stay
 * in `head_input`, slot by slot, for the confidence. */
static void find_markov_terms(rq_vk *vk, const rq_guess_args *args, const int32_t *before, int slot,
                              int spans)
{
    const rq_draft_network *draft = &vk->network->draft;
    const size_t bytes = sizeof(float) * spans * draft->markov_rank;
    const rq_vk_address at = vk->scratch.head_input + slot * bytes;
    float *rows = rq_vk_send(&vk->queue, at, bytes);
    for (int span = 0; span < spans; span++)
        rq_tensor_row(rows + span * draft->markov_rank, &draft->weights[args->markov_in],
                      before[span]);
    multiply(vk, vk->scratch.markov_terms, args->markov_out, at, spans);
}

static void find_confidences(rq_vk *vk, rq_guess *guesses, rq_weight_role weights)
{
    const rq_vk_confidence args = {
        .guesses = vk->scratch.guesses,
        .logits = vk->scratch.logits,
        .weights = vk->layers->weights[weights].at.codes,
        .streams = rq_vk_activation(vk, RQ_ACT_STREAMS),
        .controls = rq_vk_activation(vk, RQ_ACT_CONTROLS),
        .markov_rows = vk->scratch.head_input,
        .vocab = vk->shape.vocab,
        .width = vk->shape.width,
        .rank = vk->network->draft.markov_rank,
        .mix_eps = vk->shape.mix_eps,
    };
    const int block = vk->network->draft.block_size, rows = vk->batch.rows;
    rq_vk_upload(&vk->queue, args.guesses, guesses, rows * sizeof *guesses);
    RQ_VK_RUN(vk, confidence, RQ_VK_THREADS, ((rq_vk_grid){block, rows / block, 1}), args);
    rq_vk_download(&vk->queue, guesses, args.guesses, rows * sizeof *guesses);
}

/* A *slot* is the same row of each span's block. Each waits for the tokens of the one before. */
void rq_vk_guess(rq_vk *vk, rq_guess *out, const rq_guess_args *args, const rq_draw *draws)
{
    const int block = vk->network->draft.block_size, spans = vk->batch.rows / block;
    const rq_vk_address terms = args->markov_out != RQ_W_NONE ? vk->scratch.markov_terms : 0;
    int32_t tokens[RQ_DECODE_ROWS];
    rq_draw moved[RQ_DECODE_ROWS];
    for (int span = 0; span < spans; span++) {
        tokens[span] = vk->batch.tokens[span * block];
        moved[span] = draws[span];
    }
    multiply(vk, vk->scratch.logits, RQ_W_HEAD, rq_vk_activation(vk, RQ_ACT_INPUT), vk->batch.rows);
    for (int slot = 0; slot < block; slot++) {
        if (terms)
            find_markov_terms(vk, args, tokens, slot, spans);
        draw_all((draw_list){vk, tokens, moved, spans, slot, block, terms, vk->scratch.unheard});
        for (int span = 0; span < spans; span++) {
            out[span * block + slot] = (rq_guess){.token = tokens[span]};
            moved[span].position++;
        }
    }
    find_confidences(vk, out, args->confidence);
}
