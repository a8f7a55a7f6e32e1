/* The latch of base/os.h, on any port's semaphore. */
#include "base/os.h"

void rq_latch_init(rq_latch *latch)
{
    rq_semaphore_init(&latch->opened);
}

void rq_latch_destroy(rq_latch *latch)
{
    rq_semaphore_destroy(&latch->opened);
}

void rq_latch_open(rq_latch *latch)
{
    rq_semaphore_post(&latch->opened);
}

void rq_latch_wait(rq_latch *latch)
{
    while (!rq_semaphore_wait(&latch->opened))
        continue;
    rq_semaphore_post(&latch->opened); /* for the next to wait */
}
