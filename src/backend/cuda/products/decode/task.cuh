/* What a block does with one task. */
#pragma once

#include "backend/cuda/products/decode/dots.cuh"
#include "backend/cuda/products/decode/launch.cuh"
#include "backend/cuda/products/decode/ring.cuh"

namespace rq::cuda::decode
{

/* The rows that a task's sums have room for. Where that may be many, it is only those it has. */
template <int ROWS>
RQ_DEVICE int summed_rows(int count)
{
    return ROWS > 1 ? count : ROWS;
}

/* What it takes to write a task's results, kept in shared memory while the next task starts. ROWS
 * is the most rows in a bundle. */
template <int ROWS>
struct Results {
    Operand output;
    int output_rows[ROWS];
    float factors[ROWS];
    int count, first_pair, pairs, split_bits;
    bool gated;
    Swiglu swiglu;

    RQ_DEVICE float2 total(const float2 *sums, int matrix_tile) const
    {
        float2 sum = {0, 0};
#pragma unroll
        for (int part = 0; part < MAX_SPLIT; part++)
            if (part < 1 << split_bits) {
                const float2 v = sums[((matrix_tile << split_bits) + part) *
                                      summed_rows<ROWS>(count) * TILE_PAIRS];
                sum = {sum.x + v.x, sum.y + v.y};
            }
        return sum;
    }

    RQ_DEVICE void write(const Layout &layout, const uint8_t *memory) const
    {
        __syncthreads(); /* every run's sums are there, and the input is used up */
        const unsigned rows = summed_rows<ROWS>(count);
#pragma unroll 1
        for (unsigned i = threadIdx.x; i < RQ_ROUND_UP(pairs, TILE_PAIRS) * rows; i += THREADS) {
            const int tile = i / TILE_PAIRS / rows, row = i / TILE_PAIRS % rows;
            const int pair = tile * TILE_PAIRS + i % TILE_PAIRS;
            if (row >= count || pair >= pairs)
                continue;
            const float2 *sums = reinterpret_cast<const float2 *>(memory + layout.sums_at) +
                                 row * TILE_PAIRS + i % TILE_PAIRS;
            const float2 v = total(sums, gated ? 2 * tile : tile);
            output.store(output_rows[row], first_pair + pair,
                         gated ? swiglu(v, total(sums, 2 * tile + 1)) : scaled(v, factors[row]));
        }
        __syncwarp();
    }
};

/* A task's run r is part r % split of its matrix tile r / split; in a gated product, matrix tile 2i
 * is the gate's tile i and 2i + 1 that of `up`. Warp w has runs w, w + 16 and so on, which all
 * cover the same columns of the same matrix. */
template <int ROWS>
struct Task {
    const Job *job;
    int bundle, group, first_tile, tiles;
    int count; /* of the bundle's rows */

    /* Task `index` of the job. */
    static RQ_DEVICE Task numbered(const Job &job, unsigned index)
    {
        const unsigned segment = index / job.segment_tasks;
        const int skipped = (index - segment * job.segment_tasks) * job.task_tiles;
        const int bundle = job.groups == 1 ? segment : segment / job.groups;
        const int group = segment - bundle * job.groups;
        return {&job,
                bundle,
                group,
                group * job.segment_tiles + skipped,
                min(job.task_tiles, job.segment_tiles - skipped),
                1};
    }

    RQ_DEVICE int matrix_bits() const { return job->product.gated(); }

    /* `first` still lacks the expert's address. */
    RQ_DEVICE Runs runs(int warp) const
    {
        const Product &p = job->product;
        const int split_bits = job->split_bits, tile_bits = split_bits + matrix_bits();
        const int part = warp & ((1 << split_bits) - 1), panels = p.weights.cols / PANEL_COLS;
        const int first = panels * part >> split_bits, last = panels * (part + 1) >> split_bits;
        const size_t at = warp >> split_bits & matrix_bits() ? p.up.at : p.weights.at;
        const size_t tile = first_tile + (warp >> tile_bits);
        return {reinterpret_cast<const uint8_t *>(at + tile * p.weights.pitch +
                                                  first * job->panel_bytes),
                (WARPS >> tile_bits) * p.weights.pitch,
                ((tiles << tile_bits) - warp + WARPS - 1) / WARPS,
                first,
                (last - first) * job->panel_units,
                job->panel_bytes >> (job->panel_units - 1)};
    }

    /* Starts the warp's first weights on their way, given the expert's address. */
    RQ_DEVICE void start(Ring &ring, Runs runs, size_t origin, int eager) const
    {
        runs.first += __shfl_sync(ALL_LANES, origin, 0); /* tells the compiler that it is uniform */
        ring.start(runs, job->slots, eager);
    }

    /* The row of the input that gives this row of the output. */
    RQ_DEVICE const uint4 *input(int output_row) const
    {
        const Product &p = job->product;
        return p.input.from_col(group * p.weights.cols)
            .template row<uint4>(p.input_row(output_row));
    }

