/* What a block works out about its tasks when it starts, while it has to wait anyway.
 *
 * Between two stages the whole card waits for every instruction of every warp. So all that is left
 * for then is to look things up, in three lists in shared memory. */
#pragma once

#include "backend/cuda/chain/task.cuh"

namespace rq::cuda::chain
{

/* A panel's columns of one input. */
struct alignas(8) Piece {
    uint32_t from; /* in bytes from the start of the job's input */
    uint32_t to;   /* in shared memory */
};

/* A warp's work in one round. */
struct alignas(8) Run {
    uint32_t inputs_at; /* in shared memory: its first step's */
    uint16_t units;     /* none, if the warp has no part in the round */
    uint16_t members;   /* of the crew, that have; none after the crew's last round */
};

/* One row's results for one tile. */
struct alignas(8) Line {
    uint32_t at;       /* of its first pair, in bytes from the start of the output */
    uint16_t sums_row; /* of its first run, counted in TILE_PAIRS */
    uint8_t pick;
    uint8_t pairs; /* that exist */
};

struct alignas(16) Notes {
    static constexpr int LISTS = 3;

    int job, pieces, lines; /* no lines, if the block has no part in the stage */

    /* A warp calls it for each list, and a barrier must follow. */
    static RQ_DEVICE void take(const Launch &launch, const Stage &stage, int list, uint8_t *memory)
    {
        const Task task = Task::of_this_block(launch, stage);
        const Job &job = launch.jobs[task.job];
        Notes &notes = *reinterpret_cast<Notes *>(memory + stage.notes_at);
        if (list == 0) {
            const int count =
                list_pieces(reinterpret_cast<Piece *>(memory + stage.pieces_at), job, task);
            if (lane_id() == 0)
                notes = {task.job, count, task.tiles * job.rows};
        } else if (list == 1) {
            list_runs(reinterpret_cast<Run *>(memory + stage.runs_at), job, task);
        } else {
            list_lines(reinterpret_cast<Line *>(memory + stage.lines_at), job, task);
        }
        __syncwarp();
    }

private:
    /* Which input a tile has. They count as Task::first_tile does, and inputs from the task's
     * first. */
    struct Inputs {
        Divisor tiles_each;
        int first, tiles_before;

        RQ_DEVICE Inputs(const Job &job, const Task &task)
            : tiles_each(job.input_tiles()),
              first(tiles_each.into(task.first_segment * job.segment_tiles)),
              tiles_before(task.first_segment * job.segment_tiles - first * job.input_tiles())
        {
        }

        RQ_DEVICE int of(int tile) const { return tiles_each.into(tiles_before + tile); }
    };

    /* As [input][row][panel]. */
    static RQ_DEVICE int list_pieces(Piece *pieces, const Job &job, const Task &task)
    {
        if (!task.tiles)
            return 0;
        const Inputs inputs(job, task);
        const Divisor panels(job.panels), rows(job.rows);
        const int count = (inputs.of(task.first_tile + task.tiles - 1) + 1) * job.rows * job.panels;
#pragma unroll 1
        for (int i = lane_id(); i < count; i += WARP) {
            const int held = panels.into(i), panel = i - held * job.panels;
            const int input = inputs.first + rows.into(held);
            const int row = job.routed() ? input : held - rows.into(held) * job.rows;
            const int col = (job.routed() ? panel : input * job.panels + panel) * PANEL_COLS;
            pieces[i] = {static_cast<uint32_t>((row * job.input.stride + col) * sizeof(__half)),
                         static_cast<uint32_t>(job.input_at + held * job.row_bytes +
                                               panel * job.piece_bytes)};
        }
        return count;
    }

    /* As [round][warp], with an empty round at the end. See Runs. */
    static RQ_DEVICE void list_runs(Run *runs, const Job &job, const Task &task)
    {
        const int count = task.tiles << job.tile_bits();
        const int warp = lane_id() % WARPS, place = place_of(warp);
        const Inputs inputs(job, task);
        const Part part(job, place);
#pragma unroll 1
        for (int first = lane_id() - warp; first < count + WARPS; first += WARP) {
            const int input = inputs.of(task.first_tile + ((first + place) >> job.tile_bits()));
            runs[first + warp] = {
                static_cast<uint32_t>(job.input_at + input * job.rows * job.row_bytes +
                                      part.first_panel * job.piece_bytes),
                static_cast<uint16_t>(first + place < count ? part.units : 0),
                static_cast<uint16_t>(members_at_work(count - first, warp % CREWS))};
        }
    }

    /* As [tile][row]. */
    static RQ_DEVICE void list_lines(Line *lines, const Job &job, const Task &task)
    {
        const Divisor rows(job.rows), segment_tiles(job.segment_tiles);
#pragma unroll 1
        for (int i = lane_id(); i < task.tiles * job.rows; i += WARP) {
            const int local = rows.into(i), row = i - local * job.rows;
            const int tile = task.first_segment * job.segment_tiles + task.first_tile + local;
            const int pick = job.routed() ? segment_tiles.into(tile) : 0;
            const int pair = (tile - pick * job.segment_tiles) * TILE_PAIRS;
            lines[i] = {static_cast<uint32_t>(
                            ((pick + row) * job.output.stride + 2 * job.output.place(pair)) *
                            job.output.value_bytes()),
                        static_cast<uint16_t>((local << job.tile_bits()) * job.rows + row),
                        static_cast<uint8_t>(pick),
                        static_cast<uint8_t>(min((job.weight_rows + 1) / 2 - pair, TILE_PAIRS))};
        }
    }
};

/* What a warp that multiplies has at hand in a stage. */
struct Seat {
    const Launch &launch;
    const Stage &stage;
    const Job &job;
    uint8_t *memory; /* the block's */
    int warp;
    unsigned lane;
    bool waits; /* the block has not waited for the launches before it yet */

    /* Before it writes anything, or reads more than weights and mail. */
    RQ_DEVICE void await_earlier() const
    {
        if (waits)
            Turn{}.await();
    }

    template <class T>
    RQ_DEVICE T *at(int offset) const
    {
        return reinterpret_cast<T *>(memory + offset);
    }
};

} // namespace rq::cuda::chain
