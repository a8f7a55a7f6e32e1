/* From logits to tokens and guesses. The device draws where nothing is filtered or adjusted.
 * Otherwise the host reads the logits back, and draws with the CPU back end's sampler. */
#include <stdatomic.h>

#include "backend/cpu/rows.h"
#include "backend/cpu/sample.h"
#include "backend/vulkan/state.h"
#include "base/clock.h"

static int32_t sample(const rq_vk *vk, size_t row, const rq_draw *draw, int worker)
{
    const size_t vocab = vk->shape.vocab;
    return rq_sample(vk->host.logits + row * vocab, (int)vocab, draw,
                     vk->host.draws + 2 * vocab * worker);
}

static void download_floats(rq_vk *vk, float *to, rq_vk_address from, size_t rows, size_t width)
{
    rq_vk_download(&vk->queue, to, from, sizeof(float) * rows * width);
}

static bool is_unfiltered(const rq_draw *draw)
{
    return !draw->adjustment_count && !draw->allowed &&
           (draw->temperature == 0 || (!draw->top_k && draw->top_p == 1 && draw->min_p == 0));
}

/* Enqueues what the host needs to finish the draw from that row. */
static void start_draw(rq_vk *vk, size_t row, const rq_draw *draw)
{
    const size_t vocab = vk->shape.vocab, count = rq_vk_candidates_a_row(vk);
    const rq_vk_address logits = vk->scratch.logits + sizeof(float) * row * vocab;
    if (!is_unfiltered(draw)) {
        download_floats(vk, vk->host.logits + row * vocab, logits, 1, vocab);
        return;
    }
    const rq_vk_draw_row args = {logits,
                                 vk->scratch.candidates + sizeof(rq_vk_candidate) * row * count,
                                 rq_vk_alarm(&vk->queue),
                                 rq_draw_key(draw->seed, draw->position),
                                 (int)vocab,
                                 draw->temperature};
    RQ_VK_RUN(vk, draw, RQ_VK_THREADS, ((rq_vk_grid){(int)count, 1, 1}), args);
}

/* The lowest id on a tie. */
static int32_t best_candidate(const rq_vk *vk, size_t row)
{
    const int count = rq_vk_candidates_a_row(vk);
    const rq_vk_candidate *all = vk->host.candidates + row * count, *best = all;
    for (int i = 1; i < count; i++)
        best = all[i].key > best->key ? &all[i] : best;
    return best->token;
}

typedef struct {
    const rq_vk *vk;
    int32_t *tokens;
    const rq_draw *draws;
    atomic_bool finite;
} host_draw;

static void draw_row(void *context, size_t row, int worker)
{
    host_draw *d = context;
    if (is_unfiltered(&d->draws[row])) {
        d->tokens[row] = best_candidate(d->vk, row);
        return;
    }
    const int vocab = d->vk->shape.vocab;
    if (!isfinite(rq_largest_magnitude(d->vk->host.logits + row * vocab, vocab)))
        d->finite = false;
    d->tokens[row] = sample(d->vk, row, &d->draws[row], worker);
}

bool rq_vk_draw(rq_vk *vk, int32_t *tokens, const rq_draw *draws, int count)
{
    for (int row = 0; row < count; row++)
        start_draw(vk, row, &draws[row]);
    rq_vk_download(&vk->queue, vk->host.candidates, vk->scratch.candidates,
                   sizeof(rq_vk_candidate) * count * rq_vk_candidates_a_row(vk));
    rq_vk_wait(&vk->queue);
    const double start = rq_seconds();
    host_draw d = {vk, tokens, draws, true};
    rq_pool_for(vk->pool, count, draw_row, &d);
    rq_vk_stopwatch_add(&vk->watch, "draw", rq_seconds() - start);
    return d.finite;
}

/* ---- A drafter's guesses ---- */

/* The same row of each span's block. */
typedef struct {
    rq_vk *vk;
    const rq_guess_args *args;
    rq_guess *out;
    const rq_draw *draws;
    int spans, slot;
    float *streams, *controls;         /* of each row */
    float *markov_rows, *markov_terms; /* of each span */
    float *confidence;                 /* the weights */
} host_guess;

size_t rq_vk_guess_floats(const rq_network *network)
{
    const rq_shape *shape = &network->shape;
    const size_t a_row = (RQ_STREAMS + 1) * shape->width + RQ_CONTROLS + shape->vocab;
    return network->draft.markov_rank ? RQ_DECODE_ROWS * a_row + 2 * (size_t)shape->width : 0;
}

