#include "engine/logprobs.h"

#include <math.h>

#include "backend/backend.h"

rq_status rq_log_softmax(float *row, int vocab, rq_error *err)
{
    float largest = -INFINITY;
    for (int i = 0; i < vocab; i++) {
        if (!isfinite(row[i]))
            return rq_fail_not_finite(err);
        largest = RQ_MAX(largest, row[i]);
    }
    double sum = 0;
    for (int i = 0; i < vocab; i++)
        sum += expf(row[i] - largest);
    const double shift = largest + log(sum);
    for (int i = 0; i < vocab; i++)
        row[i] = (float)(row[i] - shift);
    return RQ_OK;
}

void rq_top_tokens(rq_scored_token *out, int count, const float *row, int vocab)
{
    for (int token = 0; token < vocab && count > 0; token++) {
        if (token >= count && row[token] <= out[count - 1].logprob)
            continue;
        int place = RQ_MIN(token, count - 1);
        for (; place > 0 && out[place - 1].logprob < row[token]; place--)
            out[place] = out[place - 1];
        out[place] = (rq_scored_token){token, row[token]};
    }
}

double rq_divergence(const float *base, const float *other, int vocab)
{
    double sum = 0;
    for (int i = 0; i < vocab; i++)
        sum += (double)expf(base[i]) * (base[i] - other[i]);
    return sum;
}
