/* Giving a model its drafter: the one that was named, or the one that came with it. */
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/os.h"
#include "model/drafter/drafter.h"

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

typedef struct {
    rq_buffer *found;
    const rq_model *model;
    rq_drafter_kind wanted;
    bool above, in_subfolder; /* where the folder in hand lies */
} search;

static void consider(const search *s, const char *folder, const char *name)
{
    const char *model_path = s->model->path.text;
    const char *model_name = rq_base_name(model_path);
    const rq_drafter_kind kind = rq_drafter_kind_of_file(name);
    rq_drafter_candidate c = {rq_path_format("%s/%s", folder, name), .beside = !s->above};
    if (!kind || (s->wanted && kind != s->wanted) || !rq_starts_gguf(name) ||
        rq_is_same_file(c.path.text, model_path))
        return;
    const rq_path whole = rq_path_format("%.*s.gguf", rq_gguf_stem_length(model_name), model_name);
    const bool own = strcasecmp(name, rq_drafter_path(whole.text, kind).text) == 0;
    c.other_release =
        !own && rq_names_disagree(model_path, rq_model_is_after_preview(s->model), c.path.text);
    const bool marks_differ =
        rq_date_of_file(name) != rq_date_of_file(model_name) ||
        rq_name_matches("*vision*", name) != rq_name_matches("*vision*", model_name);
    /* The worst first. DSpark drafts further than MTP. */
    const bool drawbacks[] = {c.other_release,           !own,         s->above,
                              kind != RQ_DRAFTER_DSPARK, marks_differ, s->in_subfolder};
    for (size_t i = 0; i < RQ_COUNT(drawbacks); i++)
        c.rank = 2 * c.rank + drawbacks[i];
    struct stat info;
    c.size = stat(c.path.text, &info) == 0 ? (uint64_t)info.st_size : 0;
    rq_buffer_append(s->found, &c, sizeof c);
}

static void search_folder(search s, const char *folder)
{
    rq_buffer names;
    rq_folder_list(&names, folder, "*", NULL);
    for (size_t at = 0; at < names.size; at += strlen(names.data + at) + 1) {
        const char *name = names.data + at;
        consider(&s, folder, name);
        if (!s.in_subfolder && (strcasecmp(name, "dspark") == 0 || strcasecmp(name, "mtp") == 0)) {
            search inner = s;
            inner.in_subfolder = true;
            search_folder(inner, rq_path_format("%s/%s", folder, name).text);
        }
    }
    rq_buffer_free(&names);
}

/* Of equals, the smallest: a drafter's precision matters less than the memory that it takes. */
static int compare_candidates(const void *left, const void *right)
{
    const rq_drafter_candidate *a = left;
    const rq_drafter_candidate *b = right;
    if (a->rank != b->rank)
        return a->rank - b->rank;
    return a->size != b->size ? (a->size < b->size ? -1 : 1) : strcmp(a->path.text, b->path.text);
}

size_t rq_list_drafters(rq_buffer *out, const rq_model *model, rq_drafter_kind wanted)
{
    *out = (rq_buffer){0};
    const rq_path folder = rq_path_parent(model->path.text);
    const bool dotted = rq_name_matches(".", rq_base_name(folder.text)) ||
                        rq_name_matches("..", rq_base_name(folder.text));
    const rq_path above =
        dotted ? rq_path_format("%s/..", folder.text) : rq_path_parent(folder.text);
    search_folder((search){out, model, wanted, .above = false}, folder.text);
    search_folder((search){out, model, wanted, .above = true}, above.text);
    const size_t count = out->size / sizeof(rq_drafter_candidate);
    if (count)
        qsort(out->data, count, sizeof(rq_drafter_candidate), compare_candidates);
    return count;
}

static rq_status refuse_release(const char *path, rq_error *err)
{
    return rq_fail(err, RQ_ERR_UNSUPPORTED,
                   "by its name, %s is for another model or release; if it is not, pass it to "
                   "--draft",
                   path);
}

/* Takes the best file that suits the model. If none does, the best one's failure is reported,
 * unless it is simply another model's drafter in the folder above. */
static rq_status attach_nearby(rq_model *model, rq_drafter_kind wanted, rq_error *err)
{
    rq_buffer list;
    const size_t count = rq_list_drafters(&list, model, wanted);
    rq_status first = RQ_OK;
    for (size_t i = 0; i < count && !model->drafter; i++) {
        const rq_drafter_candidate *c = (const rq_drafter_candidate *)list.data + i;
        rq_error why;
        const rq_status status = c->other_release ? refuse_release(c->path.text, &why)
                                                  : attach(model, c->path.text, wanted, &why);
        if (status != RQ_OK && first == RQ_OK && (c->beside || status != RQ_ERR_UNSUPPORTED)) {
            first = status;
            rq_error_set(err, status, "%s", why.message);
        }
    }
    rq_buffer_free(&list);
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
    return model->memory.data ? RQ_OK : attach_nearby(model, wanted, err);
}

const char *rq_model_drafter_path(const rq_model *model)
{
    return model->drafter->path.text;
}
