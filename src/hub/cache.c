#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "hub/digest.h"

static uint64_t size_of(const char *path)
{
    struct stat info;
    return stat(path, &info) == 0 ? (uint64_t)info.st_size : 0;
}

rq_path hub_blob_path(const hub_repository *repo, const hub_file *file)
{
    return rq_path_format("%s/blobs/%s", repo->folder.text, file->digest);
}

static rq_path partial_path(const hub_repository *repo, const hub_file *file)
{
    return rq_path_format("%s.partial", hub_blob_path(repo, file).text);
}

static rq_path snapshot_path(const hub_repository *repo, const hub_file *file)
{
    return rq_path_format("%s/snapshots/%s/%s", repo->folder.text, repo->commit, file->path);
}

/* A cache that was copied, or made without links, has the files themselves in its snapshots. */
rq_path hub_held_path(const hub_repository *repo, const hub_file *file)
{
    const rq_path places[] = {snapshot_path(repo, file), hub_blob_path(repo, file)};
    for (size_t i = 0; i < RQ_COUNT(places); i++)
        if (rq_is_file(places[i].text) && size_of(places[i].text) == file->size)
            return places[i];
    return (rq_path){""};
}

uint64_t hub_missing_bytes(const hub_repository *repo)
{
    uint64_t missing = 0;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (!file->wanted || hub_held_path(repo, file).text[0])
            continue;
        const uint64_t held = size_of(partial_path(repo, file).text);
        if (__builtin_add_overflow(missing, file->size - RQ_MIN(held, file->size), &missing))
            return UINT64_MAX;
    }
    return missing;
}

rq_status hub_check_room(const hub_repository *repo, rq_error *err)
{
    rq_path place = repo->folder; /* the cache may not exist yet */
    while (strchr(place.text, '/') && !rq_is_folder(rq_path_parent(place.text).text))
        place = rq_path_parent(place.text);
    return rq_check_free_space(place.text, hub_missing_bytes(repo), err);
}

/* A file that was only cut short is carried on. Any other is unlinked and not written over, since
 * a server may have it mapped. */
static rq_status discard_if_damaged(const hub_repository *repo, const hub_file *file,
                                    const char *path, rq_error *err)
{
    if (!rq_is_file(path))
        return RQ_OK;
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail(err, RQ_ERR_IO, "cannot open %s: %s", path, strerror(errno));
    const hub_listener *listener = &repo->request->listener;
    hub_digest digest;
    hub_digest_start(&digest, file->digest, size_of(path));
    const bool sound =
        hub_digest_read(&digest, fd, digest.size, listener->begin(listener->user, "Checking")) &&
        hub_digest_is_right(&digest);
    close(fd);
    if (sound)
        return RQ_OK;

    hub_notice(repo->request, "%s was damaged or changed in the cache; fetching it again",
               file->path);
    struct stat info;
    const rq_path partial = partial_path(repo, file);
    const bool resumable = digest.size < file->size && lstat(path, &info) == 0 &&
                           S_ISREG(info.st_mode) && info.st_nlink == 1 && !rq_is_file(partial.text);
    if ((resumable && rename(path, partial.text) == 0) || unlink(path) == 0)
        return RQ_OK;
    return rq_fail(err, RQ_ERR_IO, "cannot remove %s: %s", path, strerror(errno));
}

rq_status hub_discard_damaged(const hub_repository *repo, const hub_file *file, rq_error *err)
{
    const rq_path blob = hub_blob_path(repo, file);
    const rq_path link = snapshot_path(repo, file);
    if (!rq_is_same_file(link.text, blob.text))
        RQ_TRY(discard_if_damaged(repo, file, link.text, err));
    return discard_if_damaged(repo, file, blob.text, err);
}

rq_status hub_link(const hub_repository *repo, const hub_file *file, rq_error *err)
{
    const rq_path link = snapshot_path(repo, file);
    rq_path target = rq_path_format("../../blobs/%s", file->digest);
    for (const char *slash = strchr(file->path, '/'); slash; slash = strchr(slash + 1, '/'))
        target = rq_path_format("../%s", target.text);
    if (rq_is_same_file(link.text, hub_held_path(repo, file).text))
        return RQ_OK;
    RQ_TRY(rq_make_folder(rq_path_parent(link.text).text, err));
    unlink(link.text); /* it may dangle */
    if (symlink(target.text, link.text) != 0)
        return rq_fail(err, RQ_ERR_IO, "cannot link %s: %s; set HF_HOME to a disk that has links",
                       link.text, strerror(errno));
    return RQ_OK;
}

