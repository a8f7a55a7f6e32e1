#include "hub/outline.h"

#include <errno.h>
#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/os.h"
#include "format/safetensors.h"
#include "hub/cache.h"
#include "hub/choose.h"
#include "model/drafter/drafter.h"
#include "model/load/tables.h"

enum {
    FIRST_BYTES = 256 << 10, /* holds a released shard's header; a tokenizer in GGUF takes 5 MB */
    MOST_BYTES = 128 << 20,  /* of a header, or of a file that holds no weights */
    MOST_TRIED = 8,          /* of the drafters, or of the files of tables */
    OPEN_FOLDERS = 8,
};

typedef struct {
    hub_outline *out;
    hub_repository *repo;
    bool pulling;
    rq_error *err;
} outliner;

static rq_path path_of(const outliner *b, const char *name)
{
    return rq_path_format("%s%s%s", b->out->root.text, name[0] ? "/" : "", name);
}

/* Has a message name the repository, in place of the temporary folder. */
static void reword(rq_error *err, const outliner *b)
{
    const char *root = b->out->root.text;
    for (const char *at; (at = strstr(err->message, root));) {
        const rq_path text = rq_path_format("%.*s%s%s", (int)(at - err->message), err->message,
                                            b->repo->name.text, at + strlen(root));
        rq_error_set(err, err->status, "%s", text.text);
    }
}

/* How many of a file's bytes to have, going by those at hand. */
static uint64_t bytes_wanted(const hub_file *file, rq_mapping start)
{
    const bool gguf = rq_name_matches("*.gguf", file->path);
    if (!gguf && !rq_name_matches("*.safetensors", file->path))
        return file->size;
    if (!start.size)
        return FIRST_BYTES;
    if (gguf)
        return rq_gguf_header_goes_on(start) ? 2 * start.size : 0;
    return rq_safetensors_header_size(start);
}

static rq_status fetch_header(rq_buffer *out, const outliner *b, const hub_file *file)
{
    hub_transfer transfer = {.receive = hub_collect, .user = out};
    for (;;) {
        const uint64_t wanted = bytes_wanted(file, (rq_mapping){(uint8_t *)out->data, out->size});
        transfer.stop = RQ_MIN(wanted, file->size);
        if (transfer.stop <= transfer.held)
            return RQ_OK;
        if (transfer.stop > MOST_BYTES)
            return rq_fail(b->err, RQ_ERR_FORMAT, "%s/%s has over %d MiB before any weights",
                           b->repo->name.text, file->path, MOST_BYTES >> 20);
        RQ_TRY(hub_get_file(b->repo, file, &transfer, b->err));
    }
}

/* The file at its full size, with a hole after `header`. */
static rq_status write_sparse(const outliner *b, const hub_file *file, const rq_buffer *header)
{
    const rq_path path = path_of(b, file->path);
    rq_output output;
    RQ_TRY(rq_make_folder(rq_path_parent(path.text).text, b->err));
    RQ_TRY(rq_output_open(&output, path.text, false, b->err));
    rq_status status = rq_output_write(&output, 0, header->data, header->size, b->err);
    if (status == RQ_OK)
        status = rq_output_commit(&output, file->size, b->err);
    rq_output_close(&output, false);
    return status;
}

static rq_status link_held(const outliner *b, const hub_file *file, const char *held)
{
    const rq_path path = path_of(b, file->path);
    rq_path target;
    RQ_TRY(rq_make_folder(rq_path_parent(path.text).text, b->err));
    unlink(path.text);
    if (!realpath(held, target.text) || symlink(target.text, path.text) != 0)
        return rq_fail(b->err, RQ_ERR_IO, "cannot link to %s: %s; check TMPDIR", held,
                       strerror(errno));
    return RQ_OK;
}

static rq_status add_file(const outliner *b, const hub_file *file)
{
    if (!file->digest[0])
        return rq_fail(b->err, RQ_ERR_IO,
                       "the server gives no checksum for %s; if the model is gated, accept its "
                       "terms on its page, and set HF_TOKEN",
                       file->path);
    if (b->pulling)
        RQ_TRY(hub_discard_damaged(b->repo, file, b->err));
    const rq_path held = hub_held_path(b->repo, file);
    if (held.text[0])
        return link_held(b, file, held.text);
    rq_buffer header = {0};
    rq_status status = fetch_header(&header, b, file);
    if (status == RQ_OK)
        status = write_sparse(b, file, &header);
    rq_buffer_free(&header);
    return status;
}

