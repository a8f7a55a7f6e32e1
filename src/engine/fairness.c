#include "engine/fairness.h"

#include <limits.h>

#include "base/common.h"

enum {
    /* A prompt is like the shortest up to this many times its length, and a few rows more. */
    LIKE_FACTOR = 2,
    LIKE_ROWS = 64,
    LONGER_SHARE = 4, /* the others get one part in this many */
};

/* Returns the rows that it took. */
static int give(rq_share *share, int rows)
{
    const int taken = RQ_MIN(rows, share->wanted - share->rows);
    share->rows += taken;
    return taken;
}

void rq_share_batch(rq_share *shares, int count, int budget, int cheap_rows)
{
    int shortest = INT_MAX, longer = 0, used = 0;
    for (int i = 0; i < count; i++)
        shortest = RQ_MIN(shortest, shares[i].left);
    const int like = LIKE_FACTOR * shortest + LIKE_ROWS;
    for (int i = 0; i < count; i++)
        longer += shares[i].left > like;

    const int room = longer ? budget - budget / LONGER_SHARE : budget;
    for (int i = 0; i < count; i++)
        if (shares[i].left <= like)
            used += give(&shares[i], room - used);

    const int total = RQ_MAX(used + RQ_CEIL_DIV(used, LONGER_SHARE - 1), cheap_rows);
    int spare = RQ_MIN(total, budget) - used;
    for (int i = 0; i < count; i++)
        if (shares[i].left > like) {
            spare -= give(&shares[i], RQ_CEIL_DIV(spare, longer));
            longer--;
        }
}
