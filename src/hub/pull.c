/* A repository's folder in the cache holds each file once, as blobs/DIGEST; snapshots/COMMIT/PATH
 * links to it, and refs/BRANCH holds the commit. We add .rorqual/, where a note for each finished
 * pull holds its model's path. */
#include <nettle/base16.h>
#include <nettle/nettle-meta.h>
#include <nettle/sha1.h>
#include <nettle/sha2.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/listing.h"

enum { HASH_STEP = 1 << 17 };

typedef struct {
    const hub_request *request;
    rq_path repository, folder, note;
    const char *quant;
    hub_client *client;
    hub_listing listing;
    uint64_t finished_bytes, total_bytes;

    const hub_file *file; /* the one being downloaded */
    rq_output blob;
} puller;

static uint64_t size_of(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 ? (uint64_t)info.st_size : 0;
}

static rq_path blob_path(const puller *p, const hub_file *file)
{
    return rq_path_format("%s/blobs/%s", p->folder.text, file->digest);
}

static bool has_blob(const puller *p, const hub_file *file)
{
    const rq_path path = blob_path(p, file);
    return rq_is_file(path.text) && size_of(path.text) == file->size;
}

/* Git hashes a small file with a header before it. */
static bool has_right_digest(const hub_file *file, int fd)
{
    const bool large = strlen(file->digest) == HUB_SHA256_DIGITS;
    const struct nettle_hash *hash = large ? &nettle_sha256 : &nettle_sha1;
    union {
        struct sha256_ctx sha256;
        struct sha1_ctx sha1;
    } state;
    hash->init(&state);
    const rq_path header = rq_path_format("blob %llu", (unsigned long long)file->size);
    hash->update(&state, large ? 0 : strlen(header.text) + 1, (const uint8_t *)header.text);
    uint8_t bytes[HASH_STEP];
    for (uint64_t at = 0; at < file->size; at += HASH_STEP) {
        const size_t size = RQ_MIN(HASH_STEP, file->size - at);
        if (pread(fd, bytes, size, (off_t)at) != (ssize_t)size)
            return false;
        hash->update(&state, size, bytes);
    }
    char digits[HUB_SHA256_DIGITS + 1] = "";
    hash->digest(&state, hash->digest_size, bytes);
    base16_encode_update(digits, hash->digest_size, bytes);
    return strcmp(digits, file->digest) == 0;
}

static rq_status receive(void *user, uint64_t at, const void *data, size_t size, rq_error *err)
{
    const puller *p = user;
    const rq_progress *progress = &p->request->progress;
    if (at + size > p->file->size)
        return rq_fail(err, RQ_ERR_FORMAT, "the server sent more of %s than it listed; try again",
                       p->file->path);
    if (progress->report)
        progress->report(progress->user, p->finished_bytes + at + size, p->total_bytes);
    return rq_output_write(&p->blob, at, data, size, err);
}

/* A wrong digest may be the fault of an earlier attempt, so there is one fresh try. */
static rq_status fill_blob(puller *p, rq_error *err)
{
    const hub_file *file = p->file;
    const rq_path url =
        rq_path_format("%s/%s/resolve/%s/%s", p->request->endpoint, p->repository.text,
                       p->listing.commit, hub_escape(file->path, "/").text);
    hub_transfer transfer = {receive, p, file->size, .held = size_of(p->blob.partial.text)};
    for (int attempt = 0; attempt < 2; attempt++, transfer.held = 0) {
        if (transfer.held < file->size)
            RQ_TRY(hub_get(p->client, url.text, &transfer, err));
        if (has_right_digest(file, p->blob.fd))
            return rq_output_commit(&p->blob, file->size, err);
    }
    return rq_fail(err, RQ_ERR_FORMAT,
                   "%s arrived twice with the wrong checksum, and was discarded; try again later, "
                   "or with another HF_ENDPOINT",
                   file->path);
}

static rq_status link_into_snapshot(const puller *p, const hub_file *file, rq_error *err)
{
    const rq_path link =
        rq_path_format("%s/snapshots/%s/%s", p->folder.text, p->listing.commit, file->path);
    rq_path target = rq_path_format("../../blobs/%s", file->digest);
    for (const char *slash = strchr(file->path, '/'); slash; slash = strchr(slash + 1, '/'))
        target = rq_path_format("../%s", target.text);
    if (rq_is_file(link.text))
        return RQ_OK;
    RQ_TRY(rq_make_folder(rq_path_parent(link.text).text, err));
    unlink(link.text); /* it may dangle */
    if (symlink(target.text, link.text) != 0)
        return rq_fail(err, RQ_ERR_IO, "cannot link %s: %m; set HF_HOME to a disk that has links",
                       link.text);
    return RQ_OK;
}