/* A checkpoint of another kind is refused before its dozens of shards are asked for. */
static rq_status check_config(const outliner *b, const hub_file *file)
{
    const rq_path path = path_of(b, file->path);
    json_object *json = NULL;
    rq_config config;
    RQ_TRY(add_file(b, file));
    RQ_TRY(rq_json_read(&json, path.text, b->err));
    const rq_status status = rq_config_from_json(&config, json, path.text, b->err);
    json_object_put(json);
    return status;
}

static bool is_config(const hub_file *file)
{
    return strcmp(file->path, "config.json") == 0;
}

static rq_status open_headers(rq_model **out, const outliner *b, const char *tables, rq_error *err)
{
    return rq_model_open_with(out, path_of(b, b->repo->entry).text,
                              (rq_open_options){tables, .headers_only = true}, err);
}

static bool holds_only_tables(const outliner *b, const char *name)
{
    rq_catalog catalog = {0};
    const bool found = rq_name_matches("*.gguf", name) &&
                       rq_open_tables(&catalog, path_of(b, name).text, NULL) == RQ_OK &&
                       rq_count_tables(&catalog) == rq_catalog_count(&catalog);
    rq_catalog_free(&catalog);
    return found;
}

static void leave_out_tables(const outliner *b)
{
    for (hub_file *file = b->repo->files; file < b->repo->files + b->repo->count; file++)
        file->wanted = file->wanted && !holds_only_tables(b, file->path);
}

/* Replaces the model by one with the smallest file of tables that suits it, and gives that file. */
static rq_status find_tables(hub_file **out, const outliner *b)
{
    const hub_repository *repo = b->repo;
    int tried = 0;
    for (hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (file->wanted || !rq_names_tables(rq_base_name(file->path)) ||
            (*out && (*out)->size <= file->size) || tried++ >= MOST_TRIED)
            continue;
        rq_model *whole = NULL;
        RQ_TRY(add_file(b, file));
        if (open_headers(&whole, b, path_of(b, file->path).text, NULL) != RQ_OK)
            continue;
        rq_model_close(b->out->model);
        b->out->model = whole;
        *out = file;
    }
    return RQ_OK;
}

/* A publisher may keep one file of tables for all its models, to be linked in as their last part.
 */
static rq_status add_tables(const outliner *b)
{
    hub_repository *repo = b->repo;
    hub_file *file = NULL;
    RQ_TRY(find_tables(&file, b));
    if (!file) {
        hub_notice(
            repo->request,
            "%s has no Engram table for this model; name one of the same release with --engram",
            repo->name.text);
        return RQ_OK;
    }
    file->wanted = true;
    const rq_gguf *gguf = &b->out->model->gguf;
    if (!gguf->absent_part) {
        hub_notice(repo->request,
                   "Engram's table is in a file of its own, %s; name it with --engram", file->path);
        return RQ_OK;
    }
    const rq_path part = rq_gguf_part_path(repo->entry, gguf->absent_part);
    repo->table_part = *file;
    rq_copy_printable(repo->table_part.path, HUB_MAX_PATH, part.text, strlen(part.text));
    return RQ_OK;
}

static rq_status open_model(const outliner *b)
{
    const hub_repository *repo = b->repo;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++)
        if (file->wanted && is_config(file))
            RQ_TRY(check_config(b, file));
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++)
        if (file->wanted && !is_config(file))
            RQ_TRY(add_file(b, file));
    if (b->pulling && holds_only_tables(b, repo->entry))
        return RQ_OK;
    RQ_TRY(open_headers(&b->out->model, b, NULL, b->err));
    if (repo->request->no_tables)
        leave_out_tables(b);
    else if (rq_model_lacks_tables(b->out->model))
        RQ_TRY(add_tables(b));
    rq_vocabulary vocabulary;
    RQ_TRY(rq_model_vocabulary(&vocabulary, b->out->model, b->err));
    rq_vocabulary_free(&vocabulary);
    return RQ_OK;
}

