/* Which routed experts are on the GPU, and which should be.
 *
 * A layer has a *slot* for each of its experts. The first ones are on the GPU and the rest on the
 * host, whose own first ones hold copies in RAM; how many of each never changes. Picks are counted,
 * and an expert that is clearly busier than one in a faster tier swaps slots with it. */
#ifndef RQ_BACKEND_OFFLOAD_PLACEMENT_H
#define RQ_BACKEND_OFFLOAD_PLACEMENT_H

#include "backend/network.h"
#include "base/error.h"

typedef struct {
    int experts, experts_used;
    int resident; /* slots on the GPU */
    int16_t expert_in[RQ_MAX_EXPERTS], slot_of[RQ_MAX_EXPERTS];
    float picks[RQ_MAX_EXPERTS]; /* of each expert; older ones count for less */
} rq_slot_map;

typedef struct {
    rq_slot_map *layers; /* the model's, then the drafter's stages */
    int layer_count;
} rq_placement;

typedef struct {
    int layer;
    int gpu_slot, host_slot; /* or, between RAM and disk, the faster slot and the slower */
} rq_swap;

/* A layer's slots on the GPU, when `on_host` experts in all are spread over the layers, as an equal
 * share of each. */
int rq_resident_slots(const rq_network *network, int on_host, int layer);
/* Its slots that hold copies, when `copied` of those experts do. */
int rq_copied_slots(const rq_network *network, int on_host, int copied, int layer);

/* Expert i starts in slot i. */
rq_status rq_placement_init(rq_placement *out, const rq_network *network, int on_host,
                            rq_error *err);
/* Accepts a zeroed one. */
void rq_placement_free(rq_placement *placement);

/* Takes the counts in that file, and gives each layer's experts their slots from the busiest on. A
 * failure changes nothing. Layers that only one of the two has, such as a drafter's, are passed
 * over. */
rq_status rq_placement_load(rq_placement *placement, const char *path, rq_error *err);
rq_status rq_placement_save(const rq_placement *placement, const char *path, rq_error *err);

/* Adds `weight` times the counts, which are one layer's after another. */
void rq_placement_count(rq_placement *placement, const uint32_t *counts, float weight);
/* The swap that would save most, if there is one that chance would not suggest. */
bool rq_placement_suggest(rq_swap *out, const rq_placement *placement);
/* The same between the first copied[layer] of the host's slots and the rest. */
bool rq_placement_suggest_copy(rq_swap *out, const rq_placement *placement, const int *copied);
void rq_placement_swap(rq_placement *placement, rq_swap swap);

#endif
