// Means and L2 norms. No atomics, so every run adds in the same order.
#include "numbers.cuh"

// The sum over a team of 1 or WARP neighbouring threads, in all of them.
__device__ inline double team_sum(double value, int team) {
    for (int distance = team / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// The sum of the elements that this block visits.
template <typename T> __device__ double block_sum(const T *values, int64 count) {
    __shared__ double warps[THREADS / WARP];
    double sum = 0;
    GRID_LOOP(i, count) sum += to_double(values[i]);
    sum = team_sum(sum, WARP);
    if (threadIdx.x % WARP == 0) warps[threadIdx.x / WARP] = sum;
    __syncthreads();
    sum = 0;
    for (double part : warps) sum += part;
    return sum;
}

struct Lines {
    int64 count, len, step;
};

// The elements of one line that fall to one thread of its team.
struct Share {
    int64 line, first, end, stride;
    int team;

    __device__ Share(Lines lines, int team, int64 thread) : line(thread / team), stride(lines.step * team), team(team) {
        int64 start = line / lines.step * lines.len * lines.step + line % lines.step;
        first = start + thread % team * lines.step;
        end = start + lines.len * lines.step;
    }

    // Over the whole line.
    template <typename T> __device__ double dot(const T *left, const T *right) const {
        double sum = 0;
        for (int64 i = first; i < end; i += stride) sum += to_double(left[i]) * to_double(right[i]);
        return team_sum(sum, team);
    }
};

#define KERNELS(T) \
    extern "C" __global__ void partial_sums_##T(const T *input, int64 count, double *sums) { \
        double sum = block_sum(input, count); \
        if (threadIdx.x == 0) sums[blockIdx.x] = sum; \
    } \
    extern "C" __global__ void mean_##T(const double *sums, int64 sum_count, int64 count, T *output) { \
        double sum = block_sum(sums, sum_count); \
        if (threadIdx.x == 0) *output = rounded<T>(sum / double(count)); \
    } \
    extern "C" __global__ void norm_##T(Lines lines, int team, const T *input, double epsilon, T *output, T *norms) { \
        GRID_LOOP(thread, lines.count * team) { \
            Share share(lines, team, thread); \
            Wide<T> length = sqrt(share.dot(input, input) + epsilon); \
            if (thread % team == 0) norms[share.line] = T(length); \
            for (int64 i = share.first; i < share.end; i += share.stride) output[i] = T(Wide<T>(input[i]) / length); \
        } \
    } \
    extern "C" __global__ void norm_grad_##T( \
        Lines lines, int team, const T *input, const T *norms, const T *gradient, T *output) { \
        GRID_LOOP(thread, lines.count * team) { \
            Share share(lines, team, thread); \
            Wide<T> length = Wide<T>(norms[share.line]); \
            Wide<T> along = share.dot(input, gradient) / (double(length) * length); \
            for (int64 i = share.first; i < share.end; i += share.stride) { \
                output[i] = T((Wide<T>(gradient[i]) - product(Wide<T>(input[i]), along)) / length); \
            } \
        } \
    }
FOR_FLOATS(KERNELS)
