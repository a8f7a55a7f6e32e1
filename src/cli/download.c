#include "cli/download.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/units.h"
#include "cli/environment.h"
#include "cli/hub_url.h"
#include "cli/terminal.h"
#include "model/load/names.h"

static const hub_request DEFAULTS = {.revision = HUB_MAIN, .patience = 30};

enum { MAX_NAME = 240 }; /* a note in the cache is named by it */

static bool is_plain_name(const char *name)
{
    const char *slash = name + strspn(name, HUB_NAME_CHARACTERS);
    if (slash == name || *slash != '/' || name[0] == '.' || slash[1] == '.' ||
        strlen(name) > MAX_NAME)
        return false;
    const char *end = slash + 1 + strspn(slash + 1, HUB_NAME_CHARACTERS);
    return end > slash + 1 &&
           (!*end || (*end == ':' && !end[1 + strspn(end + 1, HUB_NAME_CHARACTERS)]));
}

/* With no slash at its end. */
static rq_path find_endpoint(void)
{
    rq_path endpoint = cli_setting("HF_ENDPOINT", rq_path_format("https://huggingface.co"));
    for (size_t size = strlen(endpoint.text); size && endpoint.text[size - 1] == '/'; size--)
        endpoint.text[size - 1] = '\0';
    return endpoint;
}

static bool is_hub_url(const char *name)
{
    return cli_read_hub_url(&(cli_hub_url){0}, name, find_endpoint().text);
}

bool cli_is_hub_name(const char *name)
{
    cli_hub_url url;
    return is_plain_name(cli_read_hub_url(&url, name, find_endpoint().text) ? url.name.text : name);
}

rq_status cli_check_hub_name(const char *name, rq_error *err)
{
    if (cli_is_hub_name(name))
        return RQ_OK;
    if (is_hub_url(name) || strstr(name, "://"))
        return rq_fail(err, RQ_ERR_ARGUMENT,
                       "'%s' is not the address of a model's repository or file on Hugging Face; "
                       "for a mirror, set HF_ENDPOINT",
                       name);
    return rq_fail(err, RQ_ERR_ARGUMENT, "'%s' is not OWNER/REPO or OWNER/REPO:QUANT", name);
}

bool cli_is_named_alone(const hub_pulled *model)
{
    return model->path.text[0] && !strcmp(model->revision.text, HUB_MAIN) &&
           is_plain_name(model->name.text);
}

/* Without a colon, it may as well be a mistyped path: it is one if it looks like a file, or starts
 * in a folder that exists. */
static bool may_ask_the_hub(const char *name)
{
    return strchr(name, ':') || is_hub_url(name) ||
           !(rq_is_folder(rq_path_parent(name).text) || rq_name_matches("*.gguf", name) ||
             rq_name_matches("*.json", name) || rq_name_matches("*.safetensors", name));
}

#ifdef RQ_WITH_LIBCURL

/* The variables and their defaults are those of Hugging Face's own tools. */
static rq_path find_token(const char *home)
{
    static const char blanks[] = " \t\r\n";
    rq_buffer saved;
    const rq_path path = cli_setting("HF_TOKEN_PATH", rq_path_format("%s/token", home));
    rq_file_read_text(&saved, path.text, NULL);
    const rq_path token =
        cli_setting("HF_TOKEN", rq_path_format("%s", saved.data ? saved.data : ""));
    rq_buffer_free(&saved);
    const char *start = token.text + strspn(token.text, blanks);
    return rq_path_format("%.*s", (int)strcspn(start, blanks), start);
}

/* A request, and all that it points to. */
typedef struct {
    hub_request request;
    rq_path endpoint, token, cache, scratch;
    cli_hub_url url;
    cli_bar bar;
} errand;

static void on_notice(void *user, const char *text)
{
    cli_bar_end(user);
    cli_notice("%s", text);
}

static void on_offer(void *user, const char *name, uint64_t bytes)
{
    (void)user;
    fprintf(stderr, "%10s  %s\n", rq_size((double)bytes).text, name);
}

static rq_progress on_begin(void *user, const char *activity)
{
    cli_bar_end(user);
    return cli_bar_start(user, activity);
}

