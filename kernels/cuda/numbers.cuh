// Arithmetic that matches the CPU's bit for bit, and lists of the types that kernels come in.
#pragma once
#include "common.cuh"

using uint16 = unsigned short;

constexpr int THREADS = 256;
constexpr int WARP = 32;
constexpr uint32 ALL_LANES = 0xffffffff;

// Visits 0..count across the whole grid, with all lanes of a warp on the same index.
#define WARP_LOOP(index, count)                                                              \
    for (int64 index = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP; index < (count); \
         index += int64(gridDim.x) * (blockDim.x / WARP))

#define FOR_FLOATS(define) define(float16) define(bfloat16) define(float32) define(float64)
#define FOR_INTEGERS(define) define(int8) define(uint8) define(int32) define(int64)
// Kernels that only move data come by word size.
#define FOR_ELEMENT_WORDS(define) define(1, uint8) define(2, uint16) define(4, uint32) define(8, uint64)

// A product that the compiler never fuses with a sum.
__device__ inline float product(float a, float b) { return __fmul_rn(a, b); }
__device__ inline double product(double a, double b) { return __dmul_rn(a, b); }

template <typename T> __device__ double to_double(T value) { return double(Wide<T>(value)); }
template <typename T> __device__ T rounded(double value) { return T(Wide<T>(value)); }

// Rust's `as i64`: toward zero, saturating, and 0 for NaN.
__device__ inline int64 whole(double value) { return value != value ? 0 : __double2ll_rz(value); }

// A tensor whose dtype is known only at run time. `dtype` counts in the order of `DType`'s variants.
struct Untyped {
    const void *address;
    uint64 dtype;

    template <typename T> __device__ T at(int64 index) const { return static_cast<const T *>(address)[index]; }

    __device__ bool is_float() const { return dtype >= 5; }

    __device__ int64 integer(int64 index) const {
        switch (dtype) {
            case 1: return at<int8>(index);
            case 3: return at<int32>(index);
            case 4: return at<int64>(index);
            default: return at<uint8>(index);
        }
    }

    __device__ double read(int64 index = 0) const {
        switch (dtype) {
            case 5: return to_double(at<float16>(index));
            case 6: return to_double(at<bfloat16>(index));
            case 7: return at<float32>(index);
            case 8: return at<float64>(index);
            default: return double(integer(index));
        }
    }
};
