#include "model/load/v41_keys.h"

#include <math.h>
#include <string.h>

#include "model/load/problems.h"

#define PREFIX RQ_GGUF_V41 "."
#define KEY_MULTIPLIERS "ple.layer_multipliers"
#define KEY_PART_STARTS "ple.head_offsets"

const rq_gguf_key *rq_v41_key(const rq_gguf *gguf, const char *name)
{
    return rq_gguf_find(gguf, rq_path_format(PREFIX "%s", name).text);
}

double rq_gguf_class_count(const rq_gguf *gguf)
{
    const rq_gguf_key *map = rq_v41_key(gguf, RQ_KEY_TOKEN_MAP);
    double highest = NAN, stated;
    for (uint64_t id = 0; rq_gguf_number(&stated, map, id); id++)
        highest = fmax(highest, stated);
    return highest + 1;
}

/* NULL for text. */
static json_object *numbers_of(const rq_gguf_key *key)
{
    double value;
    if (!key->array)
        return rq_gguf_number(&value, key, 0) ? json_object_new_double(value) : NULL;
    json_object *list = json_object_new_array();
    for (uint64_t i = 0; list && i <= RQ_MAX_LAYERS && rq_gguf_number(&value, key, i); i++)
        json_object_array_add(list, json_object_new_double(value));
    return list;
}

/* One key holds the whole of config.json, and others repeat its settings. Those are what ds4 reads,
 * and so what a tool that prunes experts must change: they win. */
rq_status rq_ds4_settings(json_object **out, const rq_gguf *gguf, const char *path, rq_error *err)
{
    const rq_string config = rq_gguf_string(gguf, PREFIX "config");
    const rq_path what = rq_path_format("%s: the key " PREFIX "config", path);
    RQ_TRY(rq_json_parse(out, config.data, config.size, what.text, err));
    json_object *nested = rq_json_member(*out, "text_config", json_type_object);
    json_object *text = nested ? nested : *out;
    if (!json_object_is_type(text, json_type_object))
        return rq_fail(err, RQ_ERR_FORMAT, "%s holds no settings", what.text);
    for (const rq_gguf_key *key = gguf->keys; key < gguf->keys + gguf->key_count; key++) {
        char name[RQ_MAX_NAME];
        rq_copy_printable(name, sizeof name, key->name.data, key->name.size);
        json_object *value = strncmp(name, PREFIX, strlen(PREFIX)) == 0 ? numbers_of(key) : NULL;
        if (value && json_object_object_add(text, name + strlen(PREFIX), value) != 0)
            json_object_put(value);
    }
    return RQ_OK;
}

typedef struct {
    uint64_t values[RQ_MAX_TABLES * RQ_MAX_ENGRAM_LOOKUPS];
    size_t count;
} constant_list;

/* Of all the tables, one after another. */
typedef struct {
    constant_list multipliers, part_rows, part_starts;
} hash_constants;

static hash_constants list_constants(const rq_network *network)
{
    hash_constants all = {0};
    uint64_t start = 0;
    for (int layer = 0; layer < network->layer_count; layer++) {
        const rq_engram_plan *plan = &rq_plan_of_layer(network, layer)->engram;
        for (int i = 0; plan->rows && i < RQ_NGRAM; i++)
            all.multipliers.values[all.multipliers.count++] = plan->multipliers[i];
        for (int i = 0; plan->rows && i < rq_engram_lookups(&network->shape); i++) {
            all.part_rows.values[all.part_rows.count++] = (uint64_t)plan->part_rows[i];
            all.part_starts.values[all.part_starts.count++] = start;
            start += (uint64_t)plan->part_rows[i];
        }
    }
    return all;
}

/* A key that is absent agrees. */
static bool agrees(const rq_gguf_key *key, const constant_list *list)
{
    double stated;
    for (size_t i = 0; key && i < list->count; i++)
        if (!rq_gguf_number(&stated, key, i) || stated != (double)list->values[i])
            return false;
    return !key || key->count == list->count;
}

