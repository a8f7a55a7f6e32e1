#include "cli/revision.h"

#include "cli/terminal.h"

const rq_chat_format *cli_chat_format(const rq_chat_format *given, const rq_model *model)
{
    if (given)
        return given;
    if (rq_model_revision_hint(model))
        cli_notice("guessing the chat revision %s, as the model states none and %s; "
                   "--chat-revision sets it",
                   rq_model_chat_format(model)->name, rq_model_revision_hint(model));
    return rq_model_chat_format(model);
}
