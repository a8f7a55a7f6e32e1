/* Engram: the rows of a table that a token's last n-grams name, and the gate that lets what is made
 * of them into the streams. The table stays in its file. */
#include "backend/cpu/state.h"

#define LEAST_MATCH 1e-6F

void rq_cpu_look_up(rq_cpu_op *op, const rq_look_up_args *args)
{
    rq_cpu *cpu = op->cpu;
    rq_engram_gather(cpu->activations[RQ_ACT_NGRAMS], RQ_F32, cpu->engram, args->plan->layer,
                     &cpu->batch, &cpu->failure);
}

typedef struct {
    const rq_cpu_op *op;
    const float *stream_norm, *key_norm; /* [4][width] */
} recalling;

static void recall_row(void *context, size_t row, int worker)
{
    (void)worker;
    const recalling *r = context;
    const rq_cpu *cpu = r->op->cpu;
    const int width = cpu->shape.width;
    float *streams = rq_op_row(r->op, RQ_ACT_STREAMS, row);
    const float *keys = rq_op_row(r->op, RQ_ACT_ENGRAM, row);
    const float *value = keys + RQ_STREAMS * width;
    for (int at = 0; at < RQ_STREAMS * width; at += width) {
        double sum = 0;
        for (int i = at; i < at + width; i++)
            sum += streams[i] * r->stream_norm[i] * (keys[i] * r->key_norm[i]);
        const float match = (float)sum * rq_inverse_rms(cpu, streams + at, width) *
                            rq_inverse_rms(cpu, keys + at, width) / sqrtf((float)width);
        const float root = sqrtf(RQ_MAX(LEAST_MATCH, fabsf(match))); /* a NaN stays one */
        const float *terms[] = {streams + at, value};
        const float weights[] = {1, rq_sigmoid(match < 0 ? -root : root)};
        cpu->team.kernels.combine(streams + at, terms, weights, RQ_COUNT(terms), width);
    }
}

void rq_cpu_recall(rq_cpu_op *op, const rq_recall_args *args)
{
    recalling r = {op, rq_op_floats(op, args->stream_norm), rq_op_floats(op, args->key_norm)};
    rq_pool_for(op->cpu->team.pool, op->cpu->rows, recall_row, &r);
}
