/* Which files of a repository make the model that the user named. */
#include <fnmatch.h>
#include <string.h>

#include "format/safetensors.h"
#include "hub/listing.h"
#include "model/names.h"

#define PART_SUFFIX "-????\?-of-?????.gguf" /* the backslash breaks a trigraph */
enum { MAX_LISTED_BYTES = 700 };

static bool matches(const char *pattern, const char *path)
{
    return fnmatch(pattern, path, FNM_CASEFOLD) == 0;
}

/* Leaves out the reference code and anything else that Rorqual does not read. */
static bool choose_checkpoint(hub_listing *listing)
{
    static const char *const needed[] = {"*.safetensors", RQ_CHECKPOINT_INDEX,
                                         "*config.json",  "tokenizer.json",
                                         "LICENSE*",      "encoding/encoding_dsv4.py"};
    bool found = false;
    for (size_t i = 0; i < listing->count; i++)
        found |= fnmatch(needed[0], listing->files[i].path, FNM_PATHNAME) == 0;
    for (size_t i = 0; found && i < listing->count; i++)
        for (size_t n = 0; n < RQ_COUNT(needed); n++)
            listing->files[i].wanted |=
                fnmatch(needed[n], listing->files[i].path, FNM_PATHNAME) == 0;
    return found;
}

/* The length of a GGUF's path, less its part number and its extension. */
static int stem_length(const char *path)
{
    return (int)(strlen(path) - strlen(matches("*" PART_SUFFIX, path) ? PART_SUFFIX : ".gguf"));
}

/* Q2_K is the whole last word of X-Q2_K.gguf, but only a part of X-Q2_K_S.gguf. */
static bool has_quant(const char *path, const char *quant, bool as_last_word)
{
    const rq_path stem = rq_path_format("/%.*s", stem_length(path), path);
    if (!as_last_word)
        return strcasestr(path, quant) != NULL;
    return quant[0] && matches(rq_path_format("*[-./]%s", quant).text, stem.text);
}

/* Counts the models that have `quant`, lists them in `names`, and gives the last. */
static int find_models(const hub_file **found, rq_buffer *names, const hub_listing *listing,
                       const char *quant, bool as_last_word)
{
    int count = 0;
    for (const hub_file *file = listing->files; file < listing->files + listing->count; file++) {
        const char *name = basename(file->path);
        if (!rq_starts_gguf_model(name) || !has_quant(file->path, quant, as_last_word))
            continue;
        *found = file;
        count++;
        if (names->size < MAX_LISTED_BYTES)
            rq_buffer_printf(names, "\n  %.*s", stem_length(name), name);
    }
    return count;
}

rq_status hub_choose(const char **entry, hub_listing *listing, const char *repository,
                     const char *quant, rq_error *err)
{
    *entry = "";
    if ((!quant[0] || strcasecmp(quant, "official") == 0) && choose_checkpoint(listing))
        return RQ_OK;
    const hub_file *first = NULL;
    rq_buffer names = {0};
    int count = find_models(&first, &names, listing, quant, true);
    if (!count)
        count = find_models(&first, &names, listing, quant, false);
    if (!count)
        find_models(&first, &names, listing, "", false);
    if (count != 1)
        rq_error_set(err, RQ_ERR_IO, "%s has %s that match%s '%s'%s%s", repository,
                     count ? "several models" : "no model", count ? "" : "es", quant,
                     names.size ? "; after the colon, put the end of one of these names:" : "",
                     names.size ? names.data : "");
    rq_buffer_free(&names);
    if (count != 1)
        return RQ_ERR_IO;

    *entry = first->path;
    const int stem = stem_length(first->path);
    for (hub_file *file = listing->files; file < listing->files + listing->count; file++)
        file->wanted = file == first || (matches("*" PART_SUFFIX, first->path) &&
                                         strncmp(file->path, first->path, (size_t)stem) == 0 &&
                                         matches(PART_SUFFIX, file->path + stem));
    return RQ_OK;
}
