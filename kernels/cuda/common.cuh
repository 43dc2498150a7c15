// What every kernel file shares. NVRTC has no system headers, so the 16-bit floats are defined here.
#pragma once

// Named as `DType::name` names them, so that a kernel's name can end in its dtype.
using int8 = signed char;
using uint8 = unsigned char;
using int32 = int;
using int64 = long long;
using uint32 = unsigned int;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;

struct float16 {
    unsigned short bits;
    float16() = default;
    __device__ explicit float16(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
    __device__ explicit operator float() const {
        float value;
        asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
        return value;
    }
};

struct bfloat16 {
    unsigned short bits;
    bfloat16() = default;
    __device__ explicit bfloat16(float value) {
#if __CUDA_ARCH__ >= 800
        asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
#else
        uint32 wide = __float_as_uint(value);
        bits = value != value ? 0x7fff : (wide + 0x7fff + (wide >> 16 & 1)) >> 16;
#endif
    }
    __device__ explicit operator float() const { return __uint_as_float(uint32(bits) << 16); }
};

// The type that arithmetic on T is done in.
template <typename T> struct WideOf { using Type = T; };
template <> struct WideOf<float16> { using Type = float; };
template <> struct WideOf<bfloat16> { using Type = float; };
template <typename T> using Wide = typename WideOf<T>::Type;

// Visits 0..count across the whole grid, with 64-bit indices.
#define GRID_LOOP(index, count) \
    for (int64 index = int64(blockIdx.x) * blockDim.x + threadIdx.x; index < (count); index += int64(gridDim.x) * blockDim.x)

// `Fault` in device/cuda/status.rs. The host reads the first report at its next wait.
struct Fault {
    uint64 *record;
    uint64 code;

    __device__ void report(int64 a, int64 b = 0, int64 c = 0) const {
        volatile uint64 *words = record;
        if (words[0] != 0 || atomicCAS(record, 0ull, 1ull) != 0) return;
        words[2] = a;
        words[3] = b;
        words[4] = c;
        __threadfence_system();
        words[1] = code;
    }
};
