#include "backend/offload/placement.h"

#include <math.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/json.h"

/* Counts that stand for more tokens than this are scaled to half of it, so they follow the work. */
static const float REMEMBERED_TOKENS = 8192;
/* Two counts must differ by this many deviations: they are the extremes among hundreds. */
static const float LEAST_DEVIATIONS = 4;

static int on_host_before(const rq_network *network, int on_host, int layer)
{
    return (int)((int64_t)on_host * rq_experts_before(network, layer) / rq_all_experts(network));
}

int rq_resident_slots(const rq_network *network, int on_host, int layer)
{
    return rq_experts_in_layer(network, layer) -
           (on_host_before(network, on_host, layer + 1) - on_host_before(network, on_host, layer));
}

int rq_copied_slots(const rq_network *network, int on_host, int copied, int layer)
{
    if (!on_host)
        return 0;
    const int64_t share = RQ_MIN(copied, on_host);
    return (int)(share * on_host_before(network, on_host, layer + 1) / on_host -
                 share * on_host_before(network, on_host, layer) / on_host);
}

static void assign(rq_slot_map *map, int place, int expert)
{
    map->expert_in[place] = (int16_t)expert;
    map->slot_of[expert] = (int16_t)place;
}

/* By insertion, which keeps equals in the order of their ids. */
static void sort_busiest_first(rq_slot_map *map)
{
    for (int expert = 0; expert < map->experts; expert++) {
        int place = expert;
        for (; place && map->picks[map->expert_in[place - 1]] < map->picks[expert]; place--)
            assign(map, place, map->expert_in[place - 1]);
        assign(map, place, expert);
    }
}

rq_status rq_placement_init(rq_placement *out, const rq_network *network, int on_host,
                            rq_error *err)
{
    const int layers = rq_layers_and_stages(network);
    *out = (rq_placement){calloc(layers, sizeof *out->layers), layers};
    if (!out->layers)
        return rq_fail_memory(err);
    for (int i = 0; i < layers; i++) {
        rq_slot_map *map = &out->layers[i];
        map->experts = rq_experts_in_layer(network, i);
        map->experts_used = rq_experts_used_of(&network->shape, rq_plan_of_layer(network, i));
        map->resident = rq_resident_slots(network, on_host, i);
        sort_busiest_first(map);
    }
    return RQ_OK;
}

void rq_placement_free(rq_placement *placement)
{
    free(placement->layers);
    *placement = (rq_placement){0};
}

static bool read_layer(float *picks, const json_object *list, int experts)
{
    if (rq_json_length(list) != (size_t)experts)
        return false;
    for (int e = 0; e < experts; e++) {
        int64_t count;
        if (!rq_json_to_integer(&count, json_object_array_get_idx(list, e)) || count < 0)
            return false;
        picks[e] = (float)count;
    }
    return true;
}

rq_status rq_placement_load(rq_placement *placement, const char *path, rq_error *err)
{
    json_object *file;
    RQ_TRY(rq_json_read(&file, path, err));
    const json_object *lists = rq_json_get(file, "picks");
    const size_t layers = RQ_MIN(rq_json_length(lists), (size_t)placement->layer_count);
    float trial[RQ_MAX_EXPERTS];
    bool sound = layers > 0;
    for (size_t i = 0; sound && i < layers; i++)
        sound =
            read_layer(trial, json_object_array_get_idx(lists, i), placement->layers[i].experts);
    for (size_t i = 0; sound && i < layers; i++) {
        rq_slot_map *map = &placement->layers[i];
        read_layer(map->picks, json_object_array_get_idx(lists, i), map->experts);
        sort_busiest_first(map);
    }
    json_object_put(file);
    return sound ? RQ_OK
                 : rq_fail(err, RQ_ERR_FORMAT,
                           "%s: \"picks\" should list %d counts for each layer; are they another "
                           "model's?",
                           path, placement->layers->experts);
}

rq_status rq_placement_save(const rq_placement *placement, const char *path, rq_error *err)
{
    RQ_TRY(rq_make_folder(rq_path_parent(path).text, err));
    json_object *file = json_object_new_object(), *lists = json_object_new_array();
    json_object_object_add(file, "picks", lists);
    for (int i = 0; i < placement->layer_count; i++) {
        json_object *list = json_object_new_array();
        json_object_array_add(lists, list);
        for (int e = 0; e < placement->layers[i].experts; e++)
            json_object_array_add(list,
                                  json_object_new_int64(lroundf(placement->layers[i].picks[e])));
    }
    const rq_status status = rq_json_write(path, file, err);
    json_object_put(file);
    return status;
}

void rq_placement_count(rq_placement *placement, const uint32_t *counts, float weight)
{
    for (int i = 0; i < placement->layer_count; i++) {
        rq_slot_map *map = &placement->layers[i];
        const float most = REMEMBERED_TOKENS * (float)map->experts_used;
        float total = 0;
        for (int e = 0; e < map->experts; e++)
            total += map->picks[e] += weight * (float)*counts++;
        for (int e = 0; total > most && e < map->experts; e++)
            map->picks[e] *= most / 2 / total;
    }
}

static float picks_in(const rq_slot_map *map, int place)
{
    return map->picks[map->expert_in[place]];
}

/* The idlest of the slots from `first` up to `border` against the busiest from there on. */
static void consider(rq_swap *best, float *best_gain, const rq_placement *placement, int layer,
                     int first, int border)
{
    const rq_slot_map *s = &placement->layers[layer];
    if (border == first || border == s->experts)
        return;
    rq_swap swap = {layer, first, border};
    for (int place = first; place < border; place++)
        swap.gpu_slot = picks_in(s, place) < picks_in(s, swap.gpu_slot) ? place : swap.gpu_slot;
    for (int place = border; place < s->experts; place++)
        swap.host_slot = picks_in(s, place) > picks_in(s, swap.host_slot) ? place : swap.host_slot;
    const float idle = picks_in(s, swap.gpu_slot), busy = picks_in(s, swap.host_slot);
    if (busy - idle > fmaxf(*best_gain, LEAST_DEVIATIONS * sqrtf(busy + idle))) {
        *best_gain = busy - idle;
        *best = swap;
    }
}

bool rq_placement_suggest(rq_swap *out, const rq_placement *placement)
{
    float gain = 0;
    for (int i = 0; i < placement->layer_count; i++)
        consider(out, &gain, placement, i, 0, placement->layers[i].resident);
    return gain > 0;
}

bool rq_placement_suggest_copy(rq_swap *out, const rq_placement *placement, const int *copied)
{
    float gain = 0;
    for (int i = 0; i < placement->layer_count; i++) {
        const int first = placement->layers[i].resident;
        consider(out, &gain, placement, i, first, first + copied[i]);
    }
    return gain > 0;
}

void rq_placement_swap(rq_placement *placement, rq_swap swap)
{
    rq_slot_map *map = &placement->layers[swap.layer];
    const int leaving = map->expert_in[swap.gpu_slot];
    assign(map, swap.gpu_slot, map->expert_in[swap.host_slot]);
    assign(map, swap.host_slot, leaving);
}
