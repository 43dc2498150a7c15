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