static rq_status fetch_file(puller *p, const hub_file *file, rq_error *err)
{
    if (!has_blob(p, file)) {
        p->file = file;
        RQ_TRY(rq_output_open(&p->blob, blob_path(p, file).text, true, err));
        const rq_status status = fill_blob(p, err);
        rq_output_close(&p->blob, status != RQ_ERR_FORMAT);
        RQ_TRY(status);
        p->finished_bytes += file->size;
    }
    return link_into_snapshot(p, file, err);
}

static rq_status prepare(puller *p, rq_error *err)
{
    uint64_t missing = 0;
    int files = 0;
    for (const hub_file *f = p->listing.files; f < p->listing.files + p->listing.count; f++) {
        if (f->wanted && !f->digest[0])
            return rq_fail(err, RQ_ERR_IO,
                           "the server gives no checksum for %s; if the model is gated, accept its "
                           "terms on its page, and set HF_TOKEN",
                           f->path);
        if (!f->wanted || has_blob(p, f))
            continue;
        const uint64_t held = size_of(rq_path_format("%s.partial", blob_path(p, f).text).text);
        if (__builtin_add_overflow(missing, f->size - RQ_MIN(held, f->size), &missing))
            missing = UINT64_MAX;
        p->total_bytes += f->size;
        files++;
    }
    RQ_TRY(rq_make_folder(rq_path_format("%s/blobs", p->folder.text).text, err));
    RQ_TRY(rq_check_free_space(p->folder.text, missing, err));
    if (files)
        p->request->announce(files, missing);
    return RQ_OK;
}

static rq_status write_line(rq_path path, const char *text, rq_error *err)
{
    RQ_TRY(rq_make_folder(rq_path_parent(path.text).text, err));
    return rq_file_write(path.text, text, strlen(text), err);
}

static rq_status download(rq_path *out, puller *p, rq_error *err)
{
    const char *revision = p->request->revision;
    const char *entry = NULL;
    RQ_TRY(hub_client_open(&p->client, p->request, err));
    RQ_TRY(hub_list(&p->listing, p->client, p->request, p->repository.text, err));
    RQ_TRY(hub_choose(&entry, &p->listing, p->repository.text, p->quant, err));
    RQ_TRY(prepare(p, err));
    for (size_t i = 0; i < p->listing.count; i++)
        if (p->listing.files[i].wanted)
            RQ_TRY(fetch_file(p, &p->listing.files[i], err));
    if (strcmp(revision, p->listing.commit) != 0)
        RQ_TRY(write_line(rq_path_format("%s/refs/%s", p->folder.text, revision), p->listing.commit,
                          err));
    const rq_path model =
        rq_path_format("snapshots/%s%s%s", p->listing.commit, entry[0] ? "/" : "", entry);
    *out = rq_path_format("%s/%s", p->folder.text, model.text);
    return write_line(p->note, model.text, err);
}

static bool find_cached(rq_path *out, const puller *p)
{
    rq_buffer model;
    if (rq_file_read_text(&model, p->note.text, NULL) != RQ_OK)
        return false;
    *out = rq_path_format("%s/%s", p->folder.text, model.data);
    rq_buffer_free(&model);
    return access(out->text, R_OK) == 0;
}

rq_status hub_pull(rq_path *out, const hub_request *request, rq_error *err)
{
    const char *name = request->name;
    if (!rq_path_is_inside(request->revision))
        return rq_fail(err, RQ_ERR_ARGUMENT, "'%s' is not a revision", request->revision);
    const int slash = (int)strcspn(name, "/");
    const int colon = (int)strcspn(name, ":");
    puller p = {.request = request,
                .repository = rq_path_format("%.*s", colon, name),
                .quant = name[colon] ? name + colon + 1 : ""};
    p.folder = rq_path_format("%s/models--%.*s--%s", request->cache, slash, name,
                              p.repository.text + slash + 1);
    p.note = rq_path_format("%s/.rorqual/%s@%s", p.folder.text, p.quant,
                            hub_escape(request->revision, "").text);
    if (request->prefer_cached && find_cached(out, &p))
        return RQ_OK;
    const rq_status status = download(out, &p, err);
    hub_client_close(p.client);
    free(p.listing.files);
    return status;
}
