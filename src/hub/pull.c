/* Downloading the wanted files of a repository. */
#include <errno.h>
#include <string.h>
#include <unistd.h>

#include "base/os.h"
#include "base/units.h"
#include "hub/cache.h"
#include "hub/digest.h"
#include "hub/outline.h"
#include "model/load/names.h"

typedef struct {
    const hub_repository *repo;
    rq_progress progress;
    uint64_t finished_bytes, total_bytes;

    /* Of the file in hand. The digest has had all that the blob holds. */
    const hub_file *file;
    rq_output blob;
    hub_digest digest;
} puller;

static void report(void *user, uint64_t done, uint64_t total)
{
    (void)total;
    const puller *p = user;
    if (p->progress.report)
        p->progress.report(p->progress.user, p->finished_bytes + done, p->total_bytes);
}

static rq_status keep_first(puller *p, uint64_t bytes, rq_error *err)
{
    hub_digest_start(&p->digest, p->file->digest, p->file->size);
    if (ftruncate(p->blob.fd, (off_t)bytes) != 0 ||
        !hub_digest_read(&p->digest, p->blob.fd, bytes, (rq_progress){report, p}))
        return rq_fail(err, RQ_ERR_IO, "cannot carry on %s: %s", p->blob.partial.text,
                       strerror(errno));
    return RQ_OK;
}

static rq_status receive(void *user, uint64_t at, const void *data, size_t size, rq_error *err)
{
    puller *p = user;
    if (at < p->digest.done)
        RQ_TRY(keep_first(p, at, err));
    RQ_TRY(rq_output_write(&p->blob, at, data, size, err));
    hub_digest_add(&p->digest, data, size);
    report(p, at + size, 0);
    return RQ_OK;
}

static uint64_t blob_size(const puller *p)
{
    const off_t end = lseek(p->blob.fd, 0, SEEK_END);
    return (uint64_t)RQ_MAX(end, 0);
}

/* A wrong digest may be the fault of an earlier attempt, so there is one fresh try. */
static rq_status fill_blob(puller *p, rq_error *err)
{
    const hub_file *file = p->file;
    hub_transfer transfer = {.receive = receive, .user = p};
    transfer.held = RQ_MIN(blob_size(p), file->size);
    for (int attempt = 0; attempt < 2; attempt++, transfer.held = 0) {
        RQ_TRY(keep_first(p, transfer.held, err));
        if (transfer.held < file->size)
            RQ_TRY(hub_get_file(p->repo, file, &transfer, err));
        if (hub_digest_is_right(&p->digest))
            return rq_output_commit(&p->blob, file->size, err);
    }
    RQ_TRY(keep_first(p, 0, err));
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s arrived twice with the wrong checksum, and was discarded; try again later, "
                   "or with another HF_ENDPOINT",
                   file->path);
}

static bool is_missing(const hub_repository *repo, const hub_file *file)
{
    return file->wanted && !hub_held_path(repo, file).text[0];
}

static rq_status fetch_file(puller *p, const hub_file *file, rq_error *err)
{
    p->file = file;
    RQ_TRY(rq_output_open(&p->blob, hub_blob_path(p->repo, file).text, true, err));
    const rq_status status = fill_blob(p, err);
    rq_output_close(&p->blob, blob_size(p) > 0);
    p->finished_bytes += file->size;
    return status;
}

static rq_status prepare(puller *p, rq_error *err)
{
    const hub_repository *repo = p->repo;
    int files = 0;
    uint64_t drafter_bytes = 0;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (!is_missing(repo, file))
            continue;
        p->total_bytes += file->size;
        drafter_bytes += rq_drafter_kind_of_file(rq_base_name(file->path)) ? file->size : 0;
        files++;
    }
    if (!files)
        return RQ_OK;
    const uint64_t missing = hub_missing_bytes(repo);
    const rq_path drafter = rq_path_format("; the drafter has %s, and `pull --no-drafter` skips it",
                                           rq_size((double)drafter_bytes).text);
    hub_notice(repo->request, "downloading %s in %d file%s%s", rq_size((double)missing).text, files,
               files == 1 ? "" : "s", drafter_bytes ? drafter.text : "");
    RQ_TRY(rq_make_folder(rq_path_format("%s/blobs", repo->folder.text).text, err));
    return hub_check_room(repo, err);
}

static rq_status download(rq_path *out, const hub_repository *repo, rq_error *err)
{
    const hub_listener *listener = &repo->request->listener;
    puller p = {.repo = repo};
    RQ_TRY(prepare(&p, err));
    p.progress = listener->begin(listener->user, "Downloading");
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (is_missing(repo, file))
            RQ_TRY(fetch_file(&p, file, err));
        if (file->wanted)
            RQ_TRY(hub_link(repo, file, err));
    }
    if (repo->table_part.path[0])
        RQ_TRY(hub_link(repo, &repo->table_part, err));
    return hub_note_pulled(out, repo, err);
}

rq_status hub_pull(rq_path *out, const hub_request *request, rq_error *err)
{
    hub_repository repo;
    hub_outline outline;
    hub_repository_name(&repo, request);
    rq_status status = hub_outline_open(&outline, &repo, true, err);
    hub_outline_close(&outline);
    if (status == RQ_OK)
        status = download(out, &repo, err);
    hub_repository_close(&repo);
    return status;
}