    /* The whole block copies an input into shared memory, as the bundle's row i. */
    template <bool RARE>
    RQ_DEVICE void stage(const uint4 *from, int i, const Layout &layout, uint8_t *memory) const
    {
        const Matrix &m = job->product.weights;
        uint8_t *to = memory + layout.input_at + i * layout.row_bytes;
#pragma unroll 1
        for (int first = uniform_warp_id() * WARP; first < m.cols / GROUP_COLS; first += THREADS) {
            const int chunk = first + lane_id();
            if (m.codec == Codec::IQ2)
                IntegerDots<Iq2Codec, 1>::stage(to, chunk, __ldcg(from + chunk));
            else if (m.codec == Codec::Q2K)
                IntegerDots<Q2kCodec, 1>::stage(to, chunk, __ldcg(from + chunk));
            else if (RARE && takes_integers(m.codec)) /* all grids keep the columns in order */
                IntegerDots<GridCodec<Iq1SGrid>, 1>::stage(to, chunk, __ldcg(from + chunk));
            else
                copy_async(shared_address(to) + chunk * sizeof(uint4), from + chunk);
        }
        commit_copies();
    }

    /* No warp may still be using the last one, and a block-wide barrier must follow. */
    template <bool RARE>
    RQ_DEVICE void fill_table(const Layout &layout, uint8_t *memory) const
    {
        with_codec<RARE>(job->product.weights.codec, [&](auto codec) {
            using C = decltype(codec);
            if constexpr (C::TABLE_BYTES > 0)
                C::template fill_integer_table<THREADS>(reinterpret_cast<uint4 *>(memory),
                                                        layout.books);
        });
    }

    template <class C, int COUNT, class Table>
    RQ_DEVICE void multiply_as(Ring &ring, const Runs &runs, const Layout &layout, uint8_t *memory,
                               Table table) const
    {
        using D = Dots<C, COUNT>;
        const int row_bytes = layout.row_bytes;
        D dots;
        const int rows = summed_rows<COUNT>(count),
                  run_sums = summed_rows<ROWS>(count) * TILE_PAIRS;
        float2 *sums = reinterpret_cast<float2 *>(memory + layout.sums_at) + warp_id() * run_sums;
        const uint8_t *first_step =
            memory + layout.input_at + runs.first_panel * PANEL_STEPS * D::STEP_BYTES;
#pragma unroll 1
        for (int run = 0; run < runs.count; run++, sums += WARPS * run_sums) {
            const uint8_t *step = first_step;
#pragma unroll 1
            for (int unit = 0; unit < runs.units; unit++) {
                const uint32_t weights = ring.take();
#pragma unroll
                for (int half = 0; half < UNIT_STEPS<C>; half++, step += D::STEP_BYTES)
                    dots.add(C::load(weights, half), step, row_bytes, rows, table);
                ring.release();
            }
            dots.take(sums, rows);
        }
    }

    template <bool RARE>
    RQ_DEVICE void multiply(Ring &ring, const Runs &runs, const Layout &layout,
                            uint8_t *memory) const
    {
        ring.finish_filling();
        await_copies<0>();
        __syncthreads(); /* the input and the code books are whole, and the last sums are read */
        const Matrix &m = job->product.weights;
        if (RARE && m.codec == Codec::BLOCKS)
            return with_type(m.type, [&](auto type) {
                if constexpr (RARE && ROWS != FEW_ROWS && codec_for(type.value) == Codec::BLOCKS)
                    multiply_as<BlockCodec<BlockFormat<type.value>>, ROWS>(
                        ring, runs, layout, memory,
                        reinterpret_cast<const rq_codebooks *>(memory + layout.books_at));
            });
        with_codec<RARE>(m.codec, [&](auto codec) {
            using C = decltype(codec);
            const uint32_t table = C::lane_integer_table(reinterpret_cast<uint4 *>(memory));
            /* Only on the tensor cores are further rows free. */
            multiply_as<C, C::INTEGERS ? 1 : ROWS>(ring, runs, layout, memory, table);
        });
    }

    /* The last thread fills it in. */
    template <class OutputRow>
    RQ_DEVICE void describe(Results<ROWS> &results, OutputRow output_row) const
    {
        const Product &p = job->product;
        if (threadIdx.x == THREADS - 1) {
            const int first_pair = first_tile * TILE_PAIRS;
            results = {p.output,
                       {},
                       {},
                       count,
                       first_pair,
                       min(tiles * TILE_PAIRS, (p.weights.rows + 1) / 2 - first_pair),
                       job->split_bits,
                       p.gated(),
                       p.swiglu()};
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                results.output_rows[i] = output_row(i);
                results.factors[i] = tiles && i < count ? p.factor(output_row(i)) : 0;
            }
        }
        __syncwarp();
    }
};

/* Readies the barriers and the code books. A block-wide barrier must follow. */
template <bool RARE>
RQ_DEVICE Ring prepare(const Layout &layout, uint8_t *memory, int warp)
{
    __shared__ uint64_t arrivals[WARPS][MAX_SLOTS];
    if (threadIdx.x < WARPS * MAX_SLOTS)
        Arrival{shared_address(&arrivals[0][0] + threadIdx.x)}.init();
    if constexpr (RARE) {
#pragma unroll 1
        for (int at = layout.book_range.first + threadIdx.x * sizeof(uint4);
             at < layout.book_range.end; at += THREADS * sizeof(uint4))
            copy_async(shared_address(memory) + layout.books_at + at,
                       reinterpret_cast<const uint8_t *>(layout.books) + at);
        commit_copies();
    }
    return {shared_address(memory + layout.rings_at + warp * layout.ring_bytes), arrivals[warp]};
}

} // namespace rq::cuda::decode
