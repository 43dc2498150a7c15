// Functions of two tensors, and strided copies. An output may be an input, so nothing here is __restrict__.
#include "walk.cuh"

enum Binary : uint32 { ADD, SUB, MUL, DIV, MAX, MIN, POW, PRELU, EQUAL, NOT_EQUAL, LESS, LESS_EQUAL };

// `Sum` is the type to add and multiply in; for integers it is unsigned, so that they wrap.
template <typename Sum, typename W> __device__ W value(Binary function, W x, W y) {
    switch (function) {
        case ADD: return Sum(x) + Sum(y);
        case SUB: return Sum(x) - Sum(y);
        case MUL: return Sum(x) * Sum(y);
        case MAX: return x > y || x != x ? x : y;
        case MIN: return x < y || x != x ? x : y;
        case EQUAL: return x == y;
        case NOT_EQUAL: return x != y;
        case LESS: return x < y;
        default: return x <= y;
    }
}

template <typename W> __device__ W float_value(Binary function, W x, W y) {
    if (function == PRELU) return x > 0 ? x : x * y;
    return function == DIV ? x / y : function == POW ? pow(x, y) : value<W>(function, x, y);
}

template <typename W> __device__ W slope(Binary function, bool by_x, W g, W x, W y) {
    switch (function) {
        case ADD: return g;
        case SUB: return by_x ? g : -g;
        case MUL: return g * (by_x ? y : x);
        case DIV: return by_x ? g / y : -g * (x / y) / y;
        case MAX:
        case MIN: return x == y ? W(0.5) * g : ((function == MAX) == by_x ? x > y : y > x) ? g : W(0);
        case POW:
            if (by_x) return y == 0 ? W(0) : g * y * pow(x, y - 1);
            return x == 0 && y >= 0 ? W(0) : g * log(x) * pow(x, y);
        case PRELU: return by_x ? (x > 0 ? g : g * y) : (x > 0 ? W(0) : g * x);
        default: return 0;
    }
}

#define BINARY(T, formula) \
    extern "C" __global__ void binary_##T(Walk walk, Binary function, const T *x, const T *y, T *output) { \
        GRID_LOOP(i, walk.count) { \
            Places at = walk.places(i); \
            output[i] = T(formula(function, Wide<T>(x[at.first]), Wide<T>(y[at.second]))); \
        } \
    }

#define INTEGER_KERNELS(T) BINARY(T, value<uint64>)
FOR_INTEGERS(INTEGER_KERNELS)

#define FLOAT_KERNELS(T) \
    BINARY(T, float_value) \
    extern "C" __global__ void binary_grad_##T( \
        Walk walk, Binary function, int64 side, const T *gradient, const T *x, const T *y, T *output) { \
        GRID_LOOP(i, walk.count) { \
            Places at = walk.places(i); \
            output[i] = T(slope(function, side == 0, Wide<T>(gradient[i]), Wide<T>(x[at.first]), Wide<T>(y[at.second]))); \
        } \
    }
FOR_FLOATS(FLOAT_KERNELS)

#define COPY(bytes, Word) \
    extern "C" __global__ void copy_strided_##bytes(Walk walk, const Word *from, Word *to) { \
        GRID_LOOP(i, walk.count) { \
            Places at = walk.places(i); \
            to[at.second] = from[at.first]; \
        } \
    }
FOR_ELEMENT_WORDS(COPY)
