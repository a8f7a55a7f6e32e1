/* Who computes the host's experts that a batch has picked: the CPU, where they lie, or the GPU,
 * once they have crossed the bus.
 *
 * The bus takes as long for an expert of one row as for one of a hundred, and the CPU does not. So
 * the experts with the most rows cross, until both sides would finish together. How fast each side
 * is depends on the machine, on the batch's size and on what the other is doing, so every layer is
 * timed, and the next is split by what was seen. */
#ifndef RQ_BACKEND_OFFLOAD_SPLIT_H
#define RQ_BACKEND_OFFLOAD_SPLIT_H

#include "backend/offload/placement.h"

typedef enum {
    RQ_WAY_CPU,
    RQ_WAY_FETCHED, /* the GPU reads it from pinned memory */
    RQ_WAY_STAGED,  /* the CPU first copies it there */
    RQ_WAY_COUNT
} rq_expert_way;

/* For batches of about one size. Work is counted in bytes of experts, and for the CPU each further
 * row adds a part of them. */
typedef struct {
    double seconds[RQ_WAY_COUNT]; /* a byte */
    int samples[RQ_WAY_COUNT];
} rq_way_rates;

/* Those of a usual machine, to start from. */
rq_way_rates rq_usual_way_rates(void);
/* Takes in that so much work took so long. With no work the way looks a little faster, so that one
 * which seemed slow is tried again. */
void rq_way_rates_learn(rq_way_rates *rates, rq_expert_way way, double work, double seconds);

typedef struct {
    const rq_slot_map *map;
    size_t expert_bytes;
    int fetchable_end; /* the host's slots before this one can be fetched */
    bool can_stage;    /* the others */
    bool cpu_rests;    /* all must cross; it needs `can_stage` */
} rq_split_terms;

typedef struct {
    int16_t slots[RQ_MAX_EXPERTS]; /* of the experts that cross: the fetched, then the staged */
    int count;
    int cpu_picks;
    double work[RQ_WAY_COUNT];
} rq_pick_split;

/* `picks` are experts' ids, or negative for those on the GPU. The ones that cross become so too. */
void rq_split_picks(rq_pick_split *out, int32_t *picks, int count, const rq_split_terms *terms,
                    const rq_way_rates *rates);

#endif
