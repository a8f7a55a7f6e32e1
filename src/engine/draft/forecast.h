/* How likely a drafter's guesses are to be right. It is learnt from the tokens that come, whether
 * or not a guess was given a row. */
#ifndef RQ_ENGINE_DRAFT_FORECAST_H
#define RQ_ENGINE_DRAFT_FORECAST_H

#include "engine/draft/draft.h"

enum { RQ_CONFIDENCE_GRADES = 10 };

/* Of guesses that were reached. Both counts fade. */
typedef struct {
    float hits, trials;
} rq_tally;

/* The drafter's record over all sequences. */
typedef struct {
    rq_tally by_place[RQ_MAX_DRAFT]; /* in a draft */
    rq_tally by_confidence[RQ_CONFIDENCE_GRADES];
} rq_track_record;

/* Follows one sequence. Zero it to start. */
typedef struct {
    rq_guess guesses[RQ_MAX_DRAFT]; /* the latest draft */
    int position, count;            /* of its first guess; how many have been made */
    int reviewed;                   /* how many have proved right */
    int length;                     /* of the sequence at the last review */
    rq_tally by_place[RQ_MAX_DRAFT];
} rq_forecast;

void rq_track_record_init(rq_track_record *record);

/* Holds the latest draft to the sequence's `count` tokens. */
void rq_forecast_review(rq_forecast *forecast, rq_track_record *record, const int32_t *tokens,
                        int count);
/* Drops the latest draft for an empty one that starts at `position`. */
void rq_forecast_begin(rq_forecast *forecast, int position);
/* The draft that starts at `position`, if there is one, stretched to `count` tokens with what
 * further guesses are expected to be worth. Those have no tokens. */
void rq_forecast_propose(rq_proposal *out, const rq_forecast *forecast,
                         const rq_track_record *record, int position, int count);

#endif
