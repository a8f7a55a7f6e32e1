#include "model/drafter/guess.h"

#include <string.h>

#include "model/forward.h"

static rq_status run_batch(rq_backend *be, const rq_network *network,
                           const rq_guess_request *requests, int count, rq_error *err)
{
    const rq_draft_network *draft = &network->draft;
    const int size = draft->block_size;
    int32_t tokens[RQ_DECODE_ROWS];
    rq_span spans[RQ_DECODE_ROWS];
    rq_draw draws[RQ_DECODE_ROWS] = {{0}};
    for (int s = 0; s < count; s++) {
        spans[s] = (rq_span){requests[s].tail, requests[s].position, size, NULL, NULL};
        draws[s] = requests[s].draw;
        for (int slot = 0; slot < size; slot++)
            tokens[s * size + slot] = slot ? draft->noise_token : requests[s].token;
    }
    const rq_batch batch = {tokens, count * size, spans, count};
    rq_guess guesses[RQ_DECODE_ROWS];
    RQ_TRY(rq_forward_drafter(guesses, be, network, &batch, draws, err));
    for (int s = 0; s < count; s++)
        memcpy(requests[s].out, guesses + s * size, size * sizeof *guesses);
    return RQ_OK;
}

rq_status rq_make_guesses(rq_backend *be, const rq_network *network,
                          const rq_guess_request *requests, int count, rq_error *err)
{
    const int most = RQ_DECODE_ROWS / network->draft.block_size;
    for (int first = 0; first < count; first += most)
        RQ_TRY(run_batch(be, network, requests + first, RQ_MIN(count - first, most), err));
    return RQ_OK;
}
