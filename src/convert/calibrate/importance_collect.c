/* Measuring an importance matrix on a text. The text passes the model in parts that fit in memory,
 * and after a layer the work so far may be saved: the sums, what the part carries, and a bookmark.
 */
#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "convert/calibrate/importance.h"
#include "convert/quantise/linear.h"
#include "convert/resume.h"

typedef struct {
    uint64_t fingerprint;
    int32_t first_token, layers_passed; /* of the part in hand */
} corpus_place;

typedef struct {
    rq_importance *importance;
    const rq_model *model;
    const rq_corpus *corpus;
    const char *state_path;
    rq_progress progress;
    corpus_place place;
    float *carried;
    size_t carried_bytes;
    double next_save;
} collector;

RQ_VECTORISED static void add_row(const rq_importance_entry *entry, int part, const float *row,
                                  int cols)
{
    float *sums = entry->sums + (size_t)part * cols;
    for (int i = 0; i < cols; i += RQ_LANES) {
        float squares[RQ_LANES];
        for (int j = 0; j < RQ_LANES; j++)
            squares[j] = row[i + j] * row[i + j];
        rq_add_scaled(sums + i, 1, squares, RQ_LANES);
    }
    entry->counts[part]++;
}

/* The output groups are pooled: llama.cpp's quantiser takes only one vector for that matrix. */
static void add_sighting(const rq_importance_entry *entry, const rq_weight *weight,
                         const rq_sighting *seen, int picks)
{
    const int cols = weight->tensor->cols;
    const int inputs = seen->width / cols;
    const bool routed = rq_is_routed(weight->role);
    for (int row = 0; row < seen->rows; row++)
        for (int i = 0; i < (routed ? picks : inputs); i++)
            add_row(entry, routed ? seen->picks[row * picks + i] : 0,
                    seen->values + (size_t)row * seen->width + i % inputs * cols, cols);
}

static void see(void *user, const rq_sighting *seen)
{
    const collector *c = user;
    const rq_config *config = &c->model->config;
    for (int i = 0; i < c->model->weights.count; i++) {
        const rq_weight *weight = &c->model->weights.items[i];
        if (rq_weight_stage(weight, config) == seen->layer &&
            rq_roles[weight->role].input == seen->site)
            add_sighting(&c->importance->entries[i], weight, seen, config->shape.experts_used);
    }
}

typedef struct {
    void *data;
    size_t size;
} piece;

/* The pieces of the saved state, in order; false past the last. */
static bool find_piece(piece *out, collector *c, int index)
{
    const int weights = c->model->weights.count;
    if (index < weights)
        *out =
            (piece){c->importance->entries[index].sums, rq_importance_bytes(c->importance, index)};
    else if (index == weights)
        *out = (piece){c->carried, c->carried_bytes};
    else
        *out = (piece){&c->place, sizeof c->place};
    return index < weights + 2;
}

static rq_status save(collector *c)
{
    rq_output file;
    rq_status status = rq_output_open(&file, c->state_path, false, NULL);
    uint64_t size = 0;
    piece p;
    for (int i = 0; status == RQ_OK && find_piece(&p, c, i); i++, size += p.size)
        status = rq_output_write(&file, size, p.data, p.size, NULL);
    if (status == RQ_OK)
        status = rq_output_commit(&file, size, NULL);
    rq_output_close(&file, false);
    return status;
}

/* Does nothing unless the file is whole, and of this model and text. */
static bool restore(collector *c)
{
    rq_mapping file;
    piece p;
    size_t size = 0;
    for (int i = 0; find_piece(&p, c, i); i++)
        size += p.size;
    corpus_place saved = {0};
    if (rq_file_map(&file, c->state_path, NULL) == RQ_OK && file.size == size)
        memcpy(&saved, file.data + size - sizeof saved, sizeof saved);
    const bool ours = saved.fingerprint == c->place.fingerprint && saved.first_token >= 0 &&
                      saved.layers_passed > 0;
    size = 0;
    for (int i = 0; ours && find_piece(&p, c, i); i++, size += p.size)
        if (p.size)
            memcpy(p.data, file.data + size, p.size);
    rq_file_unmap(&file);
    return ours;
}

/* The result may still fit on a disk that has no room for the state, so that is no failure. */
static rq_status end_layer(void *user, int layer, rq_error *err)
{
    (void)err;
    collector *c = user;
    const double now = rq_seconds();
    c->place.layers_passed = layer + 1;
    if (now >= c->next_save)
        c->next_save = save(c) == RQ_OK ? rq_next_save(now) : INFINITY;
    return RQ_OK;
}

/* Shows one part's progress as a share of the whole text's. */
static void report_part(void *user, uint64_t done, uint64_t total)
{
    (void)total;
    const collector *c = user;
    const uint64_t layers = (uint64_t)c->model->config.layers;
    if (c->progress.report)
        c->progress.report(c->progress.user, layers * c->place.first_token + done,
                           layers * c->corpus->count);
}

static rq_status pass_parts(collector *c, int capacity, rq_error *err)
{
    const rq_watcher watcher = {.see = see, .end_layer = end_layer, .user = c};
    rq_corpus part = *c->corpus;
    for (corpus_place *at = &c->place; at->first_token < c->corpus->count;
         at->first_token += part.count, at->layers_passed = 0) {
        part.tokens = c->corpus->tokens + at->first_token;
        part.count = RQ_MIN(capacity, c->corpus->count - at->first_token);
        RQ_TRY(rq_observe(c->carried, at->layers_passed, c->model, &part, &watcher,
                          (rq_progress){report_part, c}, err));
    }
    return RQ_OK;
}

rq_status rq_importance_collect(rq_importance *out, bool *resumed, const rq_model *model,
                                const rq_corpus *corpus, const char *state_path,
                                rq_progress progress, rq_error *err)
{
    const rq_weights *weights = &model->weights;
    RQ_TRY(rq_importance_start(out, weights, err));
    out->chunk_size = corpus->chunk;
    out->chunks = RQ_CEIL_DIV(corpus->count, corpus->chunk);
    for (int i = 0; i < weights->count; i++)
        if (rq_roles[weights->items[i].role].input != RQ_SITE_NONE)
            RQ_TRY(rq_importance_add_entry(out, i, weights->items[i].count, err));

    const int capacity = RQ_MIN(rq_observe_capacity(model, corpus->chunk), corpus->count);
    collector c = {out,
                   model,
                   corpus,
                   state_path,
                   progress,
                   .place.fingerprint = rq_fingerprint(model, corpus) | 1,
                   .carried_bytes = rq_carried_bytes(&model->network, capacity)};
    c.carried = calloc(1, c.carried_bytes);
    if (!c.carried)
        return rq_fail_memory(err);
    *resumed = restore(&c);
    const rq_status status = pass_parts(&c, capacity, err);
    free(c.carried);
    return status;
}
