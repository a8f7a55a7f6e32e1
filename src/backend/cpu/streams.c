/* The four residual streams: the embedding, and the hyper-connections around each sublayer. */
#include "backend/cpu/state.h"

/* Where each kind of control starts. */
enum { PRE = 0, POST = RQ_STREAMS, COMB = 2 * RQ_STREAMS };

enum { RUN_ROWS = 12 }; /* whose streams fit a core's second-level cache */

void rq_cpu_normalise(const rq_cpu *cpu, float *out, const float *in, const float *weights,
                      int count)
{
    const float factor = rq_inverse_rms(cpu, in, count);
    for (int i = 0; i < count; i++)
        out[i] = weights[i] * (in[i] * factor);
}

static void embed_row(void *context, size_t row, int worker)
{
    (void)worker;
    const rq_cpu_op *op = context;
    const size_t width = op->cpu->shape.width;
    float *streams = rq_op_row(op, RQ_ACT_STREAMS, row);
    rq_tensor_row(streams, rq_op_weight(op, RQ_W_EMBEDDING), op->cpu->batch.tokens[row]);
    for (int i = 1; i < RQ_STREAMS; i++)
        memcpy(streams + i * width, streams, width * sizeof(float));
}

void rq_cpu_embed(rq_cpu_op *op)
{
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, embed_row, op);
}

/* Divides each line of a 4 x 4 matrix by its sum. Entries of a line are `along` apart, and lines
 * `across`. */
static void balance(float *matrix, int along, int across, float eps)
{
    for (int i = 0; i < RQ_STREAMS; i++) {
        float *line = matrix + i * across;
        float sum = 0;
        for (int j = 0; j < RQ_STREAMS; j++)
            sum += line[j * along];
        for (int j = 0; j < RQ_STREAMS; j++)
            line[j * along] /= sum + eps;
    }
}

/* A softmax over each row, then Sinkhorn's steps over columns and rows in turn. */
static void sinkhorn(float *comb, const float *logits, const rq_shape *shape)
{
    enum { ENTRIES = RQ_STREAMS * RQ_STREAMS };
    for (int row = 0; row < ENTRIES; row += RQ_STREAMS) {
        float largest = -INFINITY;
        for (int j = row; j < row + RQ_STREAMS; j++)
            largest = fmaxf(largest, logits[j]);
        for (int j = row; j < row + RQ_STREAMS; j++)
            comb[j] = expf(logits[j] - largest);
    }
    balance(comb, 1, RQ_STREAMS, 0);
    for (int i = 0; i < ENTRIES; i++)
        comb[i] += shape->mix_eps;
    balance(comb, RQ_STREAMS, 1, shape->mix_eps);
    for (int i = 1; i < shape->sinkhorn_iterations; i++) {
        balance(comb, 1, RQ_STREAMS, shape->mix_eps);
        balance(comb, RQ_STREAMS, 1, shape->mix_eps);
    }
}

/* stream[to] = post[to] output + the sum over `from` of comb[from][to] stream[from] */
static void write_back_row(const rq_cpu_op *op, size_t row, int worker)
{
    const rq_cpu *cpu = op->cpu;
    const int width = cpu->shape.width;
    float *streams = rq_op_row(op, RQ_ACT_STREAMS, row);
    const float *controls = rq_op_row(op, RQ_ACT_CONTROLS, row);
    float comb[RQ_STREAMS][RQ_STREAMS];
    sinkhorn(&comb[0][0], controls + COMB, &cpu->shape);

    float *before = cpu->workers[worker].values;
    memcpy(before, streams, sizeof(float) * RQ_STREAMS * width);
    for (int to = 0; to < RQ_STREAMS; to++) {
        const float *terms[1 + RQ_STREAMS] = {rq_op_row(op, RQ_ACT_OUTPUT, row)};
        float weights[1 + RQ_STREAMS] = {2 * rq_sigmoid(controls[POST + to])};
        for (int from = 0; from < RQ_STREAMS; from++) {
            terms[1 + from] = before + from * width;
            weights[1 + from] = comb[from][to];
        }
        cpu->team.kernels.combine(streams + to * width, terms, weights, 1 + RQ_STREAMS, width);
    }
}

