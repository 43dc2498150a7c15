// Functions of one number. An output may be its input, so nothing here is __restrict__.
#include "numbers.cuh"

enum Function : uint32 {
    SIGMOID, TANH, SQRT, RSQRT, EXP, RECIPROCAL, RELU6,
    GELU, GELU_TANH, SILU, LOG, ABS, SQUARE, SIGN, COS, ACOS, HARD_SWISH, ELU, SOFTPLUS,
    LEAKY_RELU, POW, CLIP, DIVIDE
};

struct Terms {
    double a, b;
};

// The root of 2 / pi, and the weight of the cube in GELU's approximation.
constexpr double ROOT = 0.79788456080286536, CUBIC = 0.044715;

template <typename W> __device__ W sigmoid(W x) { return 1 / (1 + exp(-x)); }
template <typename W> __device__ W normal_cdf(W x) { return erfc(-x * W(0.70710678118654752)) / 2; }
template <typename W> __device__ W gelu_tanh(W x) { return tanh(W(ROOT) * (x + W(CUBIC) * x * x * x)); }

template <typename W> __device__ W value(Function function, W a, W b, W x) {
    switch (function) {
        case SIGMOID: return sigmoid(x);
        case TANH: return tanh(x);
        case SQRT: return sqrt(x);
        case RSQRT: return 1 / sqrt(x);
        case EXP: return exp(x);
        case RECIPROCAL: return 1 / x;
        case RELU6: return x < 0 ? W(0) : x > 6 ? W(6) : x;
        case GELU: return x * normal_cdf(x);
        case GELU_TANH: return x / 2 * (1 + gelu_tanh(x));
        case SILU: return x * sigmoid(x);
        case LOG: return log(x);
        case ABS: return fabs(x);
        case SQUARE: return x * x;
        case SIGN: return x > 0 ? W(1) : x < 0 ? W(-1) : fabs(x);
        case COS: return cos(x);
        case ACOS: return acos(x);
        case HARD_SWISH: return x * (x < -3 ? W(0) : x > 3 ? W(6) : x + 3) / 6;
        case ELU: return x > 0 ? x : a * (exp(x) - 1);
        case SOFTPLUS: return a * x > b ? x : log1p(exp(a * x)) / a;
        case LEAKY_RELU: return x < 0 ? a * x : x;
        case POW: return pow(x, a);
        case CLIP: return x < a ? a : x > b ? b : x;
        default: return x / a;
    }
}

// `x` is the function's value up to RELU6, and its argument from there on.
template <typename W> __device__ W slope(Function function, W a, W b, W g, W x) {
    switch (function) {
        case SIGMOID: return g * x * (1 - x);
        case TANH: return g * (1 - x * x);
        case SQRT: return g / 2 / x;
        case RSQRT: return -g / 2 * x * x * x;
        case EXP: return g * x;
        case RECIPROCAL: return -g * x * x;
        case RELU6: return x > 0 && x < 6 ? g : W(0);
        case GELU: return g * (normal_cdf(x) + W(ROOT / 2) * x * exp(-x / 2 * x));
        case GELU_TANH: {
            W t = gelu_tanh(x);
            return g / 2 * (1 + t + x * (1 - t * t) * W(ROOT) * (1 + W(3 * CUBIC) * x * x));
        }
        case SILU: {
            W s = sigmoid(x);
            return g * s * (1 + x * (1 - s));
        }
        case LOG: return g / x;
        case ABS: return x == 0 ? W(0) : g * (x / fabs(x));
        case SQUARE: return 2 * g * x;
        case SIGN: return 0;
        case COS: return -g * sin(x);
        case ACOS: return -g / sqrt(1 - x * x);
        case HARD_SWISH: return x <= -3 ? W(0) : x >= 3 ? g : g * (x / 3 + W(0.5));
        case ELU: return x > 0 ? g : g * a * exp(x);
        case SOFTPLUS: return a * x > b ? g : g * sigmoid(a * x);
        case LEAKY_RELU: return x < 0 ? a * g : x >= 0 ? g : W(0);
        case POW: return a == 0 ? W(0) : g * a * pow(x, a - 1);
        case CLIP: return x >= a && x <= b ? g : W(0);
        default: return g / a;
    }
}

#define FLOAT_KERNELS(T) \
    extern "C" __global__ void apply_##T(Function function, Terms terms, const T *input, T *output, int64 count) { \
        GRID_LOOP(i, count) output[i] = T(value<Wide<T>>(function, terms.a, terms.b, Wide<T>(input[i]))); \
    } \
    extern "C" __global__ void derive_##T( \
        Function function, Terms terms, const T *gradient, T *output, int64 count, const T *saved) { \
        GRID_LOOP(i, count) { \
            output[i] = T(slope<Wide<T>>(function, terms.a, terms.b, Wide<T>(gradient[i]), Wide<T>(saved[i]))); \
        } \
    } \
    extern "C" __global__ void cast_##T(Untyped from, T *to, int64 count) { \
        GRID_LOOP(i, count) to[i] = rounded<T>(from.read(i)); \
    }
FOR_FLOATS(FLOAT_KERNELS)

#define INTEGER_KERNELS(T) \
    extern "C" __global__ void cast_##T(Untyped from, T *to, int64 count) { \
        GRID_LOOP(i, count) to[i] = T(from.is_float() ? whole(from.read(i)) : from.integer(i)); \
    }
FOR_INTEGERS(INTEGER_KERNELS)

extern "C" __global__ void cast_bool(Untyped from, uint8 *to, int64 count) {
    GRID_LOOP(i, count) to[i] = from.read(i) != 0;
}
