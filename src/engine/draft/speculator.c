#include "engine/draft/speculator.h"

/* The drafts of one step in the making. */
typedef struct {
    rq_speculator *speculator;
    rq_job *const *jobs;
    int sequences;
    int room[RQ_DECODE_ROWS];    /* the most tokens that each job's draft may have */
    int guessed[RQ_DECODE_ROWS]; /* by the drafter, so far */
    double spent;                /* seconds, on that */
} planning;

/* What the step would check. */
typedef struct {
    rq_proposal proposals[RQ_DECODE_ROWS];
    bool by_drafter[RQ_DECODE_ROWS];
    int counts[RQ_DECODE_ROWS];
} outline;

void rq_speculator_init(rq_speculator *speculator, const rq_step *step, rq_draft_mode mode,
                        int most_tokens)
{
    const int usual = mode == RQ_DRAFT_MODEL ? step->network->draft.block_size : RQ_MAX_DRAFT;
    *speculator = (rq_speculator){.be = step->be,
                                  .network = step->network,
                                  .clock = step->clock,
                                  .most_tokens = most_tokens ? most_tokens : usual};
    rq_draft_controller_init(&speculator->controller, mode);
    rq_track_record_init(&speculator->record);
}

static float expected_tokens(const rq_proposal *proposal)
{
    float sum = 0, chance = 1;
    for (int i = 0; i < proposal->count; i++)
        sum += chance *= proposal->confidence[i];
    return sum;
}

/* Takes each job's better source, supposing that the drafter has made `guessed` tokens for it. */
static void gather(outline *out, const planning *p, const int *guessed)
{
    for (int s = 0; s < p->sequences; s++) {
        const rq_job *job = p->jobs[s];
        rq_proposal *best = &out->proposals[s], guesses;
        rq_lookup_propose(best, &job->lookup, job->tokens, job->count);
        best->count = RQ_MIN(best->count, p->room[s]);
        rq_forecast_propose(&guesses, &job->forecast, &p->speculator->record, job->count,
                            RQ_MIN(guessed[s], p->room[s]));
        out->by_drafter[s] =
            guesses.count && (!best->count || expected_tokens(&guesses) > expected_tokens(best));
        if (out->by_drafter[s])
            *best = guesses;
    }
}

static float speed_of(outline *o, const planning *p, double more_seconds)
{
    return rq_draft_choose(o->counts, &p->speculator->controller, o->proposals, p->sequences,
                           p->spent + more_seconds);
}

/* Whether the drafter can go on from `done` tokens. Its rows need places in the context too. */
static bool can_go_on(const planning *p, int s, int done)
{
    const rq_job *job = p->jobs[s];
    return p->guessed[s] == done && done < p->room[s] &&
           job->sequence.length + done + p->speculator->network->draft.block_size <=
               job->rules.context;
}

/* Lists the sequences that should have a pass after `done` tokens, and returns how many there are.
 */
static int choose_sequences(int *chosen, bool *trial, const planning *p, int done)
{
    const rq_draft_controller *controller = &p->speculator->controller;
    int hoped[RQ_DECODE_ROWS], able = 0, count = 0;
    for (int s = 0; s < p->sequences; s++) {
        const bool can = can_go_on(p, s, done);
        hoped[s] = p->guessed[s] + (can ? p->speculator->network->draft.block_size : 0);
        able += can;
    }
    if (!able)
        return 0;

    outline o;
    gather(&o, p, p->guessed);
    const float without = speed_of(&o, p, 0);
    gather(&o, p, hoped);
    speed_of(&o, p, 0);
    for (int s = 0; s < p->sequences; s++)
        if (hoped[s] > p->guessed[s] && o.by_drafter[s] && o.counts[s] > done)
            chosen[count++] = s;
    *trial = controller->mode == RQ_DRAFT_AUTO &&
             (!count || speed_of(&o, p, rq_draft_pass_seconds(controller, count)) <= without);
    if (!*trial)
        return count;

    count = 0;
    for (int s = 0; s < p->sequences; s++)
        if (hoped[s] > p->guessed[s])
            chosen[count++] = s;
    return rq_draft_may_try(controller, count) ? count : 0;
}

static rq_guess_request request_for(rq_job *job, int done, int block_size)
{
    rq_forecast *forecast = &job->forecast;
    rq_sequence *sequence = &job->sequence;
    if (!done)
        rq_forecast_begin(forecast, job->count);
    forecast->count += block_size;
    sequence->written = RQ_MAX(sequence->written, sequence->length + forecast->count);
    return (rq_guess_request){
        .tail = sequence->tail,
        .position = sequence->length + done,
        .token = done ? forecast->guesses[done - 1].token : job->tokens[sequence->length],
        .draw = rq_sampler_draw(&job->sampler, job->count + done),
        .out = forecast->guesses + done,
    };
}

static rq_status run_drafter(planning *p, rq_error *err)
{
    rq_speculator *sp = p->speculator;
    const rq_draft_network *draft = &sp->network->draft;
    bool trial = false;
    for (int done = 0; done < rq_longest_guess(draft) && !trial; done += draft->block_size) {
        int chosen[RQ_DECODE_ROWS];
        const int count = choose_sequences(chosen, &trial, p, done);
        if (!count)
            break;
        rq_guess_request requests[RQ_DECODE_ROWS];
        for (int i = 0; i < count; i++) {
            requests[i] = request_for(p->jobs[chosen[i]], done, draft->block_size);
            p->guessed[chosen[i]] += draft->block_size;
        }
        const double start = sp->clock.seconds(sp->clock.user);
        RQ_TRY(rq_make_guesses(sp->be, sp->network, requests, count, err));
        const double seconds = sp->clock.seconds(sp->clock.user) - start;
        rq_draft_observe_pass(&sp->controller, count, trial, seconds);
        p->spent += seconds;
        sp->passes++;
    }
    return RQ_OK;
}

rq_status rq_speculate(rq_proposal *out, rq_speculator *speculator, rq_job *const *jobs, int count,
                       rq_error *err)
{
    planning p = {.speculator = speculator, .jobs = jobs, .sequences = count};
    const bool has_drafter = speculator->network->draft.kind != RQ_DRAFTER_NONE;
    for (int s = 0; s < count; s++) {
        rq_job *job = jobs[s];
        out[s].count = 0;
        if (has_drafter)
            rq_forecast_review(&job->forecast, &speculator->record, job->tokens, job->count);
        /* The step that ends a prompt leaves a state to be saved, which should reach far back. */
        if (job->usage.generated_tokens)
            p.room[s] = RQ_MIN(speculator->most_tokens, job->limit - job->count - 1);
    }
    if (!rq_draft_is_open(&speculator->controller, count))
        return RQ_OK;
    if (has_drafter && speculator->controller.mode != RQ_DRAFT_LOOKUP)
        RQ_TRY(run_drafter(&p, err));

    outline o;
    gather(&o, &p, p.guessed);
    speed_of(&o, &p, 0);
    for (int s = 0; s < count; s++) {
        out[s] = o.proposals[s];
        out[s].count = o.counts[s];
    }
    return RQ_OK;
}