static bool is_drafter(const hub_file *file)
{
    return rq_drafter_kind_of_file(rq_base_name(file->path)) != RQ_DRAFTER_NONE;
}

/* One that does not suit the model is no failure, and gets a notice. */
static rq_status try_drafter(bool *taken, const outliner *b, const char *path)
{
    const hub_repository *repo = b->repo;
    const char *name = path + strlen(b->out->root.text) + 1;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++)
        if (hub_is_part_of(file, name))
            RQ_TRY(add_file(b, file));
    rq_error why;
    *taken = rq_model_find_drafter(b->out->model, path, RQ_DRAFTER_NONE, &why) == RQ_OK;
    rq_model_drop_drafter(b->out->model);
    for (hub_file *file = repo->files; file < repo->files + repo->count; file++)
        file->wanted |= *taken && hub_is_part_of(file, name);
    if (!*taken) {
        reword(&why, b);
        hub_notice(repo->request, "passing over a drafter: %s", why.message);
    }
    return RQ_OK;
}

/* Empty files stand for the drafters, so that they are ranked as `run` will rank them. */
static rq_status choose_drafter(const outliner *b)
{
    const hub_repository *repo = b->repo;
    bool any = false;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (is_drafter(file))
            RQ_TRY(write_sparse(b, file, &(rq_buffer){0}));
        any |= is_drafter(file);
    }
    rq_buffer list;
    const size_t count = rq_list_drafters(&list, b->out->model, RQ_DRAFTER_NONE);
    const rq_drafter_candidate *candidates = (const rq_drafter_candidate *)list.data;
    rq_status status = list.failed ? rq_fail_memory(b->err) : RQ_OK;
    bool taken = false;
    for (size_t i = 0; i < RQ_MIN(count, MOST_TRIED) && status == RQ_OK && !taken; i++)
        if (!candidates[i].other_release)
            status = try_drafter(&taken, b, candidates[i].path.text);
    rq_buffer_free(&list);
    if (status == RQ_OK && any && !taken)
        hub_notice(repo->request, "none of the drafters in %s is for this model", repo->name.text);
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++)
        if (is_drafter(file) && !file->wanted)
            unlink(path_of(b, file->path).text);
    return status;
}

/* The folders are named as in the cache, since names tell of the release. */
static rq_status make_root(const outliner *b)
{
    const hub_repository *repo = b->repo;
    rq_path folder = rq_path_format("%s/rorqual-XXXXXX", repo->request->scratch);
    if (!mkdtemp(folder.text))
        return rq_fail(b->err, RQ_ERR_IO, "cannot make a folder in %s: %s; check TMPDIR",
                       repo->request->scratch, strerror(errno));
    b->out->folder = folder;
    b->out->root = rq_path_format("%s/%s/snapshots/%s", folder.text,
                                  rq_base_name(repo->folder.text), repo->commit);
    return RQ_OK;
}

rq_status hub_outline_open(hub_outline *out, hub_repository *repo, bool pulling, rq_error *err)
{
    const outliner b = {out, repo, pulling, err};
    *out = (hub_outline){0};
    RQ_TRY(hub_repository_list(repo, err));
    RQ_TRY(hub_choose(repo, err));
    RQ_TRY(make_root(&b));
    rq_status status = open_model(&b);
    if (status == RQ_OK && out->model && repo->entry[0] && !repo->request->no_drafter)
        status = choose_drafter(&b);
    if (status != RQ_OK && err)
        reword(err, &b);
    out->missing_bytes = hub_missing_bytes(repo);
    return status;
}

rq_status hub_look(hub_outline *out, const hub_request *request, rq_error *err)
{
    hub_repository repo;
    hub_repository_name(&repo, request);
    const rq_status status = hub_outline_open(out, &repo, false, err);
    rq_error no_room;
    if (status == RQ_OK && hub_check_room(&repo, &no_room) != RQ_OK)
        hub_notice(request, "%s", no_room.message);
    hub_repository_close(&repo);
    return status;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *place)
{
    (void)info, (void)kind, (void)place;
    return remove(path);
}

void hub_outline_close(hub_outline *outline)
{
    rq_model_close(outline->model);
    if (outline->folder.text[0])
        nftw(outline->folder.text, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS);
    *outline = (hub_outline){0};
}
