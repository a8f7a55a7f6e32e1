/* Finding the shards of a checkpoint folder. */
#include <stdlib.h>
#include <string.h>

#include "format/safetensors.h"

static rq_status open_shard(rq_catalog *catalog, const char *folder, const char *shard,
                            const json_object *weight_map, rq_error *err)
{
    const rq_path path = rq_path_format("%s/%s", folder, shard);
    rq_mapping file;
    RQ_TRY(rq_catalog_map(&file, catalog, path.text, err));
    return rq_safetensors_parse(catalog, file, path.text, weight_map, shard, err);
}

/* Makes each shard's name a key of `shards`. */
static rq_status list_shards(json_object *shards, json_object *weight_map, const char *folder,
                             rq_error *err)
{
    json_object_object_foreach(weight_map, tensor, place)
    {
        const char *shard = rq_json_text(weight_map, tensor, "");
        if (json_object_object_get_ex(shards, shard, NULL))
            continue;
        if (!rq_path_is_inside(shard))
            return rq_fail(err, RQ_ERR_FORMAT,
                           "%s/" RQ_CHECKPOINT_INDEX " names %.100s, which is not a file inside "
                           "the folder; download it again",
                           folder, json_object_to_json_string(place));
        if (json_object_object_add(shards, shard, NULL) != 0)
            return rq_fail_memory(err);
    }
    return RQ_OK;
}

static rq_status check_all_present(json_object *shards, const char *folder, rq_error *err)
{
    char first[RQ_MAX_NAME];
    int missing = 0;
    json_object_object_foreach(shards, shard, unused)
    {
        (void)unused;
        if (!rq_is_file(rq_path_format("%s/%s", folder, shard).text) && missing++ == 0)
            rq_copy_printable(first, sizeof first, shard, strlen(shard));
    }
    if (!missing)
        return RQ_OK;
    return rq_fail(err, RQ_ERR_IO,
                   "%s is missing %d of its %d shards, the first being %s; finish the download",
                   folder, missing, json_object_object_length(shards), first);
}

static rq_status open_indexed(rq_catalog *catalog, const char *folder, const json_object *index,
                              json_object *shards, rq_error *err)
{
    json_object *weight_map = rq_json_member(index, "weight_map", json_type_object);
    if (!weight_map)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s/" RQ_CHECKPOINT_INDEX " has no weight_map; download it again", folder);
    RQ_TRY(list_shards(shards, weight_map, folder, err));
    RQ_TRY(check_all_present(shards, folder, err));
    json_object_object_foreach(shards, shard, unused)
    {
        (void)unused;
        RQ_TRY(open_shard(catalog, folder, shard, weight_map, err));
    }
    return RQ_OK;
}

/* Without an index, only a name such as model-00001-of-00046.safetensors tells of the others. */
static rq_status check_count(const rq_buffer *names, const char *folder, rq_error *err)
{
    const char *total = strstr(names->data, "-of-");
    const long stated = total ? strtol(total + strlen("-of-"), NULL, 10) : 0;
    long found = 0;
    for (size_t at = 0; at < names->size; at++)
        found += !names->data[at];
    return found >= stated
               ? RQ_OK
               : rq_fail(err, RQ_ERR_IO, "%s is missing %ld of its %ld shards; finish the download",
                         folder, stated - found, stated);
}

static rq_status open_all(rq_catalog *catalog, const char *folder, rq_error *err)
{
    rq_buffer names;
    rq_status status = rq_folder_list(&names, folder, "*.safetensors", err);
    if (status == RQ_OK && !names.size)
        status =
            rq_fail(err, RQ_ERR_IO, "%s holds no .safetensors files; download the weights", folder);
    if (status == RQ_OK)
        status = check_count(&names, folder, err);
    for (size_t at = 0; status == RQ_OK && at < names.size; at += strlen(names.data + at) + 1)
        status = open_shard(catalog, folder, names.data + at, NULL, err);
    rq_buffer_free(&names);
    return status;
}

rq_status rq_checkpoint_open(rq_catalog *catalog, const char *folder, rq_error *err)
{
    const rq_path path = rq_path_format("%s/" RQ_CHECKPOINT_INDEX, folder);
    if (!rq_is_file(path.text))
        return open_all(catalog, folder, err);
    json_object *index = NULL;
    RQ_TRY(rq_json_read(&index, path.text, err));
    json_object *shards = json_object_new_object();
    const rq_status status =
        shards ? open_indexed(catalog, folder, index, shards, err) : rq_fail_memory(err);
    json_object_put(shards);
    json_object_put(index);
    return status;
}
