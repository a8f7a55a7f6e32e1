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
    const rq_step *step = context;
    const size_t width = step->cpu->shape.width;
    float *streams = rq_step_row(step, RQ_ACT_STREAMS, row);
    rq_tensor_row(streams, &step->cpu->network->embedding, step->cpu->tokens[row]);
    for (int i = 1; i < RQ_STREAMS; i++)
        memcpy(streams + i * width, streams, width * sizeof(float));
}

void rq_cpu_embed(rq_step *step)
{
    rq_pool_for(step->cpu->team.pool, step->cpu->rows, embed_row, step);
}

static float sigmoid(float z)
{
    return 1 / (1 + expf(-z));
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
static void write_back_row(void *context, size_t row, int worker)
{
    const rq_step *step = context;
    const rq_cpu *cpu = step->cpu;
    const int width = cpu->shape.width;
    float *streams = rq_step_row(step, RQ_ACT_STREAMS, row);
    const float *controls = rq_step_row(step, RQ_ACT_CONTROLS, row);
    float comb[RQ_STREAMS][RQ_STREAMS];
    sinkhorn(&comb[0][0], controls + COMB, &cpu->shape);

    float *before = cpu->workers[worker].values;
    memcpy(before, streams, sizeof(float) * RQ_STREAMS * width);
    for (int to = 0; to < RQ_STREAMS; to++) {
        const float *terms[1 + RQ_STREAMS] = {rq_step_row(step, RQ_ACT_OUTPUT, row)};
        float weights[1 + RQ_STREAMS] = {2 * sigmoid(controls[POST + to])};
        for (int from = 0; from < RQ_STREAMS; from++) {
            terms[1 + from] = before + from * width;
            weights[1 + from] = comb[from][to];
        }
        cpu->team.kernels.combine(streams + to * width, terms, weights, 1 + RQ_STREAMS, width);
    }
}

void rq_cpu_blend(const rq_step *step, float *out, size_t row)
{
    const rq_cpu *cpu = step->cpu;
    const float *streams = rq_step_row(step, RQ_ACT_STREAMS, row);
    const float *controls = rq_step_row(step, RQ_ACT_CONTROLS, row);
    const float *terms[RQ_STREAMS];
    float weights[RQ_STREAMS];
    for (int i = 0; i < RQ_STREAMS; i++) {
        terms[i] = streams + i * cpu->shape.width;
        weights[i] = sigmoid(controls[PRE + i]) + cpu->shape.mix_eps;
    }
    cpu->team.kernels.combine(out, terms, weights, RQ_STREAMS, cpu->shape.width);
}

typedef struct {
    const rq_step *step;
    const rq_tensor *fn;
    const rq_mixer_floats *mixer;
    bool write_back;
    float *out; /* [rows][width] */
} blending;

/* The row's controls hold the mixer's product with the streams, which were not normalised. */
static void blend_row(void *context, size_t row, int worker)
{
    (void)worker;
    const blending *b = context;
    const rq_cpu *cpu = b->step->cpu;
    const int width = cpu->shape.width;
    const float *streams = rq_step_row(b->step, RQ_ACT_STREAMS, row);
    float *controls = rq_step_row(b->step, RQ_ACT_CONTROLS, row);
    const float factor = rq_inverse_rms(cpu, streams, RQ_STREAMS * width);
    for (int i = 0; i < b->fn->rows; i++) {
        const int kind = (i >= POST) + (i >= COMB);
        controls[i] = b->mixer->scale[kind] * (controls[i] * factor) + b->mixer->base[i];
    }

    float *input = b->out + row * width;
    rq_cpu_blend(b->step, input, row);
    rq_cpu_normalise(cpu, input, input, b->mixer->norm, width);
}

/* Some rows go all the way while their streams are in the core's cache. The bits are the same. */
static void mix_run(void *context, size_t run, int worker)
{
    const blending *b = context;
    const rq_team *team = &b->step->cpu->team;
    const size_t first = run * RUN_ROWS;
    const int count = RQ_MIN(RUN_ROWS, b->step->cpu->rows - (int)first);
    const void *streams[RUN_ROWS];
    float *controls[RUN_ROWS];
    for (int i = 0; i < count; i++) {
        if (b->write_back)
            write_back_row((void *)b->step, first + i, worker);
        streams[i] = rq_step_row(b->step, RQ_ACT_STREAMS, first + i);
        controls[i] = rq_step_row(b->step, RQ_ACT_CONTROLS, first + i);
    }
    team->kernels.products[b->fn->type].multiply(
        &(rq_tile){b->fn, 0, b->fn->rows, streams, controls, count, rq_team_scratch(team, worker)});
    for (int i = 0; i < count; i++)
        blend_row(context, first + i, worker);
}

static void blend(rq_step *step, const rq_mixer *mixer, const rq_mixer_floats *floats,
                  bool write_back, float *out)
{
    rq_cpu *cpu = step->cpu;
    blending b = {step, &mixer->fn, floats, write_back, out};
    if (cpu->rows >= RUN_ROWS * cpu->team.threads &&
        !cpu->team.kernels.products[mixer->fn.type].pack) {
        rq_pool_for(cpu->team.pool, RQ_CEIL_DIV(cpu->rows, RUN_ROWS), mix_run, &b);
        return;
    }
    if (write_back)
        rq_pool_for(cpu->team.pool, cpu->rows, write_back_row, step);
    const rq_product product = rq_step_product(step, &mixer->fn, RQ_ACT_CONTROLS, 0);
    rq_step_multiply(step, RQ_ACT_STREAMS, &product, 1);
    rq_pool_for(cpu->team.pool, cpu->rows, blend_row, &b);
}

void rq_cpu_mix(rq_step *step, rq_mix_site site, bool write_back)
{
    const rq_cpu *cpu = step->cpu;
    const rq_network *network = cpu->network;
    const bool in_drafter = step->weights >= network->layers + network->layer_count;
    float *out = site == RQ_MIX_MEMO ? cpu->drafter.memo : cpu->activations[RQ_ACT_INPUT];
    if (site == RQ_MIX_ATTENTION || site == RQ_MIX_MEMO)
        blend(step, &step->weights->attention_mixer, &step->floats->attention_mixer, write_back,
              out);
    else if (site == RQ_MIX_EXPERTS)
        blend(step, &step->weights->expert_mixer, &step->floats->expert_mixer, write_back, out);
    else if (site == RQ_MIX_HEAD && in_drafter)
        blend(step, &network->draft.head_mixer, &cpu->drafter.head_mixer, write_back, out);
    else if (site == RQ_MIX_HEAD)
        blend(step, &network->head_mixer, &cpu->head_floats, write_back, out);
    else if (write_back)
        rq_pool_for(cpu->team.pool, cpu->rows, write_back_row, step);
}