void rq_cpu_blend(const rq_cpu_op *op, float *out, size_t row)
{
    const rq_cpu *cpu = op->cpu;
    const float *streams = rq_op_row(op, RQ_ACT_STREAMS, row);
    const float *controls = rq_op_row(op, RQ_ACT_CONTROLS, row);
    const float *terms[RQ_STREAMS];
    float weights[RQ_STREAMS];
    for (int i = 0; i < RQ_STREAMS; i++) {
        terms[i] = streams + i * cpu->shape.width;
        weights[i] = rq_sigmoid(controls[PRE + i]) + cpu->shape.mix_eps;
    }
    cpu->team.kernels.combine(out, terms, weights, RQ_STREAMS, cpu->shape.width);
}

typedef struct {
    const rq_cpu_op *op;
    const rq_tensor *fn;
    const float *base, *scale, *norm;
    bool write_back;
    float *out; /* [rows][width] */
    rq_blend blend;
} blending;

static void blend_row(const blending *b, size_t row)
{
    const rq_cpu *cpu = b->op->cpu;
    float *input = b->out + row * cpu->shape.width;
    const bool first = b->blend == RQ_BLEND_FIRST;
    if (!first)
        rq_cpu_blend(b->op, input, row);
    rq_cpu_normalise(cpu, input, first ? rq_op_row(b->op, RQ_ACT_STREAMS, row) : input, b->norm,
                     cpu->shape.width);
}

/* All that needs the last mixer's controls, which the product will overwrite. */
static void before_product(void *context, size_t row, int worker)
{
    const blending *b = context;
    if (b->write_back)
        write_back_row(b->op, row, worker);
    if (b->blend != RQ_BLEND_OWN)
        blend_row(b, row);
}

/* The row's controls hold the mixer's product with the streams, which were not normalised. */
static void after_product(void *context, size_t row, int worker)
{
    (void)worker;
    const blending *b = context;
    const rq_cpu *cpu = b->op->cpu;
    const int width = cpu->shape.width;
    const float *streams = rq_op_row(b->op, RQ_ACT_STREAMS, row);
    float *controls = rq_op_row(b->op, RQ_ACT_CONTROLS, row);
    const float factor = rq_inverse_rms(cpu, streams, RQ_STREAMS * width);
    for (int i = 0; i < b->fn->rows; i++) {
        const int kind = (i >= POST) + (i >= COMB);
        controls[i] = b->scale[kind] * (controls[i] * factor) + b->base[i];
    }
    if (b->blend == RQ_BLEND_OWN)
        blend_row(b, row);
}

/* Some rows go all the way while their streams are in the core's cache. The bits are the same. */
static void mix_run(void *context, size_t run, int worker)
{
    const blending *b = context;
    const rq_team *team = &b->op->cpu->team;
    const size_t first = run * RUN_ROWS;
    const int count = RQ_MIN(RUN_ROWS, b->op->cpu->rows - (int)first);
    const void *streams[RUN_ROWS];
    float *controls[RUN_ROWS];
    for (int i = 0; i < count; i++) {
        before_product(context, first + i, worker);
        streams[i] = rq_op_row(b->op, RQ_ACT_STREAMS, first + i);
        controls[i] = rq_op_row(b->op, RQ_ACT_CONTROLS, first + i);
    }
    team->kernels.products[b->fn->type].multiply(
        &(rq_tile){b->fn, 0, b->fn->rows, streams, controls, count, rq_team_scratch(team, worker)});
    for (int i = 0; i < count; i++)
        after_product(context, first + i, worker);
}

void rq_cpu_mix(rq_cpu_op *op, const rq_mix_args *args)
{
    rq_cpu *cpu = op->cpu;
    const rq_mixer *mixer = &args->mixer;
    blending b = {op,
                  rq_op_weight(op, mixer->fn),
                  rq_op_floats(op, mixer->base),
                  rq_op_floats(op, mixer->scale),
                  rq_op_floats(op, mixer->norm),
                  args->write_back,
                  cpu->activations[args->to],
                  args->blend};
    const bool mixes = mixer->fn != RQ_W_NONE;
    if (mixes && cpu->rows >= RUN_ROWS * cpu->team.threads &&
        !cpu->team.kernels.products[b.fn->type].pack) {
        rq_pool_for(cpu->team.pool, RQ_CEIL_DIV(cpu->rows, RUN_ROWS), mix_run, &b);
        return;
    }
    if (args->write_back || args->blend != RQ_BLEND_OWN)
        rq_pool_for(cpu->team.pool, cpu->rows, before_product, &b);
    if (!mixes)
        return;
    const rq_cpu_product product = rq_op_product(op, mixer->fn, RQ_ACT_CONTROLS);
    rq_multiply(&cpu->team, cpu->activations[RQ_ACT_STREAMS], cpu->rows, &product, 1);
    rq_pool_for(cpu->team.pool, cpu->rows, after_product, &b);
}
