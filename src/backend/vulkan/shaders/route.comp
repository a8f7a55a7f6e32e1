#version 460
/* Picks a token's experts and weighs them. A workgroup is one subgroup, and takes one token. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"

ARGUMENTS(rq_vk_route);

shared uint keys[RQ_MAX_EXPERTS]; /* each is read only by the lane that wrote it */

float score_of(uint expert)
{
    const float logit = Floats(row_of(args.logits, gl_WorkGroupID.x, args.experts)).at[expert];
    const float linear_above = 20;
    return sqrt(logit <= linear_above ? log_one_plus(exp(logit)) : logit);
}

/* Lane i gets the i-th best expert. The bias steers the choice, and a tie goes to the lower id. */
uint pick_best()
{
    for (uint e = THREAD; e < args.experts; e += LANES) {
        const float biased = score_of(e) + Floats(args.bias).at[e];
        expect_finite(args.alarm, magnitude_bits(biased));
        keys[e] = key_of(biased);
    }
    uint pick = 0;
    for (uint i = 0; i < args.used; i++) {
        uint best = 0, best_key = 0;
        for (uint e = THREAD; e < args.experts; e += LANES) {
            best = keys[e] > best_key ? e : best;
            best_key = max(best_key, keys[e]);
        }
        const uint winner = subgroupMin(best_key == subgroupMax(best_key) ? best : RQ_MAX_EXPERTS);
        if (THREAD == winner % LANES)
            keys[winner] = 0;
        pick = THREAD == i ? winner : pick;
    }
    return pick;
}

void main()
{
    const uint row = gl_WorkGroupID.x, lane = min(THREAD, args.used - 1);
    const uint pick =
        args.table != 0 ? Words(args.table).at[Places(args.places).at[row].token * args.used + lane]
                        : pick_best();
    const float score = THREAD < args.used ? score_of(pick) : 0;
    const float sum = subgroupAdd(score);
    if (THREAD < args.used) {
        Words(args.picks).at[row * args.used + THREAD] = pick;
        Floats(args.weights).at[row * args.used + THREAD] =
            score / (sum + args.least_sum) * args.scale;
    }
}
