#include "engine/draft/forecast.h"

static const float FIRST_HIT_RATE = 0.7F;
/* What a first estimate counts for, in trials. */
static const float FIRST_WEIGHT = 3;
/* A sequence's tallies fade with each of its tokens, so that after a pause a few trials decide.
 * The drafter's fade with each trial. */
static const float KEPT_A_TOKEN = 0.97F, KEPT_A_TRIAL = 0.98F;
static const float LEAST_WEIGHT = 0.5F;

static float rate_of(rq_tally tally)
{
    return tally.hits / tally.trials;
}

static rq_tally first_estimate(float rate)
{
    return (rq_tally){FIRST_WEIGHT * rate, FIRST_WEIGHT};
}

static void fade(rq_tally *tally, float kept)
{
    if (tally->trials > LEAST_WEIGHT)
        *tally = (rq_tally){kept * tally->hits, kept * tally->trials};
}

static void count_trial(rq_tally *tally, float kept, bool hit)
{
    fade(tally, kept);
    tally->hits += hit;
    tally->trials++;
}

/* NaN gets the lowest. */
static int grade_of(rq_guess guess)
{
    return (int)fminf(fmaxf(guess.confidence * RQ_CONFIDENCE_GRADES, 0), RQ_CONFIDENCE_GRADES - 1);
}

void rq_track_record_init(rq_track_record *record)
{
    for (int i = 0; i < RQ_MAX_DRAFT; i++)
        record->by_place[i] = first_estimate(FIRST_HIT_RATE);
    for (int i = 0; i < RQ_CONFIDENCE_GRADES; i++)
        record->by_confidence[i] = first_estimate((i + 0.5F) / RQ_CONFIDENCE_GRADES);
}

void rq_forecast_review(rq_forecast *forecast, rq_track_record *record, const int32_t *tokens,
                        int count)
{
    rq_forecast *f = forecast;
    for (int i = 0; i < RQ_MAX_DRAFT; i++) {
        if (!f->length)
            f->by_place[i] = first_estimate(rate_of(record->by_place[i]));
        for (int token = f->length; f->length && token < count; token++)
            fade(&f->by_place[i], KEPT_A_TOKEN);
    }
    f->length = count;
    while (f->reviewed < f->count && f->position + f->reviewed < count) {
        const int place = f->reviewed++;
        const bool hit = f->guesses[place].token == tokens[f->position + place];
        count_trial(&f->by_place[place], 1, hit);
        count_trial(&record->by_place[place], KEPT_A_TRIAL, hit);
        count_trial(&record->by_confidence[grade_of(f->guesses[place])], KEPT_A_TRIAL, hit);
        if (!hit)
            f->count = 0;
    }
}

void rq_forecast_begin(rq_forecast *forecast, int position)
{
    forecast->position = position;
    forecast->count = forecast->reviewed = 0;
}

void rq_forecast_propose(rq_proposal *out, const rq_forecast *forecast,
                         const rq_track_record *record, int position, int count)
{
    const int made = forecast->position == position ? forecast->count : 0;
    out->count = count;
    for (int i = 0; i < count; i++) {
        const rq_guess guess = forecast->guesses[i];
        out->tokens[i] = guess.token;
        out->confidence[i] =
            rate_of(i < made ? record->by_confidence[grade_of(guess)] : forecast->by_place[i]);
    }
}
