/* Runs a text through a model one layer at a time, and shows the input of every matrix.
 *
 * Only one layer is on the device at a time, and each is read once for the whole text, so the model
 * may be larger than the GPU or the host's memory. What the tokens carry from layer to
 * layer waits on the host.
 */
#ifndef RQ_CONVERT_CALIBRATE_OBSERVE_H
#define RQ_CONVERT_CALIBRATE_OBSERVE_H

#include "convert/calibrate/lone_layer.h"
#include "model/contents.h"
#include "model/memory/plan.h"

/* The layer with which a weight's input is shown. */
int rq_weight_stage(const rq_weight *weight, const rq_config *config);

/* Some tokens' rows at one site. */
typedef struct {
    int layer;
    rq_site site;
    const float *values; /* [rows][width] */
    int rows, width;
    const int32_t *picks;      /* [rows][experts_used], from RQ_SITE_EXPERT_INPUT on */
    const float *pick_weights; /* the same */
} rq_sighting;

typedef struct {
    void (*see)(void *user, const rq_sighting *sighting);
    /* Before and after all the tokens pass a layer. Either may be NULL. */
    rq_status (*begin_layer)(void *user, int layer, rq_error *err);
    rq_status (*end_layer)(void *user, int layer, rq_error *err);
    void *user;
} rq_watcher;

typedef struct {
    const int32_t *tokens;
    int count;
    int chunk; /* the text is cut into sequences of this many tokens */
    rq_plan_request device;
} rq_corpus;

/* The most tokens that one call of rq_observe should take: whole chunks that carry 4 GiB. */
int rq_observe_capacity(const rq_model *model, int chunk);
/* `carried` has rq_carried_bytes for the corpus. It enters `first_layer`, unless that is 0, and
 * holds what each layer hands on when it ends. */
rq_status rq_observe(float *carried, int first_layer, const rq_model *model,
                     const rq_corpus *corpus, const rq_watcher *watcher, rq_progress progress,
                     rq_error *err);

#endif
