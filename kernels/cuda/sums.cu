// Sums and L2 norms. No atomics, so every run adds in the same order.
#include "walk.cuh"

// The sum over a team of 1 or WARP neighbouring threads, in all of them.
__device__ inline double team_sum(double value, int team) {
    for (int distance = team / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

enum Total : uint32 { SUM, MEAN, SQUARES, ROOT_OF_SQUARES };

// A sum's terms are dealt out to `parts` teams. `kept` goes over the results, with the places of their first terms
// and their own, and `summed` goes over the terms of one.
template <typename T>
__device__ void partial_sums(const Walk &kept, const Walk &summed, Total total, int64 parts, int team, const T *input, double *sums) {
    GRID_LOOP(thread, kept.count * parts * team) {
        int64 part = thread / team / kept.count;
        Places result = kept.places(thread / team % kept.count);
        double sum = 0;
        for (int64 term = part * team + thread % team; term < summed.count; term += parts * team) {
            double value = to_double(input[result.first + summed.places(term).first]);
            sum += total >= SQUARES ? product(value, value) : value;
        }
        sum = team_sum(sum, team);
        if (thread % team == 0) sums[result.second * parts + part] = sum;
    }
}

template <typename T>
__device__ void finish_sums(Total total, int64 terms, int64 parts, int team, const double *sums, T *output, int64 count) {
    GRID_LOOP(thread, count * team) {
        double sum = 0;
        for (int64 part = thread % team; part < parts; part += team) sum += sums[thread / team * parts + part];
        sum = team_sum(sum, team);
        sum = total == MEAN ? sum / double(terms) : total == ROOT_OF_SQUARES ? sqrt(sum) : sum;
        if (thread % team == 0) output[thread / team] = rounded<T>(sum);
    }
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
    extern "C" __global__ void partial_sums_##T( \
        Walk kept, Walk summed, Total total, int64 parts, int team, const T *input, double *sums) { \
        partial_sums(kept, summed, total, parts, team, input, sums); \
    } \
    extern "C" __global__ void finish_sums_##T( \
        Total total, int64 terms, int64 parts, int team, const double *sums, T *output, int64 count) { \
        finish_sums(total, terms, parts, team, sums, output, count); \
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
