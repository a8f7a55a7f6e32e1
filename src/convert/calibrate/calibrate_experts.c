/* Calibrating one routed expert.
 *
 * Its gate and up matrices are rounded against the rows that chose it, each counting as much as its
 * routing weight. The down matrix then sees the hidden values that those rounded matrices really
 * give, and is corrected toward the output that the exact ones would have led to.
 */
#include "convert/calibrate/calibrate_experts.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/parallel.h"
#include "convert/quantise/linear.h"

enum { GATE, UP, DOWN };
enum {
    SPAN = RQ_FEEDBACK_SPAN,
    BATCH = 256,
    /* An expert takes at most this many rows, spread over the text; more add little but time. */
    MAX_ROWS = 8192,
};

typedef struct {
    rq_writer *writer;
    const rq_expert_traffic *traffic;
    int expert, worker, width, hidden_width;
    int *picks; /* [count] its places in the traffic's picks */
    int count;
    rq_covariance inputs, hidden;

    float *x;               /* [BATCH][width] */
    float *exact, *rounded; /* [BATCH][hidden_width] */
    float *ups;             /* the same */
    float *slice;           /* [RQ_SLICE_ROWS][width] decoded weights */
    float *stored;          /* the same rows, as the target has them */
    float *drift;           /* [hidden_width][SPAN] */
    float *scratch;         /* [SPAN][SPAN] */
} expert;

static void list_picks(expert *e)
{
    const rq_expert_traffic *t = e->traffic;
    int all = 0;
    for (int i = 0; i < t->rows * t->picks_a_row; i++)
        if (t->picks[i] == e->expert && all < t->rows)
            e->picks[all++] = i;
    e->count = RQ_MIN(all, MAX_ROWS);
    for (int i = 0; i < e->count; i++)
        e->picks[i] = e->picks[(int64_t)i * all / e->count];
}

static float pick_weight(const expert *e, int index)
{
    return e->traffic->pick_weights[e->picks[index]];
}

static void gather(expert *e, int first, int rows, bool weighted)
{
    for (int r = 0; r < rows; r++) {
        const size_t token = (size_t)(e->picks[first + r] / e->traffic->picks_a_row);
        const float scale = weighted ? pick_weight(e, first + r) : 1;
        for (int i = 0; i < e->width; i++)
            e->x[(size_t)r * e->width + i] = scale * e->traffic->inputs[token * e->width + i];
    }
}

static void add_rows(rq_covariance *covariance, const float *x, int rows)
{
    for (int first = 0; first < covariance->cols; first += RQ_COVARIANCE_STRIP)
        rq_covariance_add_strip(covariance, first, x, (size_t)covariance->cols, rows);
    covariance->rows += rows;
}

/* out = x times the gate or up matrix: the source's, or the one in the target. */
static rq_status project(float *out, const expert *e, int role, bool rounded, int rows,
                         rq_error *err)
{
    const int index = e->traffic->first_weight + role;
    const rq_weight *weight = &e->writer->weights->items[index];
    const rq_tensor stored = {e->writer->types[index], RQ_SLICE_ROWS, e->width,
                              .data = (const uint8_t *)e->stored};
    memset(out, 0, (size_t)rows * e->hidden_width * sizeof *out);
    for (int first = 0; first < e->hidden_width; first += RQ_SLICE_ROWS) {
        const uint64_t before = (uint64_t)e->expert * e->hidden_width + first;
        if (rounded)
            RQ_TRY(rq_target_read(e->stored, e->writer->target, index,
                                  before * rq_tensor_row_bytes(&stored), rq_tensor_bytes(&stored),
                                  err));
        for (int r = 0; r < RQ_SLICE_ROWS; r++)
            rq_tensor_row(e->slice + (size_t)r * e->width,
                          rounded ? &stored : rq_weight_matrix(weight, e->expert),
                          rounded ? r : first + r);
        rq_add_product(out + first, e->hidden_width, (rq_strided){e->x, e->width, 1},
                       (rq_strided){e->slice, 1, e->width}, rows, RQ_SLICE_ROWS, e->width);
    }
    return RQ_OK;
}

static rq_status make_hidden(float *out, const expert *e, bool rounded, int first, int rows,
                             rq_error *err)
{
    const float limit = e->traffic->swiglu_limit;
    RQ_TRY(project(out, e, GATE, rounded, rows, err));
    RQ_TRY(project(e->ups, e, UP, rounded, rows, err));
    for (int r = 0; r < rows; r++) {
        const float weight = pick_weight(e, first + r);
        for (int i = r * e->hidden_width; i < (r + 1) * e->hidden_width; i++) {
            const float gate = RQ_MIN(out[i], limit);
            out[i] = weight * gate / (1 + expf(-gate)) * RQ_MAX(RQ_MIN(e->ups[i], limit), -limit);
        }
    }
    return RQ_OK;
}

