// The arithmetic of kernels/cpu/random.rs.
#include "numbers.cuh"
#include "random.cuh"

extern "C" __global__ void count_draw(int64 *counter) {
    GRID_LOOP(i, 1) counter[i] += 1;
}

__device__ inline double unit(uint64 key, int64 index) { return product(double(draw(key, index) >> 12), 0x1p-52); }

__device__ __noinline__ double normal(uint64 key, int64 index, double mean, double deviation) {
    double radius = deviation * sqrt(-2.0 * log(1.0 - unit(key, index & ~1ll)));
    double sine, cosine;
    sincos(product(6.283185307179586, unit(key, index | 1)), &sine, &cosine);
    return mean + product(radius, index & 1 ? cosine : sine);
}

struct Truncated {
    double mean, deviation, shares[2], bounds[2];
};

__device__ __noinline__ double truncated(uint64 key, int64 index, Truncated range) {
    double share = range.shares[0] + product(range.shares[1] - range.shares[0], unit(key, index));
    double lower = normcdfinv(fmax(fmin(share, 1 - share), 1e-300));
    double value = range.mean + product(range.deviation, share > 0.5 ? -lower : lower);
    return fmin(fmax(value, range.bounds[0]), range.bounds[1]);
}

#define FLOAT_KERNELS(T) \
    extern "C" __global__ void truncated_##T(T *output, int64 count, Key seed, Truncated range) { \
        uint64 key = seed.current(); \
        GRID_LOOP(i, count) output[i] = rounded<T>(truncated(key, i, range)); \
    } \
    extern "C" __global__ void uniform_##T(T *output, int64 count, Key seed, double low, double high) { \
        uint64 key = seed.current(); \
        GRID_LOOP(i, count) { \
            T value = rounded<T>(low + product(high - low, unit(key, i))); \
            output[i] = to_double(value) < high ? value : rounded<T>(low); \
        } \
    } \
    extern "C" __global__ void normal_##T(T *output, int64 count, Key seed, double mean, double deviation) { \
        uint64 key = seed.current(); \
        GRID_LOOP(i, count) output[i] = rounded<T>(normal(key, i, mean, deviation)); \
    }
FOR_FLOATS(FLOAT_KERNELS)

#define INTEGERS(T) \
    extern "C" __global__ void integers_##T(T *output, int64 count, Key seed, uint64 low, uint64 span) { \
        uint64 key = seed.current(); \
        GRID_LOOP(i, count) output[i] = T(low + __umul64hi(draw(key, i), span)); \
    }
INTEGERS(int32)
INTEGERS(int64)
