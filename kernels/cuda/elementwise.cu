// An output may be its input, so nothing here is __restrict__.
#include "numbers.cuh"

struct Affine {
    double before, factor, after;
};

template <typename T> __device__ void scale_floats(const T *input, T *output, int64 count, Affine affine) {
    Wide<T> before = affine.before, factor = affine.factor, after = affine.after;
    GRID_LOOP(i, count) output[i] = T(product(Wide<T>(input[i]) + before, factor) + after);
}

template <typename T> __device__ void scale_integers(const T *input, T *output, int64 count, Affine affine) {
    uint64 before = whole(affine.before), factor = whole(affine.factor), after = whole(affine.after);
    GRID_LOOP(i, count) output[i] = T((uint64(input[i]) + before) * factor + after);
}

#define SCALE(T, scale_elements) \
    extern "C" __global__ void scale_##T(const T *input, T *output, int64 count, Affine affine, Untyped factor) { \
        if (factor.address) affine.factor = factor.read(); \
        scale_elements(input, output, count, affine); \
    }

#define INTEGER_KERNELS(T) SCALE(T, scale_integers)
FOR_INTEGERS(INTEGER_KERNELS)

#define FLOAT_KERNELS(T) \
    SCALE(T, scale_floats) \
    extern "C" __global__ void relu_##T(const T *input, T *output, int64 count) { \
        GRID_LOOP(i, count) output[i] = Wide<T>(input[i]) > 0 ? input[i] : T(0.0f); \
    } \
    extern "C" __global__ void relu_grad_##T(const T *input, T *output, int64 count, const T *activation) { \
        GRID_LOOP(i, count) output[i] = Wide<T>(activation[i]) > 0 ? input[i] : T(0.0f); \
    } \
    extern "C" __global__ void sgd_##T(const T *input, T *output, int64 count, const T *gradient, Untyped rate) { \
        Wide<T> step = rate.read(); \
        GRID_LOOP(i, count) output[i] = T(Wide<T>(input[i]) - product(step, Wide<T>(gradient[i]))); \
    }
FOR_FLOATS(FLOAT_KERNELS)

#define FILL(bytes, Word) \
    extern "C" __global__ void fill_##bytes(uint64 bits, Word *output, int64 count) { \
        GRID_LOOP(i, count) output[i] = Word(bits); \
    }
FOR_ELEMENT_WORDS(FILL)
