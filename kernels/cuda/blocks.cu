// Reduces blocks in their order. The bits are those of kernels/cpu/reduce.
#include "numbers.cuh"

// In the order of `Reduction`'s variants.
enum Reduction : int32 { SUM, MAX, MIN, PROD, AVG };

// `Blocks` in kernels/arguments/blocks.rs.
struct Blocks {
    uint64 first;
    int64 stride, sources, own;
    uint64 input, output;
    int64 count;
};

// Integers wrap.
template <typename T> __device__ T product(T a, T b) { return T(uint64(a) * uint64(b)); }
template <typename T> __device__ T sum(T a, T b) { return T(uint64(a) + uint64(b)); }
__device__ inline float sum(float a, float b) { return __fadd_rn(a, b); }
__device__ inline double sum(double a, double b) { return __dadd_rn(a, b); }

template <typename T> __device__ T quotient(T a, int64 b) { return T(int64(a) / b); }
__device__ inline float quotient(float a, int64 b) { return __fdiv_rn(a, float(b)); }
__device__ inline double quotient(double a, int64 b) { return __ddiv_rn(a, double(b)); }

// Every NaN becomes the one with all bits but the sign, which narrowing keeps so.
template <typename T> __device__ T canonical(T a) { return a; }
__device__ inline float canonical(float a) { return a != a ? __uint_as_float(~0u >> 1) : a; }
__device__ inline double canonical(double a) { return a != a ? __longlong_as_double(~0ull >> 1) : a; }

template <typename T> __device__ T combined(T total, T next, Reduction reduction) {
    switch (reduction) {
    case MAX: return next != next || next > total ? next : total;
    case MIN: return next != next || next < total ? next : total;
    case PROD: return product(total, next);
    default: return sum(total, next);
    }
}

template <typename T> __device__ Wide<T> element(const Blocks &blocks, int64 source, int64 index) {
    uint64 start = source == blocks.own ? blocks.input : blocks.first + source * blocks.stride;
    return Wide<T>(reinterpret_cast<const T *>(start)[index]);
}

template <typename T> __device__ void reduce_blocks(const Blocks &blocks, Reduction reduction) {
    GRID_LOOP(index, blocks.count) {
        Wide<T> total = element<T>(blocks, 0, index);
        for (int64 source = 1; source < blocks.sources; source++) {
            total = combined(total, element<T>(blocks, source, index), reduction);
        }
        if (reduction == AVG) total = quotient(total, blocks.sources);
        reinterpret_cast<T *>(blocks.output)[index] = T(canonical(total));
    }
}

#define DEFINE(T) \
    extern "C" __global__ void reduce_blocks_##T(Blocks blocks, Reduction reduction) { reduce_blocks<T>(blocks, reduction); }
FOR_FLOATS(DEFINE)
FOR_INTEGERS(DEFINE)