static rq_status study_hidden(expert *e, int first, int rows, rq_error *err)
{
    const int width = e->hidden_width;
    gather(e, first, rows, false);
    RQ_TRY(make_hidden(e->exact, e, false, first, rows, err));
    RQ_TRY(make_hidden(e->rounded, e, true, first, rows, err));
    add_rows(&e->hidden, e->rounded, rows);
    rq_add_scaled(e->exact, -1, e->rounded, rows * width);
    for (int col = 0; col < width; col += SPAN) {
        const int span = RQ_MIN(SPAN, width - col);
        rq_add_product(e->drift + (size_t)col * SPAN, SPAN, (rq_strided){e->exact + col, 1, width},
                       (rq_strided){e->rounded + col, width, 1}, span, span, rows);
    }
    return RQ_OK;
}

static rq_status write_role(const expert *e, int role, rq_guidance guidance, rq_error *err)
{
    return rq_writer_matrix(e->writer, e->worker, e->traffic->first_weight + role, e->expert,
                            guidance, err);
}

static rq_status calibrate(expert *e, rq_error *err)
{
    RQ_TRY(rq_covariance_open(&e->inputs, e->width, err));
    RQ_TRY(rq_covariance_open(&e->hidden, e->hidden_width, err));
    list_picks(e);
    for (int first = 0; first < e->count; first += BATCH) {
        const int rows = RQ_MIN(BATCH, e->count - first);
        gather(e, first, rows, true);
        add_rows(&e->inputs, e->x, rows);
    }
    rq_covariance_borrow(&e->inputs, e->traffic->layer);
    const rq_guidance guidance = rq_covariance_guide(&e->inputs, NULL, NULL);
    RQ_TRY(write_role(e, GATE, guidance, err));
    RQ_TRY(write_role(e, UP, guidance, err));

    if (!rq_is_guided(e->writer, e->traffic->first_weight + DOWN))
        return write_role(e, DOWN, (rq_guidance){0}, err);
    for (int first = 0; first < e->count; first += BATCH)
        RQ_TRY(study_hidden(e, first, RQ_MIN(BATCH, e->count - first), err));
    return write_role(e, DOWN, rq_covariance_guide(&e->hidden, e->drift, e->scratch), err);
}

/* One allocation, which starts at e->x. */
static bool allocate(expert *e)
{
    const size_t width = (size_t)e->width;
    const size_t hidden = (size_t)e->hidden_width;
    const struct {
        float **place;
        size_t count;
    } parts[] = {
        {&e->x, BATCH * width},
        {&e->exact, BATCH * hidden},
        {&e->rounded, BATCH * hidden},
        {&e->ups, BATCH * hidden},
        {&e->slice, RQ_SLICE_ROWS * width},
        {&e->stored, RQ_SLICE_ROWS * width},
        {&e->drift, hidden * SPAN},
        {&e->scratch, (size_t)SPAN * SPAN},
    };
    size_t total = 0;
    for (size_t i = 0; i < RQ_COUNT(parts); i++)
        total += parts[i].count;
    float *next = calloc(total, sizeof *next);
    for (size_t i = 0; next && i < RQ_COUNT(parts); next += parts[i++].count)
        *parts[i].place = next;
    e->picks = malloc(e->traffic->rows * sizeof *e->picks);
    return e->x && e->picks;
}

static rq_status run_expert(void *context, size_t item, int worker, rq_error *err)
{
    expert e = *(const expert *)context;
    e.expert = (int)item;
    e.worker = worker;
    const rq_status status = allocate(&e) ? calibrate(&e, err) : rq_fail_memory(err);
    rq_covariance_free(&e.inputs);
    rq_covariance_free(&e.hidden);
    free(e.picks);
    free(e.x);
    return status;
}

rq_status rq_calibrate_experts(rq_writer *writer, const rq_expert_traffic *traffic, rq_error *err)
{
    const rq_weight *gate = &writer->weights->items[traffic->first_weight];
    expert common = {.writer = writer,
                     .traffic = traffic,
                     .width = gate->tensor->cols,
                     .hidden_width = gate->tensor->rows};
    return rq_parallel_for(writer->pool, (size_t)gate->count, run_expert, &common, (rq_progress){0},
                           err);
}
