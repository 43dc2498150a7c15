// The passes over class centres; kernels/centres.rs describes them. A warp takes a row, and each
// thread four neighbouring columns at a time. A row that is read twice comes from the cache.
#include "numbers.cuh"

// As in kernels/arguments/centres.rs.
constexpr double LEAST_LENGTH = 1e-12;

template <typename T> struct alignas(4 * sizeof(T)) Quad {
    T values[4];
};

// `Parameters` in centres.rs.
struct Selection {
    const int64 *indices;  // Null for every row in order.
    int64 count, table_rows, width;
    int64 packed;          // Whether every row of every matrix is made of aligned quads.
    Fault bad_index;

    __device__ bool admits(int64 index, int64 position, int64 limit) const {
        if (index < 0 || index >= limit) bad_index.report(index, position, limit);
        return index >= 0 && index < limit;
    }
};

// `Descent` in kernels/arguments/centres.rs.
struct Descent {
    double rate, momentum, weight_decay;
    int64 nesterov;
};

#define EACH(i) _Pragma("unroll") for (int i = 0; i < 4; ++i)

// A thread's part of any row. Columns past the end read as 0.
template <bool PACKED> struct Columns {
    int64 width;

    template <typename Visit> __device__ void each_quad(Visit visit) const {
#pragma unroll(PACKED ? 4 : 1)
        for (int64 at = threadIdx.x % WARP * 4; at < width; at += WARP * 4) visit(at);
    }

    template <typename T> __device__ Quad<Wide<T>> load(const T *row, int64 at) const {
        Quad<Wide<T>> wide;
        if constexpr (PACKED) {
            Quad<T> quad = *reinterpret_cast<const Quad<T> *>(row + at);
            EACH(i) wide.values[i] = Wide<T>(quad.values[i]);
        } else {
            EACH(i) wide.values[i] = at + i < width ? Wide<T>(row[at + i]) : 0;
        }
        return wide;
    }

    template <typename T> __device__ void store(T *row, int64 at, const Quad<Wide<T>> &wide) const {
        if constexpr (PACKED) {
            Quad<T> quad;
            EACH(i) quad.values[i] = T(wide.values[i]);
            *reinterpret_cast<Quad<T> *>(row + at) = quad;
        } else {
            EACH(i) if (at + i < width) row[at + i] = T(wide.values[i]);
        }
    }
};

// The sum of a warp's quads, in all of its threads.
template <typename W> __device__ W total(const Quad<W> &quad) {
    W sum = (quad.values[0] + quad.values[1]) + (quad.values[2] + quad.values[3]);
    for (int distance = WARP / 2; distance > 0; distance /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    return sum;
}

// Writes unit rows or, given their gradient in `slopes`, the gradient of the rows.
template <bool GRADIENT, bool PACKED, typename T, typename Output>
__device__ void normalise(const Selection &selection, const Wide<T> *table, const T *slopes, Output *output) {
    using W = Wide<T>;
    Columns<PACKED> columns = {selection.width};
    WARP_LOOP(position, selection.count) {
        int64 index = selection.indices ? selection.indices[position] : position, start = position * columns.width;
        if (!selection.admits(index, position, selection.table_rows)) continue;
        const W *row = table + index * columns.width;
        Quad<W> squares = {}, dots = {};
        columns.each_quad([&](int64 at) {
            Quad<W> x = columns.load(row, at);
            EACH(i) squares.values[i] += product(x.values[i], x.values[i]);
            if constexpr (GRADIENT) {
                Quad<W> slope = columns.load(slopes + start, at);
                EACH(i) dots.values[i] += product(x.values[i], slope.values[i]);
            }
        });
        W length = sqrt(total(squares)), least = W(LEAST_LENGTH), inverse = 1 / (length < least ? least : length);
        W along = !GRADIENT || length < least ? 0 : product(product(total(dots), inverse), inverse);
        columns.each_quad([&](int64 at) {
            Quad<W> x = columns.load(row, at);
            if constexpr (GRADIENT) {
                Quad<W> slope = columns.load(slopes + start, at);
                EACH(i) x.values[i] = slope.values[i] - product(x.values[i], along);
            }
            EACH(i) x.values[i] = product(x.values[i], inverse);
            columns.store(output + start, at, x);
        });
    }
}

// The warp of a row's first entry adds up all of its entries. `velocity` may be null.
template <bool PACKED, typename W>
__device__ void descend(
    const Selection &selection, const Descent &descent, const int64 *positions, const W *values, W *table, W *velocity
) {
    Columns<PACKED> columns = {selection.width};
    W rate = W(descent.rate), momentum = W(descent.momentum), decay = W(descent.weight_decay);
    WARP_LOOP(first, selection.count) {
        int64 index = selection.indices[first], start = index * columns.width, end = first;
        bool leads = first == 0 || selection.indices[first - 1] != index;
        if (!leads || !selection.admits(index, first, selection.table_rows)) continue;
        while (end < selection.count && selection.indices[end] == index &&
               selection.admits(positions[end], end, selection.count)) {
            ++end;
        }
        columns.each_quad([&](int64 at) {
            Quad<W> x = columns.load(table + start, at), slope, speed = {};
            if (velocity) speed = columns.load(velocity + start, at);
            EACH(i) slope.values[i] = product(decay, x.values[i]);
#pragma unroll 1
            for (int64 entry = first; entry < end; ++entry) {
                Quad<W> part = columns.load(values + positions[entry] * columns.width, at);
                EACH(i) slope.values[i] += part.values[i];
            }
            if (velocity) {
                EACH(i) {
                    W next = speed.values[i] = product(momentum, speed.values[i]) + slope.values[i];
                    slope.values[i] = descent.nesterov ? product(momentum, next) + slope.values[i] : next;
                }
                columns.store(velocity + start, at, speed);
            }
            EACH(i) x.values[i] -= product(rate, slope.values[i]);
            columns.store(table + start, at, x);
        });
    }
}

#define NORMALISERS(T)                                                                                       \
    extern "C" __global__ void centres_normalise_##T(Selection selection, const Wide<T> *table, T *units) {  \
        if (selection.packed) normalise<false, true, T>(selection, table, nullptr, units);                   \
        else normalise<false, false, T>(selection, table, nullptr, units);                                   \
    }                                                                                                        \
    extern "C" __global__ void centres_normalise_grad_##T(                                                   \
        Selection selection, const Wide<T> *table, const T *slopes, Wide<T> *output) {                       \
        if (selection.packed) normalise<true, true, T>(selection, table, slopes, output);                    \
        else normalise<true, false, T>(selection, table, slopes, output);                                    \
    }
FOR_FLOATS(NORMALISERS)

#define DESCENT(W)                                                                                           \
    extern "C" __global__ void centres_descend_##W(                                                          \
        Selection selection, Descent descent, const int64 *positions, const W *values, W *table, W *velocity) { \
        if (selection.packed) descend<true>(selection, descent, positions, values, table, velocity);         \
        else descend<false>(selection, descent, positions, values, table, velocity);                         \
    }
DESCENT(float32)
DESCENT(float64)
