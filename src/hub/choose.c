#include "hub/choose.h"

#include <fnmatch.h>
#include <string.h>

#include "base/os.h"
#include "format/safetensors.h"
#include "model/load/names.h"

#define CHECKPOINT_QUANT "official"
enum { MAX_MODELS = 1000 }; /* naming each one compares it with all */

static bool is_at(const char *pattern, const hub_file *file)
{
    return fnmatch(pattern, file->path, FNM_PATHNAME) == 0;
}

/* Leaves out the reference code and anything else that Rorqual does not read. */
bool hub_is_of_checkpoint(const hub_file *file)
{
    static const char *const needed[] = {"*.safetensors", RQ_CHECKPOINT_INDEX,
                                         "*config.json",  "tokenizer.json",
                                         "LICENSE*",      "encoding/encoding_dsv4.py"};
    for (size_t i = 0; i < RQ_COUNT(needed); i++)
        if (is_at(needed[i], file))
            return true;
    return false;
}

static bool has_checkpoint(const hub_repository *repo)
{
    for (size_t i = 0; i < repo->count; i++)
        if (is_at("*.safetensors", &repo->files[i]))
            return true;
    return false;
}

static bool is_split(const char *path)
{
    return strlen(path + rq_gguf_stem_length(path)) > strlen(".gguf");
}

bool hub_is_part_of(const hub_file *file, const char *first)
{
    if (!is_split(first))
        return strcmp(file->path, first) == 0;
    const int stem = rq_gguf_stem_length(first);
    return rq_gguf_stem_length(file->path) == stem &&
           strncmp(file->path, first, (size_t)stem) == 0 && is_split(file->path) &&
           strcmp(strrchr(file->path, '-'), strrchr(first, '-')) == 0;
}

/* ds4 ends the names of models with -imatrix, and others those of importance matrices. A model's
 * name also tells its type, and it is large. */
static bool is_importance_matrix(const hub_file *file, uint64_t largest)
{
    const char *name = rq_base_name(file->path);
    return rq_name_matches("*imatrix*", name) && !rq_name_matches("*[qfp][0-9]*", name) &&
           file->size < largest / 10;
}

/* The first files of the GGUF models. */
typedef struct {
    const hub_file *items[MAX_MODELS];
    int count;
} models;

static rq_status list_models(models *out, const hub_repository *repo, rq_error *err)
{
    uint64_t largest = 0;
    for (size_t i = 0; i < repo->count; i++)
        largest = RQ_MAX(largest, repo->files[i].size);
    out->count = 0;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++) {
        if (!rq_starts_gguf_model(rq_base_name(file->path)) || is_importance_matrix(file, largest))
            continue;
        if (out->count == MAX_MODELS)
            return rq_fail(err, RQ_ERR_FORMAT, "%s has over %d models", repo->name.text,
                           MAX_MODELS);
        out->items[out->count++] = file;
    }
    return RQ_OK;
}

typedef struct {
    char text[HUB_MAX_PATH];
} label;

/* As it can be typed after the colon: with dashes for slashes, spaces and the like. */
static label label_of(const char *path, int length)
{
    label out = {""};
    for (int i = 0; i < length; i++)
        out.text[i] = strchr(HUB_NAME_CHARACTERS, path[i]) ? path[i] : '-';
    return out;
}

/* Q2_K is the last word of X-Q2_K.gguf, but only a part of X-Q2_K_S.gguf. */
typedef enum { MATCH_NONE, MATCH_PART, MATCH_LAST_WORDS, MATCH_WHOLE } match;

static match match_label(label name, const char *quant)
{
    const size_t size = strlen(name.text);
    const size_t wanted = strlen(quant);
    if (!wanted || wanted > size || strcasecmp(name.text + size - wanted, quant) != 0)
        return strcasestr(name.text, quant) ? MATCH_PART : MATCH_NONE;
    if (wanted == size)
        return MATCH_WHOLE;
    return strchr("-.", name.text[size - wanted - 1]) ? MATCH_LAST_WORDS : MATCH_PART;
}

