#include "hub/holdings.h"

#include <errno.h>
#include <fts.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/os.h"
#include "hub/choose.h"
#include "model/load/names.h"
#include "text/span.h"

#define SNAPSHOTS "snapshots/"
#define BLOBS "blobs/"

static bool starts_with(const char *text, const char *start)
{
    return rq_string_starts(rq_string_of(text), rq_string_of(start));
}

static int compare_names(const FTSENT **left, const FTSENT **right)
{
    return strcmp((*left)->fts_name, (*right)->fts_name);
}

static hub_holding holding_of(const FTSENT *entry, const char *path)
{
    hub_holding item = {.is_folder = entry->fts_info == FTS_DP,
                        .is_link = entry->fts_info == FTS_SL || entry->fts_info == FTS_SLNONE};
    snprintf(item.path, sizeof item.path, "%s", path);
    struct stat info;
    if (!item.is_folder && stat(entry->fts_path, &info) == 0 && S_ISREG(info.st_mode))
        item.bytes = (uint64_t)info.st_size;
    rq_path target = {""};
    if (item.is_link && starts_with(path, SNAPSHOTS) &&
        readlink(entry->fts_path, target.text, RQ_PATH_MAX) > 0 &&
        !strcmp(rq_base_name(rq_path_parent(target.text).text), "blobs"))
        snprintf(item.blob, sizeof item.blob, "%s", rq_base_name(target.text));
    return item;
}

rq_status hub_holdings_read(hub_holdings *out, const char *folder, rq_error *err)
{
    *out = (hub_holdings){.folder = rq_path_format("%s", folder)};
    FTS *walk = fts_open((char *[]){out->folder.text, NULL},
                         FTS_PHYSICAL | FTS_COMFOLLOW | FTS_NOCHDIR, compare_names);
    if (!walk)
        return rq_fail(err, RQ_ERR_IO, "cannot read %s: %s", folder, strerror(errno));
    rq_buffer items = {0};
    rq_status status = RQ_OK;
    for (const FTSENT *entry; status == RQ_OK && (entry = fts_read(walk));) {
        const char *path = entry->fts_level ? entry->fts_path + strlen(folder) + 1 : "";
        if (entry->fts_errno || strlen(path) >= sizeof out->items->path) {
            status = rq_fail(err, RQ_ERR_IO, "cannot read %s: %s", entry->fts_path,
                             strerror(entry->fts_errno ? entry->fts_errno : ENAMETOOLONG));
        } else if (entry->fts_level && entry->fts_info != FTS_D) {
            const hub_holding item = holding_of(entry, path);
            rq_buffer_append(&items, &item, sizeof item);
        }
    }
    fts_close(walk);
    out->items = (hub_holding *)items.data;
    out->count = items.size / sizeof *out->items;
    return items.failed ? rq_fail_memory(err) : status;
}

rq_path hub_holding_path(const hub_holdings *held, const hub_holding *item)
{
    return rq_path_format("%s/%s", held->folder.text, item->path);
}

static rq_path read_pointer(const hub_holdings *held, const hub_holding *item, const char *folder,
                            const char *prefix)
{
    rq_buffer text;
    if (item->is_folder || !starts_with(item->path, folder) || item->bytes > RQ_PATH_MAX ||
        rq_file_read_text(&text, hub_holding_path(held, item).text, NULL) != RQ_OK)
        return (rq_path){""};
    const rq_path path = rq_path_format("%s%s", prefix, text.data);
    rq_buffer_free(&text);
    return starts_with(path.text, SNAPSHOTS) && rq_path_is_inside(path.text) ? path : (rq_path){""};
}

rq_path hub_noted_path(const hub_holdings *held, const hub_holding *item)
{
    return read_pointer(held, item, ".rorqual/", "");
}

rq_path hub_ref_path(const hub_holdings *held, const hub_holding *item)
{
    return read_pointer(held, item, "refs/", SNAPSHOTS);
}

/* The length of snapshots/COMMIT. */
static size_t snapshot_length(const char *model)
{
    return strlen(SNAPSHOTS) + strcspn(model + strlen(SNAPSHOTS), "/");
}

rq_path hub_snapshot_of(const char *model)
{
    return rq_path_format("%.*s", (int)snapshot_length(model), model);
}

/* Its path in the repository; NULL unless it is a file in the model's snapshot. */
static const char *path_beside(const hub_holding *item, const char *model)
{
    const size_t length = snapshot_length(model);
    return !item->is_folder && !strncmp(item->path, model, length) && item->path[length] == '/'
               ? item->path + length + 1
               : NULL;
}

bool hub_is_file_of(const hub_holding *item, const char *model)
{
    const char *path = path_beside(item, model), *entry = model + snapshot_length(model);
    hub_file file = {0};
    if (!path || strlen(path) >= sizeof file.path)
        return false;
    memcpy(file.path, path, strlen(path));
    return *entry ? hub_is_part_of(&file, entry + 1) : hub_is_of_checkpoint(&file);
}

bool hub_is_drafter_of(const hub_holding *item, const char *model)
{
    return model[snapshot_length(model)] && path_beside(item, model) &&
           rq_drafter_kind_of_file(rq_base_name(item->path));
}

void hub_mark_blobs(hub_holdings *held, bool alone)
{
    const hub_holding *end = held->items + held->count;
    for (hub_holding *blob = held->items; blob < end; blob++) {
        if (blob->is_folder || !starts_with(blob->path, BLOBS))
            continue;
        bool by_marked = false, by_others = false;
        for (const hub_holding *link = held->items; link < end; link++)
            if (!strcmp(link->blob, blob->path + strlen(BLOBS)))
                *(link->marked ? &by_marked : &by_others) = true;
        blob->marked = by_marked && !(alone && by_others);
    }
}
