// An output may be its input, so nothing here is __restrict__.
#include "numbers.cuh"

struct Affine {
    double before, factor, after;
};

// A tensor of one element. `dtype` counts in the order of `DType`'s variants.
struct Scalar {
    const void *address;
    uint64 dtype;

    template <typename T> __device__ double as() const { return to_double(*static_cast<const T *>(address)); }

    __device__ double read() const {
        switch (dtype) {
            case 1: return as<int8>();
            case 3: return as<int32>();
            case 4: return as<int64>();
            case 5: return as<float16>();
            case 6: return as<bfloat16>();
            case 7: return as<float32>();
            case 8: return as<float64>();
            default: return as<uint8>();
        }
    }
};

__device__ inline bool is_whole(double value) { return value == trunc(value) && fabs(value) < 0x1p63; }

// Rust's `as`: toward zero, saturating, and 0 for NaN.
template <typename T> __device__ T saturated(double value) {
    constexpr bool is_signed = T(-1) < T(1);
    constexpr int64 highest = int64(~0ull >> (64 - 8 * sizeof(T) + is_signed));
    constexpr int64 lowest = is_signed ? -highest - 1 : 0;
    return value != value ? T(0) : T(min(max(__double2ll_rz(value), lowest), highest));
}

template <typename T> __device__ void scale_floats(const T *input, T *output, int64 count, Affine affine) {
    Wide<T> before = affine.before, factor = affine.factor, after = affine.after;
    GRID_LOOP(i, count) output[i] = T(product(Wide<T>(input[i]) + before, factor) + after);
}

template <typename T> __device__ void scale_integers(const T *input, T *output, int64 count, Affine affine) {
    if (is_whole(affine.before) && is_whole(affine.factor) && is_whole(affine.after)) {
        uint64 before = int64(affine.before), factor = int64(affine.factor), after = int64(affine.after);
        GRID_LOOP(i, count) output[i] = T((uint64(input[i]) + before) * factor + after);
    } else {
        GRID_LOOP(i, count) {
            output[i] = saturated<T>(product(double(input[i]) + affine.before, affine.factor) + affine.after);
        }
    }
}

// `Sum` is the type to add in; for integers it is unsigned, so that they wrap.
#define NUMBER_KERNELS(T, Sum, scale_elements) \
    extern "C" __global__ void scale_##T(const T *input, T *output, int64 count, Affine affine, Scalar factor) { \
        if (factor.address) affine.factor = factor.read(); \
        scale_elements(input, output, count, affine); \
    } \
    extern "C" __global__ void add_##T( \
        const T *input, T *output, int64 count, const T *addends, int64 addend_count, int64 run) { \
        GRID_LOOP(i, count) { \
            T addend = addends[addend_count == count ? i : i / run % addend_count]; \
            output[i] = T(Sum(input[i]) + Sum(addend)); \
        } \
    }

#define INTEGER_KERNELS(T) NUMBER_KERNELS(T, uint64, scale_integers)
FOR_INTEGERS(INTEGER_KERNELS)

#define FLOAT_KERNELS(T) \
    NUMBER_KERNELS(T, Wide<T>, scale_floats) \
    extern "C" __global__ void relu_##T(const T *input, T *output, int64 count) { \
        GRID_LOOP(i, count) output[i] = Wide<T>(input[i]) <= 0 ? T(0.0f) : input[i]; \
    } \
    extern "C" __global__ void relu_grad_##T(const T *input, T *output, int64 count, const T *activation) { \
        GRID_LOOP(i, count) output[i] = Wide<T>(activation[i]) > 0 ? input[i] : T(0.0f); \
    } \
    extern "C" __global__ void sgd_##T(const T *input, T *output, int64 count, const T *gradient, Scalar rate) { \
        Wide<T> step = rate.read(); \
        GRID_LOOP(i, count) output[i] = T(Wide<T>(input[i]) - product(step, Wide<T>(gradient[i]))); \
    } \
    extern "C" __global__ void share_##T(const T *total, T *output, int64 count) { \
        T each = rounded<T>(to_double(*total) / double(count)); \
        GRID_LOOP(i, count) output[i] = each; \
    }
FOR_FLOATS(FLOAT_KERNELS)

#define FILL(bytes, Word) \
    extern "C" __global__ void fill_##bytes(uint64 bits, Word *output, int64 count) { \
        GRID_LOOP(i, count) output[i] = Word(bits); \
    }
FOR_ELEMENT_WORDS(FILL)
