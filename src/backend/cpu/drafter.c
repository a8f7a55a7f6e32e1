/* What a drafter needs beside the ordinary layer: the way in from the model, and the way out. */
#include "backend/cpu/sample.h"
#include "backend/cpu/state.h"

typedef struct {
    const rq_cpu_op *op;
    const rq_tap_args *args;
} tapping;

static float *token_features(const rq_cpu *cpu)
{
    return cpu->drafter.features + (size_t)cpu->options.max_rows * RQ_STREAMS * cpu->shape.width;
}

static size_t state_bytes(const rq_cpu *cpu)
{
    return sizeof(float) * RQ_STREAMS * cpu->shape.width;
}

static void *state_slot(const rq_cpu_op *op, const rq_span *span, int position)
{
    return rq_ring_slot(op->cpu, span, op->cache->states, RQ_STATE_SLOTS, state_bytes(op->cpu),
                        position);
}

static void add(float *to, const float *values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        to[i] += values[i];
}

static void tap_mean(void *context, size_t row, int worker)
{
    (void)worker;
    const tapping *t = context;
    const rq_cpu *cpu = t->op->cpu;
    const int width = cpu->shape.width;
    const float *terms[RQ_STREAMS];
    float weights[RQ_STREAMS];
    for (int i = 0; i < RQ_STREAMS; i++) {
        terms[i] = (float *)rq_op_row(t->op, RQ_ACT_STREAMS, row) + i * width;
        weights[i] = 1.0F / RQ_STREAMS;
    }
    float *out =
        cpu->drafter.features + (row * cpu->network->draft.tap_count + t->args->slot) * width;
    cpu->team.kernels.combine(out, terms, weights, RQ_STREAMS, width);
}

static void tap_token(void *context, size_t row, int worker)
{
    (void)worker;
    const tapping *t = context;
    const rq_cpu *cpu = t->op->cpu;
    rq_cpu_normalise(cpu, token_features(cpu) + row * cpu->shape.width,
                     rq_op_row(t->op, RQ_ACT_STREAMS, row), rq_op_floats(t->op, t->args->norm),
                     cpu->shape.width);
}

/* Position 0 has no state before it. It takes its own, for a row that nothing attends to. */
static void tap_state(void *context, size_t row, int worker)
{
    (void)worker;
    const tapping *t = context;
    const rq_cpu *cpu = t->op->cpu;
    const rq_cpu_place *place = &cpu->places[row];
    const int width = cpu->shape.width;
    const float *state = rq_op_row(t->op, RQ_ACT_STREAMS, row);
    if (place->position > place->span->position)
        state -= RQ_STREAMS * width;
    else if (place->position > 0)
        state = state_slot(t->op, place->span, place->position - 1);
    for (int i = 0; i < RQ_STREAMS; i++)
        rq_cpu_normalise(cpu, cpu->drafter.features + (row * RQ_STREAMS + i) * width,
                         state + i * width, rq_op_floats(t->op, t->args->norm), width);
}

static void keep_states(const rq_cpu_op *op)
{
    const rq_cpu *cpu = op->cpu;
    for (int row = 0; row < cpu->rows; row++) {
        const rq_cpu_place *place = &cpu->places[row];
        if (place->span->position + place->span->rows - place->position <= RQ_STATE_SLOTS)
            memcpy(state_slot(op, place->span, place->position), rq_op_row(op, RQ_ACT_STREAMS, row),
                   state_bytes(cpu));
    }
}

void rq_cpu_tap(rq_cpu_op *op, const rq_tap_args *args)
{
    const rq_task tasks[] = {
        [RQ_TAP_MEAN] = tap_mean, [RQ_TAP_FIRST] = tap_token, [RQ_TAP_PREVIOUS] = tap_state};
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, tasks[args->source], &(tapping){op, args});
    if (args->source == RQ_TAP_PREVIOUS)
        keep_states(op);
}

typedef struct {
    const rq_cpu_op *op;
    const rq_join_args *args;
} joining;

static void finish_joining(void *context, size_t row, int worker)
{
    (void)worker;
    const joining *j = context;
    const int width = j->op->cpu->shape.width;
    const float *output = rq_op_row(j->op, RQ_ACT_OUTPUT, row);
    float *streams = rq_op_row(j->op, RQ_ACT_STREAMS, row);
    if (j->args->token == RQ_W_NONE)
        rq_cpu_normalise(j->op->cpu, rq_op_row(j->op, RQ_ACT_MEMO, row), output,
                         rq_op_floats(j->op, j->args->norm), width);
    else
        for (int i = 0; i < RQ_STREAMS; i++)
            add(streams + i * width, output, width);
}

