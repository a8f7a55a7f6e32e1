/* Giving a model its drafter: the one that was named, or the one that came with it. */
#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "model/drafter.h"

#define PART_SUFFIX "-????\?-of-?????.gguf" /* the backslash breaks a trigraph */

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
        if (fnmatch(known[i].pattern, name, FNM_CASEFOLD) == 0)
            return known[i].kind;
    return RQ_DRAFTER_NONE;
}

void rq_model_drop_drafter(rq_model *model)
{
    if (model->drafter)
        rq_drafter_close(model->drafter);
    free(model->drafter);
    model->drafter = NULL;
}

/* Leaves the model without one if there is none at `path`, or one of another kind. */
static rq_status attach(rq_model *model, const char *path, rq_drafter_kind wanted, rq_error *err)
{
    model->drafter = calloc(1, sizeof *model->drafter);
    if (!model->drafter)
        return rq_fail_memory(err);
    const rq_status status = rq_drafter_read(model->drafter, model, path, err);
    const rq_drafter_kind kind = model->drafter->network.draft.kind;
    if (status != RQ_OK || !kind || (wanted && kind != wanted))
        rq_model_drop_drafter(model);
    return status;
}

/* Lower is better: the file that bears the model's own name, then DSpark, which drafts further. */
enum { RANK_OWN, RANK_DSPARK, RANK_MTP, RANKS };

static int rank_of(const char *name, const char *model_name, rq_drafter_kind wanted)
{
    const rq_drafter_kind kind = rq_drafter_kind_of_file(name);
    if (!kind || (wanted && kind != wanted) || strcmp(name, model_name) == 0)
        return RANKS;
    const bool split = fnmatch("*" PART_SUFFIX, model_name, FNM_CASEFOLD) == 0;
    const int stem = (int)(strlen(model_name) - strlen(PART_SUFFIX));
    const rq_path whole =
        split ? rq_path_format("%.*s.gguf", stem, model_name) : rq_path_format("%s", model_name);
    if (strcmp(name, rq_drafter_path(whole.text, kind).text) == 0)
        return RANK_OWN;
    return kind == RQ_DRAFTER_DSPARK ? RANK_DSPARK : RANK_MTP;
}

/* Takes the best file that suits the model. If none does, the best one's failure is reported. */
static rq_status attach_sibling(rq_model *model, rq_drafter_kind wanted, rq_error *err)
{
    const rq_path folder = rq_path_parent(model->path.text);
    rq_buffer names;
    rq_status first = RQ_OK;
    rq_folder_list(&names, folder.text, "*.gguf", NULL);
    for (int rank = 0; rank < RANKS; rank++) {
        for (size_t at = 0; at < names.size && !model->drafter; at += strlen(names.data + at) + 1) {
            if (rank_of(names.data + at, basename(model->path.text), wanted) != rank)
                continue;
            const rq_path path = rq_path_format("%s/%s", folder.text, names.data + at);
            const rq_status status = attach(model, path.text, wanted, first ? NULL : err);
            first = first ? first : status;
        }
    }
    rq_buffer_free(&names);
    return model->drafter ? RQ_OK : first;
}

rq_status rq_model_find_drafter(rq_model *model, const char *path, rq_drafter_kind wanted,
                                rq_error *err)
{
    if (model->drafter && !path)
        return RQ_OK;
    rq_model_drop_drafter(model);
    if (path || model->json)
        return attach(model, path, wanted, err);
    return model->memory.data ? RQ_OK : attach_sibling(model, wanted, err);
}

const char *rq_model_drafter_path(const rq_model *model)
{
    return model->drafter->path.text;
}
