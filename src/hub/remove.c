/* Removing a pulled model. What is to go is marked first, and then deleted in one pass. */
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <unistd.h>

#include "base/os.h"
#include "hub/holdings.h"
#include "model/load/names.h"

#define EACH_HOLDING(item, held)                                                                   \
    for (hub_holding * (item) = (held)->items; (item) < (held)->items + (held)->count; (item)++)

static bool lies_in(const hub_holding *item, const char *folder)
{
    return !strncmp(item->path, folder, strlen(folder)) && item->path[strlen(folder)] == '/';
}

/* Its drafters go with the last GGUF model of their snapshot. */
static void mark_model(hub_holdings *held, const char *model)
{
    const rq_path snapshot = hub_snapshot_of(model);
    bool others = false;
    EACH_HOLDING (item, held) {
        item->marked |= hub_is_file_of(item, model);
        others |= !item->marked && lies_in(item, snapshot.text) &&
                  rq_starts_gguf_model(rq_base_name(item->path)) &&
                  !rq_names_tables(rq_base_name(item->path));
    }
    EACH_HOLDING (item, held)
        item->marked |= !others && hub_is_drafter_of(item, model);
}

/* Whether a note that stays names the model, or a branch or a tag names its snapshot. */
static bool is_named(const hub_holdings *held, const char *model)
{
    EACH_HOLDING (item, held)
        if (!item->marked && (!strcmp(hub_noted_path(held, item).text, model) ||
                              !strcmp(hub_ref_path(held, item).text, hub_snapshot_of(model).text)))
            return true;
    return false;
}

/* Whether each of the copy's files is a link to a blob that a marked link leads to as well. */
static bool is_made_of_marked_blobs(const hub_holdings *held, const char *copy)
{
    bool any = false;
    EACH_HOLDING (item, held) {
        if (!hub_is_file_of(item, copy))
            continue;
        any = false;
        EACH_HOLDING (other, held)
            any |= other->marked && item->blob[0] && !strcmp(item->blob, other->blob);
        if (!any)
            return false;
    }
    return any;
}

/* Pulling again after any commit leaves the old snapshot, whose links would keep the same blobs. */
static void mark_superseded_copies(hub_holdings *held, const char *model)
{
    const char *entry = model + strlen(hub_snapshot_of(model).text);
    EACH_HOLDING (snapshot, held) {
        if (!snapshot->is_folder || strcmp(rq_path_parent(snapshot->path).text, "snapshots") != 0)
            continue;
        const rq_path copy = rq_path_format("%s%s", snapshot->path, entry);
        if (!is_named(held, copy.text) && is_made_of_marked_blobs(held, copy.text))
            mark_model(held, copy.text);
    }
}

/* A file of Engram's tables that stands for models' last part goes with the last of them, unless it
 * was pulled by its own name too. */
static void mark_linked_tables(hub_holdings *held)
{
    EACH_HOLDING (table, held) {
        if (!table->blob[0] || !rq_names_tables(rq_base_name(table->path)))
            continue;
        bool linked = false, needed = false;
        EACH_HOLDING (item, held) {
            const bool same = item != table && !strcmp(item->blob, table->blob);
            linked |= same && item->marked;
            needed |=
                !item->marked && (same ? !rq_names_tables(rq_base_name(item->path))
                                       : !strcmp(hub_noted_path(held, item).text, table->path));
        }
        table->marked |= linked && !needed;
    }
}

/* Hugging Face's tools take a ref to a snapshot that has gone for damage. */
static void mark_idle_refs(hub_holdings *held)
{
    EACH_HOLDING (ref, held) {
        const rq_path snapshot = hub_ref_path(held, ref);
        bool emptied = false, kept = false;
        EACH_HOLDING (item, held)
            if (snapshot.text[0] && !item->is_folder && lies_in(item, snapshot.text))
                *(item->marked ? &emptied : &kept) = true;
        ref->marked |= emptied && !kept;
    }
}

static rq_status mark_pulled(hub_holdings *held, const hub_repository *repo, rq_error *err)
{
    rq_path found, model = {""};
    RQ_TRY(hub_find_pulled(&found, repo->request, err));
    EACH_HOLDING (note, held) {
        const rq_path noted = hub_noted_path(held, note);
        note->marked =
            noted.text[0] &&
            !strcmp(found.text, rq_path_format("%s/%s", held->folder.text, noted.text).text);
        if (note->marked)
            model = noted;
    }
    if (!model.text[0])
        return rq_fail(err, RQ_ERR_IO,
                       "%s has not been pulled; see `rorqual list`, or remove all that the cache "
                       "holds of its repository with `rorqual rm --all %s`",
                       repo->request->name, repo->name.text);
    mark_model(held, model.text);
    mark_superseded_copies(held, model.text);
    mark_linked_tables(held);
    hub_mark_blobs(held, true);
    mark_idle_refs(held);
    return RQ_OK;
}

static rq_status mark_all(hub_holdings *held, const hub_repository *repo, rq_error *err)
{
    if (repo->quant[0])
        return rq_fail(err, RQ_ERR_ARGUMENT, "--all removes a whole repository, so name it as %s",
                       repo->name.text);
    EACH_HOLDING (item, held)
        item->marked = true;
    return RQ_OK;
}

/* A pull holds a lock on the file that it writes, and counts on the files that it has found. */
static rq_status check_idle(const hub_holdings *held, const hub_repository *repo, rq_error *err)
{
    EACH_HOLDING (item, held) {
        const int fd =
            rq_name_matches("blobs/*.partial", item->path)
                ? open(hub_holding_path(held, item).text, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
                : -1;
        if (fd < 0)
            continue;
        const bool busy = flock(fd, LOCK_SH | LOCK_NB) != 0 && errno == EWOULDBLOCK;
        close(fd);
        if (busy)
            return rq_fail(err, RQ_ERR_IO, "%s is being downloaded; let that finish, or stop it",
                           repo->name.text);
    }
    return RQ_OK;
}

/* Folders go once they are empty. */
static rq_status delete_marked(uint64_t *freed, const hub_holdings *held, rq_error *err)
{
    EACH_HOLDING (item, held) {
        const rq_path path = hub_holding_path(held, item);
        if (item->is_folder)
            rmdir(path.text);
        else if (item->marked && unlink(path.text) != 0)
            return rq_fail(err, RQ_ERR_IO, "cannot remove %s: %s", path.text, strerror(errno));
        *freed += item->marked && !item->is_link ? item->bytes : 0;
    }
    rmdir(held->folder.text);
    return RQ_OK;
}

rq_status hub_remove(uint64_t *freed, const hub_request *request, bool all, rq_error *err)
{
    hub_repository repo;
    hub_repository_name(&repo, request);
    *freed = 0;
    if (!rq_is_folder(repo.folder.text))
        return rq_fail(err, RQ_ERR_IO, "nothing has been pulled from %s; see `rorqual list`",
                       repo.name.text);
    hub_holdings held;
    rq_status status = hub_holdings_read(&held, repo.folder.text, err);
    if (status == RQ_OK)
        status = check_idle(&held, &repo, err);
    if (status == RQ_OK)
        status = (all ? mark_all : mark_pulled)(&held, &repo, err);
    if (status == RQ_OK)
        status = delete_marked(freed, &held, err);
    free(held.items);
    return status;
}
