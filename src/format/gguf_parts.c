/* Opening a GGUF by its path, with all its parts. */
#include <string.h>
#include <strings.h>

#include "format/gguf.h"

enum { PART_DIGITS = 5 };

static rq_status open_one(rq_gguf *out, rq_catalog *catalog, const char *path, rq_error *err)
{
    *out = (rq_gguf){0};
    rq_mapping file;
    RQ_TRY(rq_catalog_map(&file, catalog, path, err));
    return rq_gguf_parse(out, catalog, file, path, err);
}

rq_path rq_gguf_part_path(const char *path, int number)
{
    const int digits_at = (int)(strlen(path) - strlen("00001-of-00002.gguf"));
    return rq_path_format("%.*s%0*d%s", digits_at, path, PART_DIGITS, number,
                          path + digits_at + PART_DIGITS);
}

/* Whether a record from number `first` on is that of Engram's tables. */
static bool has_tables(const rq_catalog *catalog, size_t first)
{
    for (size_t i = first; i < rq_catalog_count(catalog); i++)
        if (strcmp(rq_catalog_record(catalog, i)->name, RQ_GGUF_JOINED_TABLES) == 0)
            return true;
    return false;
}

static bool has_only_tables(const rq_catalog *catalog, size_t first)
{
    return rq_catalog_count(catalog) == first + 1 && has_tables(catalog, first);
}

static rq_status fail_missing(rq_path path, int parts, rq_error *err)
{
    return rq_fail(err, RQ_ERR_IO,
                   "%s is missing; download all %d parts of the model into one folder", path.text,
                   parts);
}

/* Keeps the keys of part 1 in *first. */
static rq_status open_part(rq_gguf *first, rq_catalog *catalog, rq_path path, int number, int parts,
                           rq_error *err)
{
    if (!rq_is_file(path.text)) {
        const bool may_be_tables =
            !first->absent_part && rq_gguf_find(first, "deepseek41.ple.layers");
        first->absent_part = number;
        return may_be_tables ? RQ_OK : fail_missing(path, parts, err);
    }
    const size_t before = rq_catalog_count(catalog);
    rq_gguf later = {0};
    rq_gguf *part = number == 1 ? first : &later;
    rq_status status = open_one(part, catalog, path.text, err);
    if (status == RQ_OK && !has_only_tables(catalog, before) &&
        (rq_gguf_count(part, "split.no", -1) != number - 1 ||
         rq_gguf_count(part, "split.count", -1) != parts))
        status = rq_fail(err, RQ_ERR_FORMAT,
                         "%s is not part %d of %d; give the parts their original names", path.text,
                         number, parts);
    rq_gguf_free(&later);
    return status;
}

static rq_status open_parts(rq_gguf *out, rq_catalog *catalog, const char *path, int parts,
                            rq_error *err)
{
    for (int i = 1; i <= parts; i++)
        RQ_TRY(open_part(out, catalog, rq_gguf_part_path(path, i), i, parts, err));
    const int found = (int)rq_catalog_count(catalog) + (out->absent_part != 0);
    const int stated = rq_gguf_count(out, "split.tensors.count", found);
    if (out->absent_part && (found != stated || has_tables(catalog, 0)))
        return fail_missing(rq_gguf_part_path(path, out->absent_part), parts, err);
    if (found != stated)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "the parts of %s hold %d tensors, not %d; download all from one upload",
                       path, found, stated);
    return RQ_OK;
}

rq_status rq_gguf_open(rq_gguf *out, rq_catalog *catalog, const char *path, rq_error *err)
{
    RQ_TRY(open_one(out, catalog, path, err));
    const int parts = rq_gguf_count(out, "split.count", 0);
    const int before = rq_gguf_count(out, "split.no", 0);
    const rq_path suffix =
        rq_path_format(RQ_GGUF_PART_FORMAT, "", before % RQ_GGUF_MAX_PARTS + 1, parts);
    const int stem_size = (int)strlen(path) - (int)strlen(suffix.text);
    const bool named = stem_size >= 0 && strcasecmp(path + stem_size, suffix.text) == 0;
    if (!named && has_only_tables(catalog, 0))
        return rq_fail(err, RQ_ERR_UNSUPPORTED,
                       "%s holds only Engram's tables; pass the model's file, and this one to "
                       "--engram",
                       path);
    if (parts <= 1)
        return RQ_OK;
    if (parts > RQ_GGUF_MAX_PARTS || before >= parts)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is damaged: its part number is impossible; download it again", path);
    if (!named)
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s is part %d of a model in %d files; its name must end in %s, with the "
                       "other parts beside it",
                       path, before + 1, parts, suffix.text);
    rq_gguf_free(out);
    rq_catalog_free(catalog);
    return open_parts(out, catalog, path, parts, err);
}