static void check_constants(rq_problems *problems, const hash_constants *own, const rq_gguf *gguf,
                            int classes)
{
    static const char *const multipliers[] = {KEY_MULTIPLIERS, "engram.multipliers"};
    static const char *const part_rows[] = {RQ_KEY_PART_ROWS, "engram.primes"};
    for (size_t dialect = 0; dialect < RQ_COUNT(multipliers); dialect++) {
        if (!agrees(rq_v41_key(gguf, multipliers[dialect]), &own->multipliers))
            rq_problems_add(problems, "multipliers",
                            "its token map has %d token classes, but " PREFIX
                            "%s was made for another number",
                            classes, multipliers[dialect]);
        if (!agrees(rq_v41_key(gguf, part_rows[dialect]), &own->part_rows))
            rq_problems_add(problems, "primes", PREFIX "%s does not list successive primes",
                            part_rows[dialect]);
    }
    if (!agrees(rq_v41_key(gguf, KEY_PART_STARTS), &own->part_starts))
        rq_problems_add(problems, "starts",
                        PREFIX KEY_PART_STARTS " leaves gaps in Engram's table");
}

/* Classes are numbered in the order of their first tokens. Returns how many there are, or 0 if the
 * map is not so. */
static int read_classes(int32_t *classes, int vocab, const rq_gguf_key *map)
{
    int count = 0;
    for (int id = 0; map && map->count == (uint64_t)vocab && id < vocab; id++) {
        double stated = NAN;
        rq_gguf_number(&stated, map, (uint64_t)id);
        if (!(stated >= 0 && stated <= count))
            return 0;
        classes[id] = (int32_t)stated;
        count += classes[id] == count;
    }
    return count;
}

rq_status rq_read_engram_keys(rq_network *network, const rq_config *config, const rq_gguf *gguf,
                              const char *path, rq_error *err)
{
    const hash_constants own = list_constants(network);
    if (!own.multipliers.count)
        return RQ_OK;
    rq_problems problems = {0};
    const int vocab = network->shape.vocab, stated = config->v41.token_classes;
    const int count =
        read_classes(network->token_classes, vocab, rq_v41_key(gguf, RQ_KEY_TOKEN_MAP));
    if (!count)
        rq_problems_add(&problems, "map",
                        PREFIX RQ_KEY_TOKEN_MAP " does not give token classes to %d tokens", vocab);
    else if (count != stated)
        rq_problems_add(
            &problems, "classes",
            "its token map has %d token classes, but engram_compressed_vocab_size is %d", count,
            stated);
    else
        check_constants(&problems, &own, gguf, count);
    return rq_problems_report(&problems, path, err);
}

static void put_layers(rq_gguf_header *header, const char *name, const bool *listed, int layers)
{
    int32_t list[RQ_MAX_LAYERS];
    size_t count = 0;
    for (int layer = 0; layer < layers; layer++)
        if (listed[layer])
            list[count++] = layer;
    rq_gguf_put_array(header, name, RQ_GGUF_U32, list, count);
}

static void put_constants(rq_gguf_header *header, const char *name, const constant_list *list)
{
    rq_gguf_put_array(header, name, RQ_GGUF_U64, list->values, list->count);
}

void rq_write_v41_keys(rq_gguf_header *header, const rq_config *config, const rq_network *network)
{
    put_layers(header, PREFIX RQ_KEY_KV_SOURCES, config->v41.kv_sources, config->layers);
    put_layers(header, PREFIX RQ_KEY_INDEX_SOURCES, config->v41.index_sources, config->layers);
    const hash_constants own = list_constants(network);
    if (!own.multipliers.count)
        return;
    bool has_table[RQ_MAX_LAYERS];
    for (int layer = 0; layer < config->layers; layer++)
        has_table[layer] = config->v41.engram_rows[layer] > 0;
    put_layers(header, PREFIX RQ_KEY_ENGRAM_LAYERS, has_table, config->layers);
    put_constants(header, PREFIX KEY_MULTIPLIERS, &own.multipliers);
    put_constants(header, PREFIX KEY_PART_STARTS, &own.part_starts);
    put_constants(header, PREFIX RQ_KEY_PART_ROWS, &own.part_rows);
    rq_gguf_put_array(header, PREFIX RQ_KEY_TOKEN_MAP, RQ_GGUF_I32, network->token_classes,
                      (size_t)network->shape.vocab);
}
