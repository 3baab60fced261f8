// The losses. A block works on one tile, and reports the sum of its values.
#include "kernels/cuda/loss.hpp"

#include <type_traits>

#include "kernels/cuda/loss_team.cuh"

namespace {

// The largest block. It fills a multiprocessor, so that one long row has that cache to itself.
template <class T> constexpr unsigned most_threads = is_single<T> ? 1024 : 512;

RT_INLINE void report(const rt_loss_job &job, rt_loss_tally own) {
    if (!job.tallies)
        return;
    const rt_loss_tally total =
        Team(blockDim.x).reduce<uint64_t>(own, [](rt_loss_tally a, rt_loss_tally b) {
            return rt_loss_tally{a.sum + b.sum, at_most(a.bad_row, b.bad_row)};
        });
    if (threadIdx.x != 0)
        return;
    job.tallies[blockIdx.x] = total;
    if (job.tile_count == 1)
        rt_store_total(&job, total.sum);
}

// One block, for the total of several tiles.
__global__ void __launch_bounds__(rt_cuda_block_threads) add_tallies(const rt_loss_job job) {
    double sum = 0;
    for (uint64_t tile = threadIdx.x; tile < job.tile_count; tile += blockDim.x)
        sum += job.tallies[tile].sum;
    sum = Team(blockDim.x).reduce<double>(sum, [](double a, double b) { return a + b; });
    if (threadIdx.x == 0)
        rt_store_total(&job, sum);
}

template <int Inputs, class T, class Loaded>
RT_INLINE void unpack(const Loaded *loaded, int lane, T *x) {
    for (int i = 0; i < Inputs; i++)
        x[i] = loaded[i].of[lane];
}

template <class T>
__global__ void __launch_bounds__(rt_cuda_block_threads) survey(const rt_loss_job job) {
    const Range rows = tile_of_loss(job, blockIdx.x).rows;
    rt_loss_tally tally = {0, RT_NO_ROW};
    for (uint64_t row = rows.begin + threadIdx.x; row < rows.end; row += blockDim.x)
        survey_row<T>(job, row, tally);
    report(job, tally);
}

template <class Formula, class T>
__global__ void __launch_bounds__(rt_cuda_block_threads) by_elements(const rt_loss_job job) {
    if constexpr (std::is_same_v<Formula, Rescale>)
        if (load<T>(job.weights, 0) == 1)
            return;
    const Settings<T> k(job);
    const T scale = T(rt_scale_of(&job));
    const Range range = tile_of_loss(job, blockIdx.x).rows;
    const Stretch<T> stretch(job, range.begin, range.end - range.begin,
                             are_in_step<T>(job) && is_in_step<T>(job, job.values) &&
                                 is_in_step<T>(job, job.upstreams));
    double sum = 0;
    const auto evaluate = [&]<class Loaded>(uint64_t at, const Loaded *loaded) {
        Loaded upstreams = {}, values, outputs[Formula::outputs];
        if (job.upstreams.data) {
            upstreams = Loaded::fetch(job.upstreams, at);
            upstreams.decode(job.upstreams);
        }
        const bool has_weights = Formula::weighted && job.weights.data;
        uint64_t weight_index = has_weights && job.weights.size > 1 ? at % job.weights.size : 0;
#pragma unroll
        for (int lane = 0; lane < Loaded::size; lane++) {
            T x[Formula::inputs], y[Formula::outputs];
            unpack<Formula::inputs>(loaded, lane, x);
            const T weight = has_weights ? load<T>(job.weights, weight_index) : T(1);
            const T value = Formula::evaluate(k, x, weight, y);
            const T factor = scale * (job.upstreams.data ? upstreams.of[lane] : T(1));
            weight_index = weight_index + 1 < job.weights.size ? weight_index + 1 : 0;
            sum += value;
            values.of[lane] = value;
            for (int i = 0; i < Formula::outputs; i++)
                outputs[i].of[lane] = factor * y[i];
        }
        if (job.values.data)
            values.write(job.values, at);
        for (int i = 0; i < Formula::outputs; i++)
            if (job.outputs[0].data)
                outputs[i].write(job.outputs[i], at);
    };
    Team(rt_cuda_block_threads).walk<Formula::inputs, false>(job, stretch, evaluate);
    report(job, {sum, RT_NO_ROW});
}

// One team's work on one row, or on one part of it.
template <class Formula, class T> struct RowWork {
    using Summary = typename Formula::template Summary<T>;
    using Row = typename Formula::template Row<T>;

    const rt_loss_job &job;
    const Settings<T> &k;
    Team team;
    uint64_t row;
    Stretch<T> stretch;

    RT_INLINE T weight_at(uint64_t at) const {
        return Formula::weighted ? factor_at<T>(job.weights, at - row * job.stride) : T(1);
    }

    RT_INLINE void take_elements(Summary &summary) const {
        const auto take = [&]<class Loaded>(uint64_t at, const Loaded *loaded) {
#pragma unroll
            for (int lane = 0; lane < Loaded::size; lane++) {
                T x[Formula::inputs];
                unpack<Formula::inputs>(loaded, lane, x);
                Formula::take(k, summary, x, weight_at(at + lane));
            }
        };
        team.walk<Formula::inputs, false>(job, stretch, take);
    }

    RT_INLINE Row finish(const Summary &summary, const Facts<T> &facts, T scale) const {
        if constexpr (Formula::has_entropy) {
            // A team with no row, at the end of a tile, has facts that are all 0.
            const bool has_upstream = job.entropy_upstreams.data && facts.kept != 0;
            const T upstream = has_upstream ? load<T>(job.entropy_upstreams, row) : T(0);
            return Formula::finish(k, summary, facts, scale * upstream);
        } else {
            return Formula::finish(k, summary, facts);
        }
    }

    // Goes backwards, since the end of the row is the likeliest to be still in cache.
    RT_INLINE void write_outputs(const Row &finished) const {
        const uint64_t column = class_of<Formula>(job, row);
        const uint64_t class_at =
            column == no_class ? job.rows * job.stride : row * job.stride + column;
        const auto write = [&]<class Loaded>(uint64_t at, const Loaded *loaded) {
            Loaded outputs[Formula::outputs];
#pragma unroll
            for (int lane = 0; lane < Loaded::size; lane++) {
                T x[Formula::inputs], y[Formula::outputs];
                unpack<Formula::inputs>(loaded, lane, x);
                Formula::output(k, finished, x, weight_at(at + lane), y);
                for (int i = 0; i < Formula::outputs; i++)
                    outputs[i].of[lane] = y[i];
            }
            for (int i = 0; i < Formula::outputs; i++)
                outputs[i].write(job.outputs[i], at);
            if constexpr (Formula::has_class)
                if (class_at - at < Loaded::size)
                    store(job.outputs[0], class_at, finished.at_class);
        };
        team.walk<Formula::inputs, true>(job, stretch, write);
    }
};

constexpr rt_dtype any_type = -1;

template <class Formula, class T, rt_dtype Known = any_type>
__global__ void __launch_bounds__(most_threads<T>, 1) by_rows(rt_loss_job job) {
    if constexpr (Known != any_type) // changes nothing, but lets the compiler drop the other types
        job.inputs[0].dtype = job.outputs[0].dtype = Known;
    using Work = RowWork<Formula, T>;
    using Summary = typename Work::Summary;
    constexpr uint64_t least_packed = 128; // a shorter row is mostly unaligned ends
    const Settings<T> k(job);
    const T scale = T(rt_scale_of(&job));
    const Team team(job.team_size);
    const LossTile tile = tile_of_loss(job, blockIdx.x);
    const uint64_t size = tile.columns.end - tile.columns.begin;
    const bool joins = job.parts > 1 && job.stage == RT_STAGE_EVALUATE;
    const bool packed = size >= least_packed && are_in_step<T>(job);
    double sum = 0;
    for (uint64_t first = tile.rows.begin; first < tile.rows.end; first += blockDim.x / team.size) {
        const uint64_t row = first + threadIdx.x / team.size;
        const bool has_row = row < tile.rows.end;
        const Work work = {
            job, k, team, row, {job, row * job.stride + tile.columns.begin, size, packed}};
        Facts<T> facts = {};
        Summary summary;
        if (joins) {
            facts = Partial<Formula, T>::of(job, blockIdx.x).facts;
            if (team.rank < job.parts)
                summary = Partial<Formula, T>::of(job, row * job.parts + team.rank).summary;
        } else if (has_row) {
            facts = facts_of<Formula, T>(job, scale, row);
            if (facts.kept != 0)
                work.take_elements(summary);
        }
        summary =
            team.reduce<T>(summary, [&](Summary a, Summary b) { return Formula::merge(k, a, b); });
        if (job.stage == RT_STAGE_SUMMARIZE) {
            if (team.rank == 0)
                Partial<Formula, T>::of(job, blockIdx.x) = {facts, summary};
            return;
        }
        const auto finished = work.finish(summary, facts, scale);
        if (has_row && team.rank == 0 && tile.columns.begin == 0) {
            sum += finished.value;
            if (job.values.data)
                store(job.values, row, finished.value);
            if constexpr (Formula::has_entropy)
                if (job.entropies.data)
                    store(job.entropies, row, finished.entropy);
        }
        if (has_row && job.outputs[0].data)
            work.write_outputs(finished);
    }
    report(job, {sum, RT_NO_ROW});
}

// Returns the threads per block.
unsigned plan_rows(rt_loss_job &job, unsigned largest_block) {
    constexpr uint64_t block = rt_cuda_block_threads, enough_blocks = rt_cuda_most_loss_parts,
                       part_size = 4096;
    const uint64_t columns = job.columns;
    uint64_t parts = 1;
    if (columns >= 4 * part_size && job.rows <= enough_blocks / 8) {
        parts = enough_blocks / job.rows < block ? enough_blocks / job.rows : block;
        parts = columns / part_size < parts ? columns / part_size : parts;
        job.team_size = block;
    } else if (columns >= 4 * part_size) {
        job.team_size = largest_block;
    } else if (columns > (job.rows < enough_blocks ? 512 : 2048)) {
        job.team_size = block;
    } else {
        for (job.team_size = 1; job.team_size < warp_size && 4 * job.team_size < columns;)
            job.team_size *= 2;
    }
    const unsigned threads = job.team_size > block ? job.team_size : block;
    rt_plan_tiles(&job, threads / job.team_size, rt_cuda_most_loss_tiles, parts);
    return threads;
}

using Kernel = void (*)(rt_loss_job);

cudaError_t launch(Kernel kernel, rt_loss_job job, unsigned threads, cudaStream_t stream) {
    const unsigned blocks = kernel == add_tallies ? 1 : unsigned(job.tile_count);
    void *arguments[] = {&job};
    return cudaLaunchKernel(kernel, blocks, threads, arguments, 0, stream);
}

// Plain cross-entropy gets the largest inputs, so it also has a shorter kernel for each usual type.
template <class Formula, class T> Kernel rows_kernel(const rt_loss_job &job) {
    if constexpr (is_single<T> && Formula::labels == Labels::classes && !Formula::weighted) {
        const rt_dtype type = job.inputs[0].dtype;
        if (type == RT_FLOAT32 && job.outputs[0].dtype == type)
            return by_rows<Formula, T, RT_FLOAT32>;
        if (type == RT_BFLOAT16 && job.outputs[0].dtype == type)
            return by_rows<Formula, T, RT_BFLOAT16>;
    }
    return by_rows<Formula, T>;
}

template <class Formula, class T>
cudaError_t launch_formula(rt_loss_job &job, cudaStream_t stream) {
    if constexpr (Formula::by_rows) {
        const unsigned threads = plan_rows(job, most_threads<T>);
        const auto kernel = rows_kernel<Formula, T>(job);
        if (job.parts > 1) {
            rt_loss_job before = job;
            before.stage = RT_STAGE_SUMMARIZE;
            if (const cudaError_t error = launch(kernel, before, threads, stream))
                return error;
        }
        return launch(kernel, job, threads, stream);
    } else {
        rt_plan_tiles(&job, 8 * rt_cuda_block_threads, rt_cuda_most_loss_tiles, 1);
        return launch(by_elements<Formula, T>, job, rt_cuda_block_threads, stream);
    }
}

} // namespace

cudaError_t rt_cuda_launch_loss(rt_loss_job &job, cudaStream_t stream) {
    cudaError_t error = cudaSuccess;
    with_precision(job, [&]<class T>(T) {
        if (job.stage == RT_STAGE_SURVEY) {
            rt_plan_tiles(&job, 8 * rt_cuda_block_threads, rt_cuda_most_loss_tiles / 4, 1);
            error = launch(survey<T>, job, rt_cuda_block_threads, stream);
        } else {
            with_loss(job.formula, [&]<class Formula>(Formula) {
                error = launch_formula<Formula, T>(job, stream);
            });
        }
    });
    if (error == cudaSuccess && job.total.data && job.tile_count > 1)
        error = launch(add_tallies, job, rt_cuda_block_threads, stream);
    return error;
}
