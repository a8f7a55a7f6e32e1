#include "model/load/revision.h"

#include <string.h>

#include "base/os.h"
#include "model/contents.h"

#define STATED_KEY "rorqual.chat_revision"
#define GUESSED_KEY "rorqual.chat_revision_guess"

enum { DSPARK_STAGES = 3, FLASH_DATE = 731, PRO_DATE = 813 };

/* The next two give NULL if the files do not say. */
static const rq_chat_format *from_key(const rq_model *model, const char *key)
{
    char text[16];
    if (!rq_gguf_text(text, sizeof text, &model->gguf, key))
        return NULL;
    const rq_chat_format *format = &RQ_CHAT_0731; /* a name that we do not know is no preview's */
    rq_chat_format_find(&format, text, NULL);
    return format;
}

/* The chat encoder that comes with a checkpoint has a table of efforts from 0731 on. */
static const rq_chat_format *from_encoder(const rq_model *model)
{
    const rq_path path = rq_path_format("%s/encoding/encoding_dsv4.py", model->path.text);
    rq_buffer encoder;
    if (!rq_is_file(path.text) || rq_file_read_text(&encoder, path.text, NULL) != RQ_OK)
        return NULL;
    const bool later = strstr(encoder.data, "REASONING_EFFORT_PROMPTS") != NULL;
    rq_buffer_free(&encoder);
    return later ? &RQ_CHAT_0731 : &RQ_CHAT_PREVIEW;
}

static bool is_release_date(int date)
{
    return date == FLASH_DATE || date == PRO_DATE;
}

static bool has_dated_name(const rq_model *model)
{
    return is_release_date(rq_date_of_title(model->name)) ||
           (!model->json && is_release_date(rq_date_of_path(model->path.text)));
}

/* Later releases list a ratio for each DSpark stage. So does the preview with DSpark added, which
 * says so in its name. */
static bool has_dspark_ratios(const rq_model *model)
{
    const rq_gguf_key *key =
        rq_gguf_find(&model->gguf, RQ_GGUF_ARCHITECTURE ".attention.compress_ratios");
    const size_t ratios =
        key ? key->count : rq_json_length(rq_json_get(model->json, "compress_ratios"));
    const rq_path names =
        rq_path_format("%s %s", model->name, model->json ? "" : rq_base_name(model->path.text));
    return ratios == (size_t)model->config.layers + DSPARK_STAGES &&
           !rq_name_matches("*[-_ ]dspark*", names.text);
}

static void settle(rq_model *model, const rq_chat_format *revision, const char *hint)
{
    model->revision = revision;
    model->revision_hint = hint;
}

void rq_find_revision(rq_model *model)
{
    const rq_chat_format *stated = model->json ? from_encoder(model) : from_key(model, STATED_KEY);
    if (model->config.architecture == RQ_ARCH_V41)
        settle(model, &RQ_CHAT_V41, NULL);
    else if (stated)
        settle(model, stated, NULL);
    else if (has_dated_name(model))
        settle(model, &RQ_CHAT_0731, "its name has a later release's date");
    else if (has_dspark_ratios(model))
        settle(model, &RQ_CHAT_0731, "its settings count DSpark's stages");
    else if (from_key(model, GUESSED_KEY) == &RQ_CHAT_0731)
        settle(model, &RQ_CHAT_0731, "it was converted from what looked like a later release");
    else
        settle(model, &RQ_CHAT_PREVIEW, "nothing points to a later release");
}

bool rq_model_is_after_preview(const rq_model *model)
{
    return model->revision != &RQ_CHAT_PREVIEW;
}

void rq_revision_to_gguf(rq_gguf_header *header, const rq_model *model, const rq_chat_format *given)
{
    rq_gguf_put_text(header, given || !model->revision_hint ? STATED_KEY : GUESSED_KEY,
                     (given ? given : model->revision)->name);
}

const rq_chat_format *rq_model_chat_format(const rq_model *model)
{
    return model->revision;
}

const char *rq_model_revision_hint(const rq_model *model)
{
    return model->revision_hint;
}
