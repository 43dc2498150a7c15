// Reduces blocks in their order. The bits are those of kernels/cpu/reduce.
#include "numbers.cuh"

// In the order of `Reduction`'s variants.
enum Reduction : int32 { SUM, MAX, MIN, PROD, AVG, BIT_AND, BIT_OR, BIT_XOR };

// `Blocks` in kernels/arguments/blocks.rs.
struct Blocks {
    uint64 first;
    int64 stride, sources, own;
    uint64 input, output;
    int64 count;
};

using int16 = short;

// `Float8Format` in tensor/float8.rs, which explains the parameters.
template <uint32 FRACTION_BITS, uint32 BIAS, uint32 LARGEST, uint32 TOO_LARGE, uint32 NAN_BITS> struct Float8 {
    static constexpr uint32 SIGN = 0x80, DROPPED = 23 - FRACTION_BITS, REBIAS = (127 - BIAS) << 23;
    static constexpr uint32 SUBNORMAL_BASE = REBIAS + ((1 + DROPPED) << 23);
    uint8 bits;

    __device__ explicit Float8(float value) {
        uint32 wide = __float_as_uint(value) & 0x7fffffff;
        uint32 magnitude = wide < REBIAS + (1 << 23)
            ? __float_as_uint(__fadd_rn(__uint_as_float(wide), __uint_as_float(SUBNORMAL_BASE))) - SUBNORMAL_BASE
            : (wide - REBIAS + (1 << (DROPPED - 1)) - 1 + (wide >> DROPPED & 1)) >> DROPPED;
        if (magnitude > LARGEST) magnitude = TOO_LARGE;
        if (__float_as_uint(value) >> 31 && (magnitude != 0 || NAN_BITS != SIGN)) magnitude |= SIGN;
        bits = value != value ? uint8(NAN_BITS) : uint8(magnitude);
    }

    __device__ explicit operator float() const {
        uint32 magnitude = bits & 0x7f, wide = (magnitude << DROPPED) + REBIAS;
        if (bits == NAN_BITS || magnitude > LARGEST) {
            wide = magnitude == TOO_LARGE ? 0x7f800000 : 0x7fffffff;
        } else if (magnitude >> FRACTION_BITS == 0) {
            wide = __float_as_uint(__uint_as_float(SUBNORMAL_BASE + magnitude) - __uint_as_float(SUBNORMAL_BASE));
        }
        return __uint_as_float(wide | (bits & SIGN) << 24);
    }
};
using float8_e4m3fn = Float8<3, 7, 0x7e, 0x7e, 0x7f>;
using float8_e4m3fnuz = Float8<3, 8, 0x7f, 0x80, 0x80>;
using float8_e5m2 = Float8<2, 15, 0x7b, 0x7c, 0x7f>;
using float8_e5m2fnuz = Float8<2, 16, 0x7f, 0x80, 0x80>;

template <typename Part> struct Complex { Part real, imaginary; };
using complex64 = Complex<float>;
using complex128 = Complex<double>;

__device__ inline float sum(float a, float b) { return __fadd_rn(a, b); }
__device__ inline double sum(double a, double b) { return __dadd_rn(a, b); }
__device__ inline float quotient(float a, int64 b) { return __fdiv_rn(a, float(b)); }
__device__ inline double quotient(double a, int64 b) { return __ddiv_rn(a, double(b)); }

// Every NaN becomes the one with all bits but the sign, which narrowing keeps so.
__device__ inline float canonical(float a) { return a != a ? __uint_as_float(~0u >> 1) : a; }
__device__ inline double canonical(double a) { return a != a ? __longlong_as_double(~0ull >> 1) : a; }

template <typename T> __device__ T element(const Blocks &blocks, int64 source, int64 index) {
    uint64 start = source == blocks.own ? blocks.input : blocks.first + source * blocks.stride;
    return reinterpret_cast<const T *>(start)[index];
}

