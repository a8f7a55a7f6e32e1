/* The parts of planning a chain. */
#pragma once

#include "backend/cuda/chain/task.cuh"

namespace rq::cuda::chain
{

/* Types without a codec take their inputs as F16 weights do. */
template <class Visit>
void with_codec_of(const Job &job, Visit visit)
{
    with_codec(job.codec == Codec::BLOCKS ? Codec::HALVES : job.codec, visit);
}

/* ---- jobs.cu ---- */

/* It has no blocks yet. */
Job make_job(const Product &p, int rows);
/* Gives the slowest job more blocks, for as long as there are SMs. Returns how many they have. */
int deal_blocks(Job *jobs, int count, int processors);
/* Over at most that many blocks, the later of which may have a tile less. Returns how many. */
int deal_evenly(Job &job, int blocks);

/* ---- layout.cu ---- */

/* False if the rings would be too small. */
bool lay_out(Launch &launch, const Card &card);
/* Whether its ring holds only one of its beats. Its blocks then fetch slowly. */
bool is_cramped(const Job &job, const Layout &layout);

} // namespace rq::cuda::chain