static match match_file(const hub_file *file, const char *quant)
{
    const match stem = match_label(label_of(file->path, rq_gguf_stem_length(file->path)), quant);
    const match whole = match_label(label_of(file->path, (int)strlen(file->path)), quant);
    return RQ_MAX(stem, whole);
}

/* Those that match best. Of equals, a model comes before what looks like Engram's tables. */
static void find_models(models *out, const models *all, const char *quant)
{
    int best = 2 * MATCH_PART;
    out->count = 0;
    for (int i = 0; i < all->count; i++) {
        const hub_file *file = all->items[i];
        const int found =
            2 * (int)match_file(file, quant) + !rq_names_tables(rq_base_name(file->path));
        if (found > best)
            out->count = 0;
        if (found >= best)
            out->items[out->count++] = all->items[i];
        best = RQ_MAX(best, found);
    }
}

/* Its name, unless it needs its folder too, or its ending as well. */
static label quant_that_picks(const hub_file *file, const models *all)
{
    const char *name = rq_base_name(file->path);
    const label tries[] = {label_of(name, rq_gguf_stem_length(name)),
                           label_of(file->path, rq_gguf_stem_length(file->path))};
    for (size_t i = 0; i < RQ_COUNT(tries); i++) {
        models found;
        find_models(&found, all, tries[i].text);
        if (found.count == 1 && found.items[0] == file)
            return tries[i];
    }
    return label_of(file->path, (int)strlen(file->path));
}

/* `first` is NULL for the checkpoint. */
static bool belongs(const hub_file *file, const hub_file *first)
{
    return first ? hub_is_part_of(file, first->path) : hub_is_of_checkpoint(file);
}

static void offer(const hub_repository *repo, const hub_file *first, const char *quant)
{
    uint64_t bytes = 0;
    for (const hub_file *file = repo->files; file < repo->files + repo->count; file++)
        bytes += belongs(file, first) ? file->size : 0;
    const hub_listener *listener = &repo->request->listener;
    listener->offer(listener->user, rq_path_format("%s:%s", repo->name.text, quant).text, bytes);
}

static rq_status refuse(const hub_repository *repo, const models *found, const models *all,
                        rq_error *err)
{
    if (!all->count && !has_checkpoint(repo))
        return rq_fail(err, RQ_ERR_IO, "%s holds no model, as GGUF or as safetensors",
                       repo->name.text);
    if (!found->count && has_checkpoint(repo))
        offer(repo, NULL, CHECKPOINT_QUANT);
    const models *shown = found->count ? found : all;
    for (int i = 0; i < shown->count; i++)
        offer(repo, shown->items[i], quant_that_picks(shown->items[i], all).text);
    const rq_path matching =
        rq_path_format(" that match%s '%s'", found->count ? "" : "es", repo->quant);
    return rq_fail(err, RQ_ERR_IO,
                   "%s has %s%s; use one of the names above. After the colon, its last words will "
                   "do if no other ends so",
                   repo->name.text, found->count ? "several models" : "no model",
                   repo->quant[0] ? matching.text : "");
}

rq_status hub_choose(hub_repository *repo, rq_error *err)
{
    const bool official = !repo->quant[0] || strcasecmp(repo->quant, CHECKPOINT_QUANT) == 0;
    const hub_file *first = NULL;
    if (!official || !has_checkpoint(repo)) {
        models all;
        models found;
        RQ_TRY(list_models(&all, repo, err));
        find_models(&found, &all, repo->quant);
        if (found.count != 1)
            return refuse(repo, &found, &all, err);
        first = found.items[0];
    }
    repo->entry = first ? first->path : "";
    for (hub_file *file = repo->files; file < repo->files + repo->count; file++)
        file->wanted = belongs(file, first);
    return RQ_OK;
}