// Each `reduced_*` gives the result at one index. `Total` is the type that it accumulates in.
template <typename T, typename Total> __device__ T reduced_float(const Blocks &blocks, Reduction reduction, int64 index) {
    Total total = Total(element<T>(blocks, 0, index));
    for (int64 source = 1; source < blocks.sources; source++) {
        Total next = Total(element<T>(blocks, source, index));
        switch (reduction) {
        case MAX: total = next != next || next > total ? next : total; break;
        case MIN: total = next != next || next < total ? next : total; break;
        case PROD: total = product(total, next); break;
        default: total = sum(total, next);
        }
    }
    return T(canonical(reduction == AVG ? quotient(total, blocks.sources) : total));
}

template <typename T, typename Part> __device__ T reduced_complex(const Blocks &blocks, Reduction reduction, int64 index) {
    T total = element<T>(blocks, 0, index);
    for (int64 source = 1; source < blocks.sources; source++) {
        T next = element<T>(blocks, source, index);
        Part a = total.real, b = total.imaginary, c = next.real, d = next.imaginary;
        total = reduction == PROD ? T{sum(product(a, c), -product(b, d)), sum(product(a, d), product(b, c))}
                                  : T{sum(a, c), sum(b, d)};
    }
    if (reduction == AVG) total = T{quotient(total.real, blocks.sources), quotient(total.imaginary, blocks.sources)};
    return T{canonical(total.real), canonical(total.imaginary)};
}

// The exact sum, divided toward zero. It is kept as high * 2^32 + low, since it can exceed 64 bits.
template <typename T, typename Total> __device__ T integer_average(const Blocks &blocks, int64 index) {
    int64 high = 0, low = 0, divisor = blocks.sources;
    for (int64 source = 0; source < divisor; source++) {
        Total next = element<T>(blocks, source, index);
        high += int64(next >> 32);
        low += int64(next & 0xffffffff);
    }
    bool is_negative = high + (low >> 32) < 0;
    if (is_negative) {
        high = -high;
        low = -low;
    }
    uint64 upper = high + (low >> 32), lower = (upper % divisor << 32) + (low & 0xffffffff);
    uint64 magnitude = (upper / divisor << 32) + lower / divisor;
    return T(is_negative ? 0 - magnitude : magnitude);
}

// Sums and products wrap.
template <typename T, typename Total> __device__ T reduced_integer(const Blocks &blocks, Reduction reduction, int64 index) {
    if (reduction == AVG) return integer_average<T, Total>(blocks, index);
    T total = element<T>(blocks, 0, index);
    for (int64 source = 1; source < blocks.sources; source++) {
        T next = element<T>(blocks, source, index);
        switch (reduction) {
        case MAX: total = next > total ? next : total; break;
        case MIN: total = next < total ? next : total; break;
        case PROD: total = T(uint64(total) * uint64(next)); break;
        case BIT_AND: total &= next; break;
        case BIT_OR: total |= next; break;
        case BIT_XOR: total ^= next; break;
        default: total = T(uint64(total) + uint64(next));
        }
    }
    return total;
}

#define DEFINE(T, family, Total) \
    extern "C" __global__ void reduce_blocks_##T(Blocks blocks, Reduction reduction) { \
        GRID_LOOP(index, blocks.count) { \
            reinterpret_cast<T *>(blocks.output)[index] = reduced_##family<T, Total>(blocks, reduction, index); \
        } \
    }
#define FLOAT(T) DEFINE(T, float, Wide<T>)
#define FLOAT8(T) DEFINE(T, float, float)
#define INTEGER(T) DEFINE(T, integer, int64)
FOR_FLOATS(FLOAT)
FLOAT8(float8_e4m3fn) FLOAT8(float8_e4m3fnuz) FLOAT8(float8_e5m2) FLOAT8(float8_e5m2fnuz)
FOR_INTEGERS(INTEGER)
INTEGER(int16) INTEGER(uint16) INTEGER(uint32)
DEFINE(uint64, integer, uint64)
DEFINE(complex64, complex, float)
DEFINE(complex128, complex, double)
