#include "model/load/sampling.h"

#include <math.h>

#include "model/contents.h"

enum { TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, PRESENCE, FREQUENCY };

/* llama.cpp defines the first five GGUF keys, and Ollama the last two. */
static const struct {
    const char *json, *gguf;
    double neutral, least, most;
} SETTINGS[RQ_SAMPLING_SETTINGS] = {
    [TEMPERATURE] = {"temperature", "general.sampling.temp", 1, 0, 100},
    [TOP_K] = {"top_k", "general.sampling.top_k", 0, -1, INT32_MAX}, /* -1 and 0 keep all */
    [TOP_P] = {"top_p", "general.sampling.top_p", 1, 0, 1},
    [MIN_P] = {"min_p", "general.sampling.min_p", 0, 0, 1},
    [REPETITION] = {"repetition_penalty", "general.sampling.penalty_repeat", 1, 0.01, 100},
    [PRESENCE] = {"presence_penalty", "general.sampling.penalty_present", 0, -100, 100},
    [FREQUENCY] = {"frequency_penalty", "general.sampling.penalty_freq", 0, -100, 100},
};

/* `value` is NaN if the file holds no number there. */
static rq_status state(rq_stated_sampling *out, int setting, double value, const char *key,
                       const char *path, rq_error *err)
{
    const double least = SETTINGS[setting].least;
    const double most = SETTINGS[setting].most;
    const bool whole = setting == TOP_K;
    if (!(value >= least && value <= most) || (whole && value != floor(value)))
        return rq_fail(err, RQ_ERR_FORMAT,
                       "%s: %s must be a %snumber from %.10g to %.10g; correct or remove it", path,
                       key, whole ? "whole " : "", least, most);
    out->stated[setting] = true;
    out->values[setting] = whole ? fmax(value, 0) : value;
    return RQ_OK;
}

static rq_status read_json(rq_stated_sampling *out, const json_object *json, const char *path,
                           rq_error *err)
{
    for (int i = 0; i < RQ_SAMPLING_SETTINGS; i++) {
        const json_object *member = rq_json_get(json, SETTINGS[i].json);
        double value = 0;
        if (member)
            RQ_TRY(state(out, i, rq_json_to_number(&value, member) ? value : NAN, SETTINGS[i].json,
                         path, err));
    }
    const json_object *do_sample = rq_json_get(json, "do_sample");
    bool samples = true;
    if (do_sample && !rq_json_to_bool(&samples, do_sample))
        return rq_fail(err, RQ_ERR_FORMAT, "%s: do_sample must be true or false", path);
    return samples ? RQ_OK : state(out, TEMPERATURE, 0, "do_sample", path, err);
}

rq_status rq_sampling_from_checkpoint(rq_stated_sampling *out, const char *folder, rq_error *err)
{
    *out = (rq_stated_sampling){0};
    const rq_path path = rq_path_format("%s/" RQ_GENERATION_CONFIG, folder);
    if (!rq_is_file(path.text))
        return RQ_OK;
    json_object *json = NULL;
    RQ_TRY(rq_json_read(&json, path.text, err));
    const rq_status status = read_json(out, json, path.text, err);
    json_object_put(json);
    return status;
}

rq_status rq_sampling_from_gguf(rq_stated_sampling *out, const rq_gguf *gguf, const char *path,
                                rq_error *err)
{
    *out = (rq_stated_sampling){0};
    for (int i = 0; i < RQ_SAMPLING_SETTINGS; i++) {
        const rq_gguf_key *key = rq_gguf_find(gguf, SETTINGS[i].gguf);
        double value = 0;
        if (key)
            RQ_TRY(state(out, i, rq_gguf_number(&value, key, 0) ? value : NAN, SETTINGS[i].gguf,
                         path, err));
    }
    return RQ_OK;
}

void rq_sampling_to_gguf(rq_gguf_header *header, const rq_stated_sampling *sampling)
{
    for (int i = 0; i < RQ_SAMPLING_SETTINGS; i++)
        if (sampling->stated[i])
            rq_gguf_put_number(header, SETTINGS[i].gguf, i == TOP_K ? RQ_GGUF_I32 : RQ_GGUF_F32,
                               sampling->values[i]);
}

rq_sampling_defaults rq_model_sampling(const rq_model *model)
{
    double values[RQ_SAMPLING_SETTINGS];
    for (int i = 0; i < RQ_SAMPLING_SETTINGS; i++)
        values[i] = model->sampling.stated[i] ? model->sampling.values[i] : SETTINGS[i].neutral;
    return (rq_sampling_defaults){.temperature = (float)values[TEMPERATURE],
                                  .top_k = (int)values[TOP_K],
                                  .top_p = (float)values[TOP_P],
                                  .min_p = (float)values[MIN_P],
                                  .repetition_penalty = (float)values[REPETITION],
                                  .presence_penalty = (float)values[PRESENCE],
                                  .frequency_penalty = (float)values[FREQUENCY]};
}
