/* Making a synthetic model's bytes, for memory and for files alike.
 *
 * Each role has one random run of codes and one of scales, and each matrix is a window into them.
 * The windows start a few blocks apart, which is enough to make them different matrices.
 */
#ifndef RQ_SYNTH_SYNTHESIS_H
#define RQ_SYNTH_SYNTHESIS_H

#include "base/pool.h"
#include "synth/presets.h"
#include "synth/random.h"

/* The codes, or the scales, of one weight. */
typedef struct {
    rq_random_run run;
    uint64_t units;         /* of a matrix; 0 if the type has no scales apart */
    uint64_t first, stride; /* matrix i starts at unit first + i stride */
} rq_windows;

/* Units of a run that go to one place, which its sink understands. */
typedef struct {
    const rq_random_run *run;
    uint64_t first, count;
    int place;
    uint64_t offset;
} rq_stretch;

typedef rq_status (*rq_sink)(void *user, int place, uint64_t offset, const void *data, size_t size,
                             rq_error *err);

typedef struct {
    rq_model *model;
    rq_windows *windows; /* [weights][2]: the codes, then the scales */
    rq_buffer queue;     /* of rq_stretch */
    rq_pool *pool;
    bool skewed;
} rq_synthesis;

/* Close it even if this fails. */
rq_status rq_synthesis_open(rq_synthesis *out, const rq_synthetic_spec *spec, rq_error *err);
void rq_synthesis_close(rq_synthesis *synthesis);

uint64_t rq_windows_bytes(const rq_windows *windows);
/* Queues the window of one matrix. */
void rq_synthesis_queue(rq_synthesis *synthesis, const rq_windows *windows, int matrix, int place,
                        uint64_t offset);
/* Makes all that is queued, on all threads, and hands it to `sink`. With no sink, `user` is memory
 * that the offsets count from. */
rq_status rq_synthesis_run(rq_synthesis *synthesis, rq_sink sink, void *user, rq_progress progress,
                           rq_error *err);

#endif