static rq_path note_name(const hub_repository *repo, const char *quant)
{
    return rq_path_format("%s@%s", quant, hub_escape(repo->request->revision, "").text);
}

static rq_path note_path(const hub_repository *repo, const char *name)
{
    return rq_path_format("%s/.rorqual/%s", repo->folder.text, name);
}

static rq_path ref_path(const hub_repository *repo)
{
    return rq_path_format("%s/refs/%s", repo->folder.text, repo->request->revision);
}

static rq_status write_line(rq_path path, const char *text, rq_error *err)
{
    RQ_TRY(rq_make_folder(rq_path_parent(path.text).text, err));
    return rq_file_write(path.text, text, strlen(text), err);
}

rq_status hub_note_pulled(rq_path *out, const hub_repository *repo, rq_error *err)
{
    if (strcmp(repo->request->revision, repo->commit) != 0)
        RQ_TRY(write_line(ref_path(repo), repo->commit, err));
    const rq_path model =
        rq_path_format("snapshots/%s%s%s", repo->commit, repo->entry[0] ? "/" : "", repo->entry);
    *out = rq_path_format("%s/%s", repo->folder.text, model.text);
    return write_line(note_path(repo, note_name(repo, repo->quant).text), model.text, err);
}

/* The path that a note or a ref holds, under `prefix`. Empty if there is nothing there. */
static rq_path follow(const hub_repository *repo, rq_path pointer, const char *prefix)
{
    rq_buffer text;
    if (rq_file_read_text(&text, pointer.text, NULL) != RQ_OK)
        return (rq_path){""};
    const rq_path path = rq_path_format("%s/%s%s", repo->folder.text, prefix, text.data);
    const bool there = text.size && access(path.text, R_OK) == 0;
    rq_buffer_free(&text);
    return there ? path : (rq_path){""};
}

/* The model of the notes whose names fit `pattern`, in any letter case. */
static rq_status find_noted(rq_path *out, const hub_repository *repo, const char *pattern,
                            rq_error *err)
{
    rq_buffer notes;
    rq_buffer names = {0};
    bool several = false;
    rq_folder_list(&notes, note_path(repo, "").text, pattern, NULL);
    for (size_t at = 0; at < notes.size; at += strlen(notes.data + at) + 1) {
        const char *note = notes.data + at;
        const rq_path model = follow(repo, note_path(repo, note), "");
        if (!model.text[0])
            continue;
        several |= out->text[0] && !rq_is_same_file(out->text, model.text);
        *out = model;
        const rq_path quant = rq_path_format("%.*s", (int)strcspn(note, "@"), note);
        if (strcmp(note, note_name(repo, quant.text).text) == 0)
            rq_buffer_printf(&names, "\n  %s:%s", repo->name.text, quant.text);
        else /* a name alone stands for the default revision */
            rq_buffer_printf(&names, "\n  %s", model.text);
    }
    const rq_status status =
        several && !repo->quant[0]
            ? rq_fail(err, RQ_ERR_IO, "several models were pulled from %s; name one:%s",
                      repo->name.text, names.failed ? "" : names.data)
            : RQ_OK;
    rq_buffer_free(&notes);
    rq_buffer_free(&names);
    return status;
}

rq_status hub_find_pulled(rq_path *out, const hub_request *request, rq_error *err)
{
    hub_repository repo;
    hub_repository_name(&repo, request);
    const rq_path own = note_name(&repo, repo.quant);
    *out = follow(&repo, note_path(&repo, own.text), "");

    /* Then in other letters; from another revision; and, for a bare name, under any QUANT. */
    const rq_path patterns[] = {own, rq_path_format("%s@*", repo.quant), note_name(&repo, "*"),
                                rq_path_format("*@*")};
    const size_t count =
        repo.quant[0] || strcmp(request->revision, HUB_MAIN) != 0 ? 1 : RQ_COUNT(patterns);
    for (size_t i = 0; i < count && !out->text[0]; i++)
        RQ_TRY(find_noted(out, &repo, patterns[i].text, err));
    if (!out->text[0] && !repo.quant[0]) /* Hugging Face's own tools leave no note */
        *out = follow(&repo, ref_path(&repo), "snapshots/");
    return RQ_OK;
}