static void fetch_for_confidence(host_guess *g)
{
    rq_vk *vk = g->vk;
    const size_t rows = vk->batch.rows, width = vk->shape.width;
    g->streams = g->markov_terms + (size_t)g->spans * vk->shape.vocab;
    g->controls = g->streams + rows * RQ_STREAMS * width;
    g->confidence = g->controls + rows * RQ_CONTROLS;
    download_floats(vk, g->streams, rq_vk_activation(vk, RQ_ACT_STREAMS), rows, RQ_STREAMS * width);
    download_floats(vk, g->controls, rq_vk_activation(vk, RQ_ACT_CONTROLS), rows, RQ_CONTROLS);
    rq_tensor_row(g->confidence, &vk->network->draft.weights[g->args->confidence], 0);
}

static void fetch_markov_terms(const host_guess *g)
{
    rq_vk *vk = g->vk;
    const rq_draft_network *draft = &vk->network->draft;
    for (int span = 0; span < g->spans; span++) {
        const int row = span * draft->block_size + g->slot;
        rq_tensor_row(g->markov_rows + span * draft->markov_rank,
                      &draft->weights[g->args->markov_in],
                      g->slot ? g->out[row - 1].token : vk->batch.tokens[row]);
    }
    rq_vk_upload(&vk->queue, vk->scratch.head_input, g->markov_rows,
                 sizeof(float) * g->spans * draft->markov_rank);
    rq_vk_lap_begin(&vk->watch, "guess");
    rq_vk_add_product(vk, vk->scratch.markov_terms, vk->shape.vocab,
                      &vk->layers->weights[g->args->markov_out], vk->scratch.head_input, g->spans);
    rq_vk_end_stage(vk);
    rq_vk_lap_end(&vk->watch);
    download_floats(vk, g->markov_terms, vk->scratch.markov_terms, g->spans, vk->shape.vocab);
}

static float sigmoid(float z)
{
    return 1 / (1 + expf(-z));
}

static float dot(const float *a, const float *b, int count)
{
    double sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return (float)sum;
}

/* It reads the blend of the row's streams, and the Markov row of the token before. */
static float stated_confidence(const host_guess *g, size_t span, size_t row)
{
    const rq_shape *shape = &g->vk->shape;
    const int rank = g->vk->network->draft.markov_rank;
    float z = dot(g->markov_rows + span * rank, g->confidence + shape->width, rank);
    for (int i = 0; i < RQ_STREAMS; i++)
        z += (sigmoid(g->controls[row * RQ_CONTROLS + i]) + shape->mix_eps) *
             dot(g->streams + (row * RQ_STREAMS + i) * shape->width, g->confidence, shape->width);
    return sigmoid(z);
}

static void guess_row(void *context, size_t span, int worker)
{
    const host_guess *g = context;
    const size_t row = span * g->vk->network->draft.block_size + g->slot,
                 vocab = g->vk->shape.vocab;
    float *logits = g->vk->host.logits + row * vocab;
    for (size_t t = 0; g->markov_terms && t < vocab; t++)
        logits[t] += g->markov_terms[span * vocab + t];

    rq_draw draw = g->draws[span];
    draw.position += g->slot;
    const int32_t token = sample(g->vk, row, &draw, worker);
    float odds = 0;
    for (size_t t = 0; !g->confidence && t < vocab; t++)
        odds += expf(logits[t] - logits[token]);
    g->out[row] = (rq_guess){token, g->confidence ? stated_confidence(g, span, row) : 1 / odds};
}

void rq_vk_guess(rq_vk *vk, rq_guess *out, const rq_guess_args *args, const rq_draw *draws)
{
    const rq_draft_network *draft = &vk->network->draft;
    const int rows = vk->batch.rows, vocab = vk->shape.vocab;
    host_guess g = {vk, args, out, draws, .spans = rows / draft->block_size};
    rq_vk_lap_begin(&vk->watch, "guess");
    rq_vk_add_product(vk, vk->scratch.logits, vocab, &vk->layers->weights[RQ_W_HEAD],
                      rq_vk_activation(vk, RQ_ACT_INPUT), rows);
    rq_vk_end_stage(vk);
    rq_vk_lap_end(&vk->watch);
    download_floats(vk, vk->host.logits, vk->scratch.logits, rows, vocab);
    if (args->markov_out != RQ_W_NONE) {
        g.markov_rows = vk->host.guesses;
        g.markov_terms = g.markov_rows + g.spans * draft->markov_rank;
    }
    if (args->confidence != RQ_W_NONE)
        fetch_for_confidence(&g);
    for (; g.slot < draft->block_size; g.slot++) {
        if (g.markov_terms)
            fetch_markov_terms(&g);
        rq_vk_wait(&vk->queue);
        rq_pool_for(vk->pool, g.spans, guess_row, &g);
    }
    if (g.markov_terms) /* for `logits` to find */
        rq_vk_upload(&vk->queue, vk->scratch.logits, vk->host.logits, sizeof(float) * rows * vocab);
}
