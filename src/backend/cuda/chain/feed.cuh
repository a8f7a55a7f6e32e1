/* What a feeder does: it sends its crew's weights, and finds out which experts' those are. */
#pragma once

#include "backend/cuda/chain/picks.cuh"

namespace rq::cuda::chain
{

/* Where a round's run starts, counted from its expert's start if it has one. */
RQ_DEVICE size_t start_of(const Runs &runs, int first_segment)
{
    const Job &job = runs.job;
    const bool is_up = runs.place >> job.split_bits & job.gate_bits;
    const int segment = job.routed() ? 0 : first_segment + runs.segment;
    return (is_up ? job.weights_at[1] : job.weights_at[0]) +
           static_cast<size_t>(segment * job.segment_tiles + runs.tile) * job.pitch +
           runs.part.first_panel * job.panel_units * job.unit_bytes;
}

/* Lane m stands for the crew's member m. */
RQ_DEVICE void feed_stage(const Launch &launch, const Stage &stage, Feeder &feeder, int crew,
                          Picks &picks)
{
    const Task task = Task::of_this_block(launch, stage);
    const Job &job = launch.jobs[task.job];
    Runs runs(job, task.first_tile, task.tiles, crew + lane_id() % MEMBERS * CREWS);
    size_t start = start_of(runs, task.first_segment);
    if (stage.picking != Picking::NONE && launch.job_count > stage.first_job) {
        work_out(start);
        feeder.await_earlier_launches();
        read_picks(launch, crew, picks);
    }
    int early = job.early_beats;
#pragma unroll 1
    for (int members, first_members = members_at_work(runs.left, crew);
         (members = members_at_work(runs.left, crew)) > 0;
         runs.next_round(), start = start_of(runs, task.first_segment)) {
        if (job.routed()) {
            picks.read.await<Feeder::NAP>({});
            start += runs.units() ? picks.origins[task.first_segment + runs.segment] : 0;
        }
        Unsent unsent[MEMBERS];
#pragma unroll
        for (int i = 0; i < MEMBERS; i++)
            unsent[i] = {from_lane(reinterpret_cast<const uint8_t *>(start), i),
                         __shfl_sync(ALL_LANES, runs.units() * job.unit_bytes, i)};
        const int times = 2 * members <= first_members ? 2 : 1; /* for a last round's small beats */
#pragma unroll 1
        for (int beat = job.round_beats; beat > 0; beat--, early--)
            feeder.send(unsent, job.beat_units * job.unit_bytes, members,
                        times * (early > 0 ? job.early_in_flight : job.in_flight));
    }
}

RQ_DEVICE void feed(const Launch &launch, Feeder feeder, int crew, Picks &picks)
{
#pragma unroll 1
    for (int index = 0; index < launch.stage_count; index++)
        feed_stage(launch, launch.stages[index], feeder, crew, picks);
    feeder.finish();
}

} // namespace rq::cuda::chain