void rq_cpu_join(rq_cpu_op *op, const rq_join_args *args)
{
    rq_cpu *cpu = op->cpu;
    const bool paired = args->token != RQ_W_NONE;
    const rq_cpu_product output =
        rq_op_product(op, paired ? args->token : args->state, RQ_ACT_OUTPUT);
    rq_multiply(&cpu->team, paired ? token_features(cpu) : cpu->drafter.features, cpu->rows,
                &output, 1);
    if (paired) {
        const rq_cpu_product streams = {.matrix = *rq_op_weight(op, args->state),
                                        .out = cpu->activations[RQ_ACT_STREAMS],
                                        .out_width = cpu->shape.width,
                                        .count = RQ_STREAMS * cpu->rows};
        rq_multiply(&cpu->team, cpu->drafter.features, streams.count, &streams, 1);
    }
    rq_pool_for(cpu->team.pool, cpu->rows, finish_joining, &(joining){op, args});
}

/* The same row of each span's block. */
typedef struct {
    const rq_cpu_op *op;
    const rq_guess_args *args;
    rq_guess *out;
    const rq_draw *draws;
    int slot;
} guessing;

/* Each span's row of the Markov table. The head does not need its input any more. */
static float *markov_row(const rq_cpu *cpu, size_t span)
{
    return cpu->head_input + span * cpu->network->draft.markov_rank;
}

static void find_markov_terms(const guessing *g, int spans)
{
    rq_cpu *cpu = g->op->cpu;
    const rq_draft_network *draft = &cpu->network->draft;
    for (int span = 0; span < spans; span++) {
        const int row = span * draft->block_size + g->slot;
        rq_tensor_row(markov_row(cpu, span), rq_op_weight(g->op, g->args->markov_in),
                      g->slot ? g->out[row - 1].token : cpu->batch.tokens[row]);
    }
    const rq_cpu_product product = {*rq_op_weight(g->op, g->args->markov_out),
                                    cpu->drafter.markov_terms,
                                    cpu->shape.vocab,
                                    NULL,
                                    NULL,
                                    spans};
    rq_multiply(&cpu->team, markov_row(cpu, 0), spans, &product, 1);
}

static float dot(const float *a, const float *b, int count)
{
    float sum = 0;
    for (int i = 0; i < count; i++)
        sum += a[i] * b[i];
    return sum;
}

static float stated_confidence(const guessing *g, size_t span, size_t row, float *scratch)
{
    const rq_cpu_op *op = g->op;
    const rq_cpu *cpu = op->cpu;
    const float *weights = rq_op_floats(op, g->args->confidence);
    const int width = cpu->shape.width, rank = cpu->network->draft.markov_rank;
    rq_cpu_blend(op, scratch, row);
    const float z =
        dot(scratch, weights, width) + dot(markov_row(cpu, span), weights + width, rank);
    return 1 / (1 + expf(-z));
}

static float probability(const float *logits, int vocab, int32_t token)
{
    float sum = 0;
    for (int t = 0; t < vocab; t++)
        sum += expf(logits[t] - logits[token]);
    return 1 / sum;
}

static void guess_row(void *context, size_t span, int worker)
{
    const guessing *g = context;
    const rq_cpu *cpu = g->op->cpu;
    const size_t row = span * cpu->network->draft.block_size + g->slot;
    const int vocab = cpu->shape.vocab;
    float *logits = cpu->logits + row * vocab, *scratch = cpu->workers[worker].values;
    if (g->args->markov_out != RQ_W_NONE)
        add(logits, cpu->drafter.markov_terms + span * vocab, vocab);

    rq_draw draw = g->draws[span];
    draw.position += g->slot;
    const int32_t token = rq_sample(logits, vocab, &draw, scratch);
    g->out[row] = (rq_guess){token, g->args->confidence != RQ_W_NONE
                                        ? stated_confidence(g, span, row, scratch)
                                        : probability(logits, vocab, token)};
}

void rq_cpu_guess(rq_cpu_op *op, rq_guess *out, const rq_guess_args *args, const rq_draw *draws)
{
    rq_cpu *cpu = op->cpu;
    const rq_draft_network *draft = &cpu->network->draft;
    const int spans = cpu->rows / draft->block_size;
    const rq_cpu_product head = {
        *rq_op_weight(op, RQ_W_HEAD), cpu->logits, cpu->shape.vocab, NULL, NULL, cpu->rows};
    rq_multiply(&cpu->team, cpu->activations[RQ_ACT_INPUT], cpu->rows, &head, 1);
    for (guessing g = {op, args, out, draws, 0}; g.slot < draft->block_size; g.slot++) {
        if (args->markov_out != RQ_W_NONE)
            find_markov_terms(&g, spans);
        rq_pool_for(cpu->team.pool, spans, guess_row, &g);
    }
}
