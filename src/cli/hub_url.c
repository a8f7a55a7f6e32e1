#include "cli/hub_url.h"

#include <strings.h>

#include "base/url.h"
#include "hub/hub.h"
#include "model/load/names.h"
#include "text/span.h"

static bool take_any_case(rq_string *rest, const char *word)
{
    const bool found = rest->size >= strlen(word) && !strncasecmp(rest->data, word, strlen(word));
    *rest = rq_string_after(*rest, found ? strlen(word) : 0);
    return found;
}

static bool take_host(rq_string *rest, const char *endpoint)
{
    if (take_any_case(rest, rq_path_format("%s/", endpoint).text))
        return true;
    if (!take_any_case(rest, "https://"))
        take_any_case(rest, "http://");
    take_any_case(rest, "www.");
    return take_any_case(rest, "huggingface.co/") || take_any_case(rest, "hf.co/");
}

/* Takes what comes before the next of `ends`, and that too. */
static rq_path take_part(rq_string *rest, const char *ends)
{
    const size_t size = RQ_MIN(strcspn(rest->data, ends), rest->size);
    const rq_path part = rq_url_decode(rest->data, size);
    *rest = rq_string_after(*rest, RQ_MIN(size + 1, rest->size));
    return part;
}

/* A pull request's has slashes of its own. */
static rq_path take_revision(rq_string *rest)
{
    const char *prefix = rq_string_take(rest, "refs/pr/") ? "refs/pr/" : "";
    return rq_path_format("%s%s", prefix, take_part(rest, "/").text);
}

/* The QUANT that picks the file or the folder at `path`. Any other file stands for its repository.
 */
static rq_path quant_of(rq_path path, bool is_folder)
{
    if (rq_name_matches("*.safetensors", path.text) || !strcmp(path.text, "config.json"))
        return (rq_path){":official"};
    if (!path.text[0] || (!is_folder && !rq_name_matches("*.gguf", path.text)))
        return (rq_path){""};
    rq_path quant = rq_path_format(":%.*s", rq_gguf_stem_length(path.text), path.text);
    for (char *at = quant.text + 1; *at; at++)
        *at = strchr(HUB_NAME_CHARACTERS, *at) ? *at : '-';
    return quant;
}

bool cli_read_hub_url(cli_hub_url *out, const char *text, const char *endpoint)
{
    static const char SHOWN_FILE[] = "show_file_info=";
    *out = (cli_hub_url){0};
    rq_string rest = {text, strcspn(text, "?#")};
    const char *shown = strstr(text + rest.size, SHOWN_FILE);
    while (rest.size && rest.data[rest.size - 1] == '/')
        rest.size--;
    const bool is_uri = take_any_case(&rest, "hf://"); /* hf://OWNER/REPO[@REVISION][/PATH] */
    if (!is_uri && !take_host(&rest, endpoint))
        return false;
    const rq_path owner = take_part(&rest, "/");
    const bool pinned = is_uri && rest.data[strcspn(rest.data, "/@")] == '@';
    const rq_path repository = take_part(&rest, pinned ? "@" : "/");
    const bool is_file =
        !is_uri && (rq_string_take(&rest, "blob/") || rq_string_take(&rest, "resolve/"));
    if (pinned || is_file || (!is_uri && rq_string_take(&rest, "tree/")))
        out->revision = take_revision(&rest);
    else if (!is_uri && rest.size)
        return true; /* some other page, or a data set */
    const rq_path path =
        shown ? rq_url_decode(shown + strlen(SHOWN_FILE), strcspn(shown + strlen(SHOWN_FILE), "&#"))
              : rq_url_decode(rest.data, rest.size);
    out->name =
        rq_path_format("%s/%s%s", owner.text, repository.text, quant_of(path, !is_file).text);
    return true;
}
