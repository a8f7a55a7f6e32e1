#version 460
/* Picks a token's experts and weighs them. A workgroup takes one token: all its threads score
 * the experts, and then the first subgroup picks. */
#include "lib/common.glsl"
#include "lib/numbers.glsl"

ARGUMENTS(rq_vk_route);

layout(constant_id = 3) const uint TURNS = 1; /* experts that a lane has */

shared float scores[TURNS * LANES];
shared uint all_keys[TURNS * LANES];

float score_of(uint expert)
{
    const float logit = Floats(row_of(args.logits, gl_WorkGroupID.x, args.experts)).at[expert];
    const float linear_above = 20;
    return sqrt(logit <= linear_above ? log_one_plus(exp(logit)) : logit);
}

/* The bias steers the choice. A table has none. */
void score_experts()
{
    ROLLED (uint expert = THREAD; expert < TURNS * LANES; expert += THREADS) {
        const uint held = min(expert, args.experts - 1);
        const float bias = args.table == 0 ? Floats(args.bias).at[held] : 0, score = score_of(held);
        if (args.table == 0)
            expect_finite(args.alarm, magnitude_bits(score + bias));
        scores[expert] = score;
        all_keys[expert] = expert == held ? key_of(score + bias) : 0;
    }
}

/* Lane i gets the i-th best expert. A tie goes to the lower id. */
uint pick_best()
{
    uint keys[TURNS];
    UNROLLED (uint turn = 0; turn < TURNS; turn++)
        keys[turn] = all_keys[turn * LANES + THREAD];
    uint pick = 0;
    ROLLED (uint i = 0; i < args.used; i++) {
        uint best = 0, best_key = 0;
        UNROLLED (uint turn = 0; turn < TURNS; turn++) {
            best = keys[turn] > best_key ? turn * LANES + THREAD : best;
            best_key = max(best_key, keys[turn]);
        }
        const uint winner = subgroupMin(best_key == subgroupMax(best_key) ? best : RQ_MAX_EXPERTS);
        UNROLLED (uint turn = 0; turn < TURNS; turn++)
            keys[turn] = turn * LANES + THREAD == winner ? 0 : keys[turn];
        pick = THREAD == i ? winner : pick;
    }
    return pick;
}

void main()
{
    score_experts();
    barrier();
    if (gl_SubgroupID != 0)
        return;
    const uint row = gl_WorkGroupID.x, lane = min(THREAD, args.used - 1);
    const uint pick =
        args.table != 0 ? Words(args.table).at[Places(args.places).at[row].token * args.used + lane]
                        : pick_best();
    const float score = THREAD < args.used ? scores[pick] : 0;
    const float sum = subgroupAdd(score);
    if (THREAD < args.used) {
        Words(args.picks).at[row * args.used + THREAD] = pick;
        Floats(args.weights).at[row * args.used + THREAD] =
            score / (sum + args.least_sum) * args.scale;
    }
}