static void set_up(errand *e, hub_request request)
{
    const rq_path home =
        cli_setting("HF_HOME", rq_path_format("%s/huggingface", cli_cache_folder().text));
    *e = (errand){
        .request = request,
        .endpoint = find_endpoint(),
        .token = find_token(home.text),
        .cache = cli_setting("HF_HUB_CACHE", rq_path_format("%s/hub", home.text)),
        .scratch = cli_setting("TMPDIR", rq_path_format("/tmp")),
    };
    if (request.name && cli_read_hub_url(&e->url, request.name, e->endpoint.text))
        e->request.name = e->url.name.text;
    if (e->url.revision.text[0] && request.revision == DEFAULTS.revision) /* or --revision's */
        e->request.revision = e->url.revision.text;
    e->request.endpoint = e->endpoint.text;
    e->request.token = e->token.text[0] ? e->token.text : NULL;
    e->request.cache = e->cache.text;
    e->request.scratch = e->scratch.text;
    e->request.listener = (hub_listener){on_notice, on_offer, on_begin, &e->bar};
}

static rq_status find_pulled(rq_path *out, hub_request request, rq_error *err)
{
    errand e;
    set_up(&e, request);
    return hub_find_pulled(out, &e.request, err);
}

rq_status cli_download(rq_path *out, hub_request request, rq_error *err)
{
    errand e;
    set_up(&e, request);
    const rq_status status = hub_pull(out, &e.request, err);
    cli_bar_end(&e.bar);
    return status;
}

rq_status cli_look(hub_request request, cli_outline_reader reader, const void *user, rq_error *err)
{
    errand e;
    hub_outline outline;
    set_up(&e, request);
    rq_status status = hub_look(&outline, &e.request, err);
    if (status == RQ_OK)
        status = reader(&outline, user, err);
    hub_outline_close(&outline);
    return status;
}

rq_status cli_list_pulled(hub_pulled_visitor *visit, void *user, rq_error *err)
{
    errand e;
    set_up(&e, DEFAULTS);
    return hub_list_pulled(e.cache.text, visit, user, err);
}

rq_status cli_remove_pulled(uint64_t *freed, hub_request request, bool all, rq_error *err)
{
    errand e;
    set_up(&e, request);
    return hub_remove(freed, &e.request, all, err);
}

#else

rq_status cli_list_pulled(hub_pulled_visitor *visit, void *user, rq_error *err)
{
    (void)visit, (void)user;
    return rq_fail(err, RQ_ERR_UNSUPPORTED, "this build has no libcurl, so it keeps no downloads");
}

rq_status cli_remove_pulled(uint64_t *freed, hub_request request, bool all, rq_error *err)
{
    (void)request, (void)all;
    *freed = 0;
    return cli_list_pulled(NULL, NULL, err);
}

static rq_status find_pulled(rq_path *out, hub_request request, rq_error *err)
{
    (void)request, (void)err;
    *out = (rq_path){""};
    return RQ_OK;
}

rq_status cli_download(rq_path *out, hub_request request, rq_error *err)
{
    (void)out;
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "cannot download %s: this build has no libcurl. Install libcurl's and Nettle's "
                   "development packages and build again, or pass a local path",
                   request.name);
}

rq_status cli_look(hub_request request, cli_outline_reader reader, const void *user, rq_error *err)
{
    (void)reader, (void)user;
    return cli_download(NULL, request, err);
}

#endif

hub_request cli_hub_request(const char *name)
{
    hub_request request = DEFAULTS;
    request.name = name;
    return request;
}

static bool is_name_and_no_path(const char *given)
{
    return cli_is_hub_name(given) && access(given, F_OK) != 0;
}

rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err)
{
    *out = (rq_path){""};
    if ((is_hub_url(given) || strstr(given, "://")) && access(given, F_OK) != 0)
        RQ_TRY(cli_check_hub_name(given, err));
    if (is_name_and_no_path(given))
        RQ_TRY(find_pulled(out, cli_hub_request(given), err));
    if (out->text[0])
        return RQ_OK;
    *out = rq_path_format("%s", given);
    if (!is_name_and_no_path(given) || !may_ask_the_hub(given))
        return RQ_OK;
    if (strchr(given, ':') || is_hub_url(given))
        return cli_download(out, cli_hub_request(given), err);
    return rq_fail(err, RQ_ERR_IO,
                   "there is no model at %s; if that is a repository, run `rorqual pull %s` first",
                   given, given);
}

bool cli_is_unpulled(const char *given)
{
    rq_path found;
    return is_name_and_no_path(given) && may_ask_the_hub(given) &&
           find_pulled(&found, cli_hub_request(given), NULL) == RQ_OK && !found.text[0];
}
