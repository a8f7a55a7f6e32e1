/* From what the user asks of speculation to a model with its drafter, and a plan that holds both.
 */
#ifndef RQ_ENGINE_DRAFT_DRAFT_OPTIONS_H
#define RQ_ENGINE_DRAFT_DRAFT_OPTIONS_H

#include "engine/request.h"
#include "model/memory/plan.h"
#include "model/model.h"

typedef struct {
    rq_draft_mode mode;
    /* For RQ_DRAFT_MODEL. With neither, it is whichever came with the model. */
    rq_drafter_kind kind;
    const char *path;
} rq_draft_options;

/* `text` is a value of --draft, which `out` may point to; NULL is "auto". */
rq_status rq_draft_parse(rq_draft_options *out, const char *text, rq_error *err);

/* `plan` was made from `request` for the model alone. Gives the model its drafter, if one is
 * wanted, and plans again on the same device. Where RQ_DRAFT_MODEL would fail, RQ_DRAFT_AUTO leaves
 * the drafter out and says why in `left_out`, which may be NULL; its status is otherwise RQ_OK. */
rq_status rq_draft_plan(rq_plan *plan, rq_error *left_out, rq_model *model,
                        const rq_plan_request *request, const rq_draft_options *options,
                        rq_error *err);

#endif
