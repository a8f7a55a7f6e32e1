/* Listing the models that have been pulled. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/os.h"
#include "base/url.h"
#include "hub/holdings.h"
#include "model/load/names.h"

#define FOLDER_PREFIX "models--"

/* From models--OWNER--REPO. The Hub allows no two dashes together in either part. */
static rq_path repository_name(const char *folder)
{
    const char *owner = rq_base_name(folder) + strlen(FOLDER_PREFIX), *dashes = strstr(owner, "--");
    return rq_path_format("%.*s/%s", (int)(dashes - owner), owner, dashes + 2);
}

/* Marks its files. Returns false if `note` is none, or its model has gone. */
static bool read_model(hub_pulled *out, hub_holdings *held, const hub_holding *note)
{
    const rq_path model = hub_noted_path(held, note);
    const char *quant = rq_base_name(note->path), *at = strchr(quant, '@');
    struct stat info;
    if (!model.text[0] || !at || stat(hub_holding_path(held, note).text, &info) != 0)
        return false;
    *out = (hub_pulled){.name = rq_path_format("%s%s%.*s", repository_name(held->folder.text).text,
                                               at > quant ? ":" : "", (int)(at - quant), quant),
                        .revision = rq_url_decode(at + 1, strlen(at + 1)),
                        .path = rq_path_format("%s/%s", held->folder.text, model.text),
                        .time = info.st_mtime};
    if (stat(out->path.text, &info) != 0)
        return false;
    for (hub_holding *item = held->items; item < held->items + held->count; item++) {
        if (hub_is_file_of(item, model.text) || hub_is_drafter_of(item, model.text)) {
            item->marked = true;
            out->bytes += item->bytes;
        }
    }
    return true;
}

static void list_repository(hub_holdings *held, hub_pulled_visitor *visit, void *user)
{
    const hub_holding *end = held->items + held->count;
    hub_pulled model;
    for (const hub_holding *item = held->items; item < end; item++) {
        if (read_model(&model, held, item))
            visit(user, &model);
    }
    hub_mark_blobs(held, false);
    model = (hub_pulled){.name = repository_name(held->folder.text)};
    for (const hub_holding *item = held->items; item < end; item++)
        if (!item->marked && !item->blob[0] &&
            (rq_name_matches("blobs/*", item->path) || rq_name_matches("snapshots/*", item->path)))
            model.bytes += item->bytes;
    if (model.bytes)
        visit(user, &model);
}

/* So that other programs' repositories, which may be large or unreadable, are not walked. */
static bool may_be_ours(const char *folder)
{
    rq_buffer partial;
    rq_folder_list(&partial, rq_path_format("%s/blobs", folder).text, "*.partial", NULL);
    const bool ours = partial.size || rq_is_folder(rq_path_format("%s/.rorqual", folder).text);
    rq_buffer_free(&partial);
    return ours;
}

rq_status hub_list_pulled(const char *cache, hub_pulled_visitor *visit, void *user, rq_error *err)
{
    if (!rq_is_folder(cache))
        return RQ_OK;
    rq_buffer names;
    rq_status status = rq_folder_list(&names, cache, FOLDER_PREFIX "?*--?*", err);
    for (size_t at = 0; status == RQ_OK && at < names.size; at += strlen(names.data + at) + 1) {
        const rq_path folder = rq_path_format("%s/%s", cache, names.data + at);
        if (!may_be_ours(folder.text))
            continue;
        hub_holdings held;
        status = hub_holdings_read(&held, folder.text, err);
        if (status == RQ_OK)
            list_repository(&held, visit, user);
        free(held.items);
    }
    rq_buffer_free(&names);
    return status;
}
