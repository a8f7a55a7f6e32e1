#include "backend/cpu/kernels.h"

static bool always(void)
{
    return true;
}

const rq_target rq_targets[] = {
    {"plain", always, rq_install_plain},
    {NULL, NULL, NULL},
};

const rq_target *rq_best_target(void)
{
    const rq_target *best = rq_targets;
    for (const rq_target *target = rq_targets; target->name; target++)
        if (target->usable())
            best = target;
    return best;
}

void rq_kernels_init(rq_kernels *out, const rq_target *target, bool exact)
{
    *out = (rq_kernels){0};
    rq_install_plain(out, exact);
    target->install(out, exact);
}
