/* The pool of pages and tails, as the scheduler sees it: sequences begin from the longest saved
 * prefix, grow, save their state and end. It knows tokens and slot numbers, never their content. */
#ifndef RQ_ENGINE_CACHE_PREFIX_CACHE_H
#define RQ_ENGINE_CACHE_PREFIX_CACHE_H

#include "engine/cache/tree.h"
#include "engine/request.h"

typedef struct rq_prefix_cache rq_prefix_cache;

typedef struct {
    rq_cache_sizes sizes;
    /* On the device: two more pages than the longest sequence takes, and two more tails than
     * sequences run together. */
    int pages, tails;
    rq_spill_options spill;
    uint64_t key;       /* tells this model's files from any other's */
    rq_notices notices; /* hears why a file could not be written */
} rq_prefix_cache_options;

/* A running sequence. Its first pages may be shared; it writes only to the others. */
typedef struct {
    int32_t *pages; /* the owner's array, long enough for the whole sequence */
    uint64_t salt;  /* the owner's too */
    int page_count;
    int tail;
    int length;  /* the tokens computed; the owner advances it */
    int written; /* the furthest that the tail has been, drafts included; the owner raises it */
    /* After tokens have skipped (model/skipping.h), the length from which its state is right again.
     * The owner raises it. No state before that is saved or resumed from. */
    int sound_from;
    int saved;            /* the length when it began, or was last saved */
    int reserved;         /* pages promised to it */
    rq_prefix *shared;    /* the last of its shared pages, or the root */
    rq_prefix *restoring; /* the last of those that may not be on the device yet, or NULL */
} rq_sequence;

static inline bool rq_sequence_is_sound(const rq_sequence *sequence)
{
    return sequence->length >= sequence->sound_from;
}

/* What is known of a place where a sequence is saved. */
typedef struct {
    bool widely_shared; /* other conversations will want it */
    bool ends_prompt;
    int since_stop; /* tokens since the last of engine/save_points.h, or since the sequence began */
} rq_save_point;

rq_status rq_prefix_cache_open(rq_prefix_cache **out, rq_backend *be,
                               const rq_prefix_cache_options *options, rq_error *err);
/* First writes what it can to disk. No sequence may be running. */
void rq_prefix_cache_close(rq_prefix_cache *cache);

/* Where a sequence of `count` tokens can resume, at `limit` or before. A state saved for just these
 * tokens is preferred to any other. Valid until the cache next changes. */
rq_match rq_prefix_cache_find(const rq_prefix_cache *cache, uint64_t salt, const int32_t *tokens,
                              int count, int limit);
/* Whether a sequence could begin from `match`, reach `length`, and leave `spare` pages. */
bool rq_prefix_cache_has_room(const rq_prefix_cache *cache, rq_match match, int length, int spare);

/* These two return false, having ended the sequence, if a file was damaged. The cache has then
 * forgotten it, so the caller looks again. */

/* Begins at match.length, with pages reserved up to `length`. There must be room. */
bool rq_sequence_begin(rq_sequence *sequence, rq_prefix_cache *cache, rq_match match, int length);
/* Brings a few more pages back to the device. Only one sequence at a time may be `restoring`. */
bool rq_sequence_restore(rq_sequence *sequence, rq_prefix_cache *cache);

/* Gets the pages for `length` tokens; false if the pool has run out. */
bool rq_sequence_extend(rq_sequence *sequence, rq_prefix_cache *cache, int length);
/* Saves its state, if that is sound and there is room. */
void rq_sequence_save(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens,
                      rq_save_point point);
/* Gives up its tail and pages, as a saved state unless that is unsound or `tokens` is NULL. */
void rq_sequence_end(rq_sequence *sequence, rq_prefix_cache *cache, const int32_t *tokens);

/* Does a little of the writing to disk, and returns whether more is left. It blocks only if `idle`.
 */
bool rq_prefix_cache_work(rq_prefix_cache *cache, bool idle);
/* Where the cache keeps the back end's first failure; its status is RQ_OK until then. Once it is
 * set, by the cache or its owner, nothing more is written to disk. */
rq_error *rq_prefix_cache_failure(rq_prefix_cache *cache);
/* Fills in the counts of pages and bytes. */
void rq_prefix_cache_count(rq_statistics *out, const rq_prefix_cache *cache);

#endif
