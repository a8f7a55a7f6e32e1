#include "backend/offload/split.h"

#include <math.h>
#include <string.h>

/* What follows the last fetched byte: the GPU's products with all the layer's experts. */
static const double GPU_LATENCY = 20e-6;

/* A further row costs the CPU this part of the first. Past FEW_ROWS its matrix kernels take over.
 */
static const double ROW_COST = 0.45, LATER_ROW_COST = 0.15;
enum { FEW_ROWS = 12 };

/* A rate is the mean of about so many samples, and none counts as further off than this factor: the
 * process may have been suspended. */
enum { REMEMBERED_SAMPLES = 16 };
static const double MOST_SURPRISE = 3;
static const double UNUSED_GAIN = 0.998;

rq_way_rates rq_usual_way_rates(void)
{
    return (rq_way_rates){
        .seconds = {
            [RQ_WAY_CPU] = 1 / 70e9, [RQ_WAY_FETCHED] = 1 / 35e9, [RQ_WAY_STAGED] = 1 / 45e9}};
}

void rq_way_rates_learn(rq_way_rates *rates, rq_expert_way way, double work, double seconds)
{
    double *rate = &rates->seconds[way];
    if (work == 0) {
        *rate = fmax(*rate * UNUSED_GAIN, fmin(*rate, rq_usual_way_rates().seconds[way]));
        return;
    }
    const double seen = fmin(fmax(seconds / work, *rate / MOST_SURPRISE), *rate * MOST_SURPRISE);
    rates->samples[way] = RQ_MIN(rates->samples[way] + 1, REMEMBERED_SAMPLES - 1);
    *rate += (seen - *rate) / (rates->samples[way] + 1);
}

static double cpu_work(const rq_split_terms *terms, int rows)
{
    const int few = RQ_MIN(rows, FEW_ROWS);
    return (double)terms->expert_bytes * (1 + ROW_COST * (few - 1) + LATER_ROW_COST * (rows - few));
}

/* Copying is the CPU's work too, and what it has copied still has to cross. */
static double duration(const double *work, const rq_way_rates *rates)
{
    const double *seconds = rates->seconds, crossing = work[RQ_WAY_FETCHED] + work[RQ_WAY_STAGED];
    return fmax(work[RQ_WAY_CPU] * seconds[RQ_WAY_CPU] +
                    work[RQ_WAY_STAGED] * seconds[RQ_WAY_STAGED],
                crossing > 0 ? crossing * seconds[RQ_WAY_FETCHED] + GPU_LATENCY : 0);
}

/* Lists the picked experts, those with more rows first, and returns how many there are. */
static int sort_by_rows(int16_t *picked, int *rows, const int32_t *picks, int count)
{
    int found = 0;
    for (int i = 0; i < count; i++)
        if (picks[i] >= 0 && rows[picks[i]]++ == 0)
            picked[found++] = (int16_t)picks[i];
    for (int i = 1; i < found; i++) {
        const int16_t expert = picked[i];
        int place = i;
        for (; place && rows[picked[place - 1]] < rows[expert]; place--)
            picked[place] = picked[place - 1];
        picked[place] = expert;
    }
    return found;
}

/* Has the expert cross that way, if the layer then ends sooner. */
static bool try_crossing(rq_pick_split *split, rq_expert_way way, int rows,
                         const rq_split_terms *terms, const rq_way_rates *rates)
{
    double work[RQ_WAY_COUNT];
    memcpy(work, split->work, sizeof work);
    work[RQ_WAY_CPU] = split->cpu_picks > rows ? work[RQ_WAY_CPU] - cpu_work(terms, rows) : 0;
    work[way] += (double)terms->expert_bytes;
    if (!terms->cpu_rests && duration(work, rates) >= duration(split->work, rates))
        return false;
    memcpy(split->work, work, sizeof work);
    split->cpu_picks -= rows;
    return true;
}

void rq_split_picks(rq_pick_split *out, int32_t *picks, int count, const rq_split_terms *terms,
                    const rq_way_rates *rates)
{
    int16_t picked[RQ_MAX_EXPERTS];
    int rows[RQ_MAX_EXPERTS] = {0};
    const int found = sort_by_rows(picked, rows, picks, count);
    out->count = out->cpu_picks = 0;
    memset(out->work, 0, sizeof out->work);
    for (int i = 0; i < found; i++) {
        out->work[RQ_WAY_CPU] += cpu_work(terms, rows[picked[i]]);
        out->cpu_picks += rows[picked[i]];
    }

    /* Those that cost the CPU nothing are tried first. */
    for (rq_expert_way way = RQ_WAY_FETCHED;
         way <= (terms->can_stage ? RQ_WAY_STAGED : RQ_WAY_FETCHED); way++)
        for (int i = 0; i < found; i++) {
            const int16_t slot = terms->map->slot_of[picked[i]];
            if ((slot < terms->fetchable_end) == (way == RQ_WAY_FETCHED) &&
                try_crossing(out, way, rows[picked[i]], terms, rates)) {
                out->slots[out->count++] = slot;
                rows[picked[i]] = 0;
            }
        }
    for (int i = 0; i < count; i++)
        picks[i] = picks[i] >= 0 && rows[picks[i]] ? picks[i] : -1;
}
