/* `rorqual pull`: a model from the Hugging Face Hub. */
#include "cli/pull.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/units.h"
#include "cli/commands.h"
#include "cli/environment.h"
#include "cli/options.h"
#include "cli/terminal.h"
#include "hub/hub.h"

static const hub_request DEFAULTS = {.revision = "main", .patience = 30};

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789-_."
enum { MAX_NAME = 200 };

static bool is_hub_name(const char *name)
{
    const char *slash = name + strspn(name, NAME_CHARACTERS);
    if (slash == name || *slash != '/' || name[0] == '.' || slash[1] == '.' ||
        strlen(name) > MAX_NAME)
        return false;
    const char *end = slash + 1 + strspn(slash + 1, NAME_CHARACTERS);
    return end > slash + 1 &&
           (!*end || (*end == ':' && !end[1 + strspn(end + 1, NAME_CHARACTERS)]));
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

static void announce(int files, uint64_t missing_bytes)
{
    cli_notice("downloading %s in %d file%s", rq_size((double)missing_bytes).text, files,
               files == 1 ? "" : "s");
}

static rq_status pull(rq_path *out, hub_request request, rq_error *err)
{
    const rq_path home =
        cli_setting("HF_HOME", rq_path_format("%s/huggingface", cli_cache_folder().text));
    const rq_path cache = cli_setting("HF_HUB_CACHE", rq_path_format("%s/hub", home.text));
    const rq_path token = find_token(home.text);
    rq_path endpoint = cli_setting("HF_ENDPOINT", rq_path_format("https://huggingface.co"));
    for (size_t size = strlen(endpoint.text); size && endpoint.text[size - 1] == '/'; size--)
        endpoint.text[size - 1] = '\0';

    cli_bar bar;
    request.endpoint = endpoint.text;
    request.token = token.text[0] ? token.text : NULL;
    request.cache = cache.text;
    request.progress = cli_bar_start(&bar, "Downloading");
    request.announce = announce;
    const rq_status status = hub_pull(out, &request, err);
    cli_bar_end(&bar);
    return status;
}

#else

static rq_status pull(rq_path *out, hub_request request, rq_error *err)
{
    (void)out;
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "cannot download %s: this build has no libcurl. Install libcurl's and Nettle's "
                   "development packages and build again, or pass a local path",
                   request.name);
}

#endif

rq_status cli_fetch_model(rq_path *out, const char *given, rq_error *err)
{
    *out = rq_path_format("%s", given);
    if (!strchr(given, ':') || !is_hub_name(given) || access(given, F_OK) == 0)
        return RQ_OK;
    hub_request request = DEFAULTS;
    request.name = given;
    request.prefer_cached = true;
    return pull(out, request, err);
}

rq_status cli_pull(int argc, char **argv, rq_error *err)
{
    hub_request request = DEFAULTS;
    cli_parser parser = {
        .usage = "OWNER/REPO[:QUANT] [OPTIONS]",
        .about =
            "Downloads a model into Hugging Face's cache, and prints its path. QUANT is the end\n"
            "of a GGUF's name, such as Q2_K, or `official` for a checkpoint. It reads\n"
            "HF_TOKEN, HF_ENDPOINT, HF_HOME and HF_HUB_CACHE.",
        .operand_name = "OWNER/REPO[:QUANT]",
        .operand = &request.name,
    };
    const cli_option table[] = {
        {"revision", 0, "NAME", "A branch, a tag or a commit (default: main)",
         .text = &request.revision},
        {"timeout", 0, "SECONDS", "Ask again after this much silence (default: 30)",
         .integer = &request.patience, .min = 1},
    };
    cli_add_options(&parser, table, RQ_COUNT(table));
    cli_parse(&parser, argc, argv);
    if (!is_hub_name(request.name))
        return rq_fail(err, RQ_ERR_ARGUMENT, "'%s' is not OWNER/REPO or OWNER/REPO:QUANT",
                       request.name);
    rq_path path;
    RQ_TRY(pull(&path, request, err));
    puts(path.text);
    return RQ_OK;
}
