#include "hub/repository.h"

#include <stdlib.h>
#include <string.h>

#include "base/json.h"
#include "format/catalog.h"

enum { MAX_REPLY_BYTES = 32 << 20, MAX_PAGES = 100, MAX_FILES = 100000 };

static rq_status collect(void *user, uint64_t at, const void *data, size_t size, rq_error *err)
{
    if (at + size > MAX_REPLY_BYTES)
        return rq_fail(err, RQ_ERR_FORMAT, "the server's list of files is over 32 MiB a page");
    return hub_collect(user, at, data, size, err);
}

/* Replaces *url by that of the next page. */
static rq_status get_json(json_object **out, hub_client *client, rq_path *url, rq_error *err)
{
    rq_buffer body = {0};
    hub_transfer transfer = {.receive = collect, .user = &body};
    rq_status status = hub_get(client, url->text, &transfer, err);
    if (status == RQ_OK)
        status = rq_json_parse(out, body.data, transfer.held, "the server's reply", err);
    rq_buffer_free(&body);
    *url = transfer.next_page;
    return status;
}

/* These become file names, so nothing but hexadecimal digits will do. */
static bool copy_digest(char *out, const char *text, size_t digits)
{
    if (strlen(text) != digits || strspn(text, "0123456789abcdef") != digits)
        return false;
    memcpy(out, text, digits + 1);
    return true;
}

static rq_status read_file(hub_file *out, const json_object *entry, rq_error *err)
{
    const char *path = rq_json_text(entry, "path", "");
    const json_object *large = rq_json_get(entry, "lfs");
    int64_t size = -1;
    rq_json_to_integer(&size, rq_json_get(large ? large : entry, "size"));
    *out = (hub_file){.size = (uint64_t)size};
    rq_copy_printable(out->path, sizeof out->path, path, strlen(path));
    if (!rq_path_is_inside(out->path) || size < 0)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "the server lists '%s', which has no size or lies outside the repository; "
                       "check HF_ENDPOINT",
                       out->path);
    copy_digest(out->digest, rq_json_text(large ? large : entry, "oid", ""),
                large ? HUB_SHA256_DIGITS : HUB_SHA1_DIGITS);
    return RQ_OK;
}

static rq_status add_page(hub_repository *out, const json_object *page, rq_error *err)
{
    const size_t most = out->count + rq_json_length(page);
    if (most > MAX_FILES)
        return rq_fail(err, RQ_ERR_FORMAT, "the repository has over %d files", MAX_FILES);
    hub_file *files = realloc(out->files, (most + 1) * sizeof *files);
    if (!files)
        return rq_fail_memory(err);
    out->files = files;
    for (size_t i = 0; i < rq_json_length(page); i++) {
        const json_object *entry = json_object_array_get_idx(page, i);
        if (strcmp(rq_json_text(entry, "type", ""), "file") == 0)
            RQ_TRY(read_file(&files[out->count++], entry, err));
    }
    return RQ_OK;
}

void hub_repository_name(hub_repository *out, const hub_request *request)
{
    const char *name = request->name;
    const int slash = (int)strcspn(name, "/");
    const int colon = (int)strcspn(name, ":");
    *out = (hub_repository){.request = request,
                            .name = rq_path_format("%.*s", colon, name),
                            .quant = name[colon] ? name + colon + 1 : ""};
    out->folder = rq_path_format("%s/models--%.*s--%s", request->cache, slash, name,
                                 out->name.text + slash + 1);
}

/* The commit is fixed first, so that an upload meanwhile cannot mix two versions. */
rq_status hub_repository_list(hub_repository *repo, rq_error *err)
{
    const hub_request *request = repo->request;
    if (!rq_path_is_inside(request->revision))
        return rq_fail(err, RQ_ERR_ARGUMENT, "'%s' is not a revision", request->revision);
    RQ_TRY(hub_client_open(&repo->client, request, err));
    const rq_path api = rq_path_format("%s/api/models/%s", request->endpoint, repo->name.text);
    rq_path url =
        rq_path_format("%s/revision/%s", api.text, hub_escape(request->revision, "").text);
    json_object *reply = NULL;
    RQ_TRY(get_json(&reply, repo->client, &url, err));
    const bool named = copy_digest(repo->commit, rq_json_text(reply, "sha", ""), HUB_SHA1_DIGITS);
    json_object_put(reply);
    if (!named)
        return rq_fail(err, RQ_ERR_FORMAT, "%s names no commit for %s; check HF_ENDPOINT",
                       request->endpoint, repo->name.text);

    url = rq_path_format("%s/tree/%s?recursive=true", api.text, repo->commit);
    for (int page = 0; url.text[0]; page++) {
        if (page == MAX_PAGES)
            return rq_fail(err, RQ_ERR_FORMAT, "the server's list of files has over %d pages",
                           MAX_PAGES);
        RQ_TRY(get_json(&reply, repo->client, &url, err));
        const rq_status status = add_page(repo, reply, err);
        json_object_put(reply);
        RQ_TRY(status);
    }
    return RQ_OK;
}

void hub_repository_close(hub_repository *repo)
{
    hub_client_close(repo->client);
    free(repo->files);
}

rq_status hub_get_file(const hub_repository *repo, const hub_file *file, hub_transfer *transfer,
                       rq_error *err)
{
    const rq_path url =
        rq_path_format("%s/%s/resolve/%s/%s", repo->request->endpoint, repo->name.text,
                       repo->commit, hub_escape(file->path, "/").text);
    transfer->name = file->path;
    transfer->size = file->size;
    return hub_get(repo->client, url.text, transfer, err);
}
