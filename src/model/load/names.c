#include "model/load/names.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "base/file.h"
#include "base/os.h"

#define PART_SUFFIX "-????\?-of-?????.gguf" /* the backslash breaks a trigraph */
enum { DATE_DIGITS = 4, PREVIEW = -1 };

bool rq_name_matches(const char *pattern, const char *text)
{
    return fnmatch(pattern, text, FNM_CASEFOLD) == 0;
}

int rq_gguf_stem_length(const char *name)
{
    const char *suffix = rq_name_matches("*" PART_SUFFIX, name) ? PART_SUFFIX
                         : rq_name_matches("*.gguf", name)      ? ".gguf"
                                                                : "";
    return (int)(strlen(name) - strlen(suffix));
}

bool rq_starts_gguf(const char *name)
{
    return rq_name_matches("*" PART_SUFFIX, name) ? rq_name_matches("*-00001-of-?????.gguf", name)
                                                  : rq_name_matches("*.gguf", name);
}

bool rq_starts_gguf_model(const char *name)
{
    /* The last two are ds4's halves of a model for two machines. */
    static const char *const others[] = {"*mmproj*",
                                         "imatrix*",
                                         "*.imatrix.gguf",
                                         "*-vision-encoder*",
                                         "*-layers[0-9][0-9]-[0-9][0-9].gguf",
                                         "*-layers*[0-9]-output.gguf"};
    for (size_t i = 0; i < RQ_COUNT(others); i++)
        if (rq_name_matches(others[i], name))
            return false;
    return rq_starts_gguf(name) && !rq_drafter_kind_of_file(name);
}

bool rq_names_tables(const char *name)
{
    return rq_name_matches("*engram*.gguf", name);
}

rq_drafter_kind rq_drafter_kind_of_file(const char *name)
{
    static const struct {
        const char *pattern;
        rq_drafter_kind kind;
    } known[] = {{"mtp-*.gguf", RQ_DRAFTER_MTP},
                 {"dspark-*.gguf", RQ_DRAFTER_DSPARK},
                 {"*-dspark-support*.gguf", RQ_DRAFTER_DSPARK},
                 {"*-mtp-*.gguf", RQ_DRAFTER_MTP}};
    for (size_t i = 0; i < RQ_COUNT(known); i++)
        if (rq_name_matches(known[i].pattern, name))
            return known[i].kind;
    return RQ_DRAFTER_NONE;
}

/* A run of letters and digits. */
typedef struct {
    const char *start;
    size_t size;
} word;

/* Moves to the next one; false at the end of the text. */
static bool next_word(word *w)
{
    w->start += w->size;
    while (*w->start && !isalnum((unsigned char)*w->start))
        w->start++;
    w->size = 0;
    while (isalnum((unsigned char)w->start[w->size]))
        w->size++;
    return w->size > 0;
}

static bool word_is(word w, const char *text)
{
    return w.size == strlen(text) && strncasecmp(w.start, text, w.size) == 0;
}

static bool has_word(const char *name, const char *text)
{
    for (word w = {name, 0}; next_word(&w);)
        if (word_is(w, text))
            return true;
    return false;
}

static int date_of_word(word w)
{
    if (w.size != DATE_DIGITS || strspn(w.start, "0123456789") != DATE_DIGITS)
        return 0;
    const int date = (int)strtol(w.start, NULL, 10);
    const int month = date / 100;
    const int day = date % 100;
    return month >= 1 && month <= 12 && day >= 1 && day <= 31 ? date : 0;
}

int rq_date_of_file(const char *name)
{
    int date = 0;
    for (word w = {name, 0}; next_word(&w);)
        date = date_of_word(w) ? date_of_word(w) : date;
    return date;
}

int rq_date_of_title(const char *text)
{
    int date = 0;
    for (word before = {text, 0}, w = before; next_word(&w); before = w) {
        const bool titled =
            word_is(before, "flash") || word_is(before, "pro") || word_is(before, "v4");
        if (titled && before.start[before.size] != '/' && date_of_word(w))
            date = date_of_word(w);
    }
    return date;
}

/* The folder is resolved, so that the answer is the same from any working directory. The file is
 * not: in Hugging Face's cache it links to a digest. */
int rq_date_of_path(const char *path)
{
    const int own = rq_date_of_file(rq_base_name(path));
    rq_path folder;
    if (own || !realpath(rq_path_parent(path).text, folder.text))
        return own;
    return rq_date_of_title(folder.text);
}

static bool is_official(const char *name)
{
    return has_word(name, "deepseek") && has_word(name, "v4");
}

/* A date, PREVIEW, or 0 if the name does not tell. */
static int release_of(const char *path, bool later)
{
    const int date = rq_date_of_path(path);
    return date || later || !is_official(rq_base_name(path)) ? date : PREVIEW;
}

bool rq_names_disagree(const char *model_path, bool model_is_later, const char *drafter_path)
{
    const char *model = rq_base_name(model_path);
    const char *drafter = rq_base_name(drafter_path);
    const bool official = is_official(model) && is_official(drafter);
    if (official && (has_word(model, "vision") != has_word(drafter, "vision") ||
                     (has_word(model, "pro") && has_word(drafter, "flash")) ||
                     (has_word(model, "flash") && has_word(drafter, "pro"))))
        return true;
    const int ours = release_of(model_path, model_is_later);
    const int theirs = release_of(drafter_path, false);
    return ours && theirs && ours != theirs;
}
