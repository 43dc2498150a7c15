// Cross entropy over sharded classes. kernels/loss.rs describes the steps, and kernels/cpu/loss/
// has the same arithmetic for the host.
//
// Two kernels stream the logits, a warp for each segment of a row: `scan` and `write`. The others
// handle the label's column, once for each row and in float64, so one of each serves every dtype.
#include "numbers.cuh"

// As in loss.rs. It is fixed, so that a row's result does not depend on how many rows there are.
constexpr int SEGMENT_BYTES = 16384;
// The 16-byte loads that a thread has in flight.
constexpr int LOADS = 4;

// In place of a column: another rank has the label, or the row does not count.
constexpr int64 ELSEWHERE = -1, IGNORED = -2;

// In the order of `DType`.
enum DType : int64 { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// `Parameters` in loss.rs.
struct Shard {
    const void *labels;
    const int64 *class_counts;  // Null with one rank.
    DType dtype;
    DType loss_dtype;  // Of the losses, or of their gradient.
    int64 rows, classes, segments, rank, ranks, label_bytes, ignores, ignore_index;
    double angle_factor, angle_offset, cosine_offset, scale, largest_cosine;
    Fault bad_label, labels_differ;

    __device__ static double load(DType dtype, const void *floats, int64 at) {
        if (dtype == FLOAT16) return to_double(static_cast<const float16 *>(floats)[at]);
        if (dtype == BFLOAT16) return to_double(static_cast<const bfloat16 *>(floats)[at]);
        if (dtype == FLOAT32) return static_cast<const float *>(floats)[at];
        return static_cast<const double *>(floats)[at];
    }

    __device__ static void store(DType dtype, void *floats, int64 at, double value) {
        if (dtype == FLOAT16) static_cast<float16 *>(floats)[at] = rounded<float16>(value);
        if (dtype == BFLOAT16) static_cast<bfloat16 *>(floats)[at] = rounded<bfloat16>(value);
        if (dtype == FLOAT32) static_cast<float *>(floats)[at] = value;
        if (dtype == FLOAT64) static_cast<double *>(floats)[at] = value;
    }

    // Rounds to the type that `scan` and `write` compute in.
    __device__ double as_streamed(double value) const { return dtype == FLOAT64 ? value : float(value); }

    __device__ int64 label(int64 row) const {
        if (label_bytes == 8) return static_cast<const int64 *>(labels)[row];
        return static_cast<const int32 *>(labels)[row];
    }

    __device__ int64 classes_before(int64 end) const {
        if (!class_counts) return end * classes;
        int64 sum = 0;
#pragma unroll 1
        for (int64 other = 0; other < end; ++other) sum += class_counts[other];
        return sum;
    }

    __device__ int64 column(int64 row) const {
        int64 wanted = label(row), start = classes_before(rank);
        if (ignores && wanted == ignore_index) return IGNORED;
        return wanted >= start && wanted - start < classes ? wanted - start : ELSEWHERE;
    }

    __device__ int64 checked_column(int64 row) const {
        int64 found = column(row), wanted = label(row), total = classes_before(ranks);
        if (found != IGNORED && (wanted < 0 || wanted >= total)) bad_label.report(wanted, row, total);
        return found;
    }

    __device__ bool bends(double cosine) const {
        return (angle_factor != 1 || angle_offset != 0) && isfinite(cosine);
    }

    __device__ double angle(double cosine) const { return angle_factor * acos(cosine) + angle_offset; }

    __device__ double target(double cosine) const {
        if (bends(cosine)) cosine = cos(angle(fmin(fmax(cosine, -1.0), 1.0)));
        return as_streamed((cosine - cosine_offset) * scale);
    }

    __device__ double slope(double cosine) const {
        if (!bends(cosine)) return 1;
        cosine = fmin(fmax(cosine, -largest_cosine), largest_cosine);
        return angle_factor * sin(angle(cosine)) / sqrt((1 - cosine) * (1 + cosine));
    }
};

__device__ double exponential(double x) { return exp(x); }
__device__ float exponential(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504f));
    return result;
}

template <typename W> constexpr W LOWEST = sizeof(W) == 4 ? -3.4028234663852886e38 : -1.7976931348623157e308;

// The sum of exp(z - max) over some logits. `max` starts finite, so that -inf adds 0 and not NaN.
template <typename W> struct Mass {
    W max, sum;

    __device__ static Mass none() { return {LOWEST<W>, 0}; }

    __device__ void raise(W top) {
        top = fmax(top, max);
        sum *= exponential(max - top);
        max = top;
    }

    __device__ void add(W other_max, W other_sum) {
        raise(other_max);
        sum += other_sum * exponential(other_max - max);
    }

    __device__ void merge_warp() {
        W top = max;
        for (int step = WARP / 2; step > 0; step /= 2) top = fmax(top, __shfl_xor_sync(ALL_LANES, top, step));
        raise(top);
        for (int step = WARP / 2; step > 0; step /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, step);
    }
};

// `Summary` in kernels/arguments/loss.rs.
struct Summary {
    double max, sum, target;
    int64 label;
};

// How `write` makes a row: `at_column` in the label's column, and multiples of `factor` elsewhere.
struct Recipe {
    int64 column;
    double shift, factor, at_column;
};

template <typename T> struct Pack {
    static constexpr int SIZE = 16 / sizeof(T);
    union {
        uint4 bits;
        T values[SIZE];
    };
};

// One warp's part of a row. Whatever the row's own address, its segments meet on cache lines.
// Most elements lie in aligned packs. The rest are loose: those before the first pack and after
// the last, and those of the pack with the label's column.
template <typename T> struct Segment {
    static constexpr int SIZE = Pack<T>::SIZE;
    int64 body;                // The column of the first pack. The other members count from it.
    int begin, end, packs;
    int label_pack;            // Negative if no pack has the label's column.

    __device__ Segment(const T *row, int64 classes, int64 index, int64 column, bool packed) {
        constexpr int64 LENGTH = SEGMENT_BYTES / sizeof(T);
        int64 lead = (0 - uint64(row)) % 128 / sizeof(T);
        body = min(classes, lead + index * LENGTH);
        begin = index == 0 ? -int(body) : 0;
        end = int(min(classes - body, LENGTH));
        packs = packed ? end / SIZE : 0;
        label_pack = column >= body && column - body < packs * SIZE ? int(column - body) / SIZE : -1;
    }

    // Calls `visit(column)` for this lane's loose elements.
    template <typename Visit> __device__ void each_loose(Visit visit) const {
        int lane = threadIdx.x % WARP, before = -begin, labelled = label_pack < 0 ? 0 : SIZE;
#pragma unroll 1
        for (int index = lane; index < before + labelled + end - packs * SIZE; index += WARP) {
            int rest = index - before;
            int skipped = rest < 0 ? 0 : rest < labelled ? label_pack * SIZE : packs * SIZE - labelled;
            visit(body + skipped + rest);
        }
    }

    // Calls `visit(index, pack)` for this lane's packs.
    template <typename Visit> __device__ void each_pack(const T *row, Visit visit) const {
        const uint4 *from = reinterpret_cast<const uint4 *>(row + body);
#pragma unroll 1
        for (int first = threadIdx.x % WARP; first < packs; first += LOADS * WARP) {
            Pack<T> loaded[LOADS];
#pragma unroll
            for (int load = 0; load < LOADS; ++load) {
                int index = first + load * WARP;
                loaded[load].bits = index < packs ? from[index] : uint4{};
            }
#pragma unroll
            for (int load = 0; load < LOADS; ++load) {
                int index = first + load * WARP;
                if (index < packs && index != label_pack) visit(index, loaded[load]);
            }
        }
    }
};

// The mass of each segment, without the label's column. Scaled logits are rounded before the
// maximum is subtracted, so that the largest gives exactly 0.
template <typename T> __device__ void scan(const Shard &shard, const T *logits, Mass<double> *masses) {
    using W = Wide<T>;
    constexpr int SIZE = Pack<T>::SIZE;
    W scale = W(shard.scale);
    WARP_LOOP(item, shard.rows * shard.segments) {
        int64 row = item / shard.segments, column = shard.column(row);
        const T *from = logits + row * shard.classes;
        Segment<T> segment(from, shard.classes, item - row * shard.segments, column, true);
        Mass<W> mass = Mass<W>::none();
        segment.each_pack(from, [&](int, const Pack<T> &pack) {
            W z[SIZE], top = mass.max;
#pragma unroll
            for (int i = 0; i < SIZE; ++i) {
                z[i] = product(W(pack.values[i]), scale);
                top = fmax(top, z[i]);
            }
            mass.raise(top);
#pragma unroll
            for (int i = 0; i < SIZE; ++i) mass.sum += exponential(z[i] - mass.max);
        });
        segment.each_loose([&](int64 at) {
            if (at != column) mass.add(product(W(from[at]), scale), 1);
        });
        mass.merge_warp();
        if (threadIdx.x % WARP == 0) masses[item] = {mass.max, mass.sum};
    }
}

extern "C" __global__ void loss_summarise(
    Shard shard, const void *logits, const Mass<double> *masses, Summary *summaries
) {
    WARP_LOOP(row, shard.rows) {
        Mass<double> mass = Mass<double>::none();
        for (int64 index = threadIdx.x % WARP; index < shard.segments; index += WARP) {
            Mass<double> part = masses[row * shard.segments + index];
            mass.add(part.max, part.sum);
        }
        mass.merge_warp();
        if (threadIdx.x % WARP == 0) {
            int64 column = shard.checked_column(row);
            double target = 0;
            if (column >= 0) {
                target = shard.target(shard.load(shard.dtype, logits, row * shard.classes + column));
                mass.add(target, 1);
            }
            summaries[row] = {mass.max, mass.sum, target, shard.label(row)};
        }
    }
}

// Writes `log_sums` or, if that is null, the recipes for Softmax.
extern "C" __global__ void loss_finish(
    Shard shard, const Summary *summaries, void *losses, double *log_sums, Recipe *recipes
) {
    GRID_LOOP(row, shard.rows) {
        Mass<double> mass = Mass<double>::none();
        double target = 0;
        for (int64 rank = 0; rank < shard.ranks; ++rank) {
            Summary part = summaries[rank * shard.rows + row];
            if (part.label != summaries[row].label) shard.labels_differ.report(row, rank);
            mass.add(part.max, part.sum);
            target += part.target;
        }
        int64 column = shard.column(row);
        double log_mass = log(mass.sum);
        shard.store(shard.loss_dtype, losses, row, column == IGNORED ? 0 : log_mass - (target - mass.max));
        if (log_sums) {
            log_sums[row] = mass.max + log_mass;
        } else {
            double share = exp(target - mass.max) / mass.sum;
            recipes[row] = {max(column, ELSEWHERE), mass.max, 1 / mass.sum, share};
        }
    }
}

// The recipes for the gradient: from `log_sums` and `logits` or, if `log_sums` is null, from
// `softmax`. `logits` may be null where no margin needs them.
extern "C" __global__ void loss_derive(
    Shard shard, const void *logits, const void *softmax, const double *log_sums, const void *loss_grad,
    Recipe *recipes
) {
    GRID_LOOP(row, shard.rows) {
        double weight = shard.load(shard.loss_dtype, loss_grad, row) * shard.scale;
        Recipe recipe = {shard.checked_column(row), 0, weight, 0};
        if (log_sums) {
            recipe.shift = shard.as_streamed(log_sums[row]);
            recipe.factor *= exp(recipe.shift - log_sums[row]);
        }
        if (recipe.column >= 0) {
            int64 at = row * shard.classes + recipe.column;
            double cosine = logits ? shard.load(shard.dtype, logits, at) : 0;
            double share =
                log_sums ? exp(shard.target(cosine) - log_sums[row]) : shard.load(shard.dtype, softmax, at);
            recipe.at_column = (share - 1) * weight * shard.slope(cosine);
        }
        recipes[row] = recipe;
    }
}

// Follows the recipes. `output` may be `input`, which holds logits if EXPONENTIATE, else Softmax.
template <typename T, bool EXPONENTIATE>
__device__ void write(const Shard &shard, const T *input, const Recipe *recipes, T *output) {
    using W = Wide<T>;
    bool aligned_alike = (uint64(input) ^ uint64(output)) % 16 == 0;
    W scale = W(shard.scale);
    WARP_LOOP(item, shard.rows * shard.segments) {
        int64 row = item / shard.segments, column = recipes[row].column;
        W shift = W(recipes[row].shift), factor = W(recipes[row].factor);
        const T *from = input + row * shard.classes;
        T *to = output + row * shard.classes;
        auto map = [&](T value) {
            W share = EXPONENTIATE ? exponential(product(W(value), scale) - shift) : W(value);
            return T(column == IGNORED ? W(0) : share * factor);
        };
        Segment<T> segment(to, shard.classes, item - row * shard.segments, column, aligned_alike);
        segment.each_pack(from, [&](int index, const Pack<T> &pack) {
            Pack<T> result;
#pragma unroll
            for (int i = 0; i < Pack<T>::SIZE; ++i) result.values[i] = map(pack.values[i]);
            reinterpret_cast<uint4 *>(to + segment.body)[index] = result.bits;
        });
        segment.each_loose([&](int64 at) {
            to[at] = at == column ? rounded<T>(recipes[row].at_column) : map(from[at]);
        });
    }
}

#define WRITER(name, T, EXPONENTIATE)                                                                        \
    extern "C" __global__ void name##_##T(Shard shard, const T *input, const Recipe *recipes, T *output) {   \
        write<T, EXPONENTIATE>(shard, input, recipes, output);                                               \
    }

#define STREAMING_KERNELS(T)                                                                                 \
    extern "C" __global__ void loss_scan_##T(Shard shard, const T *logits, Mass<double> *masses) {           \
        scan(shard, logits, masses);                                                                         \
    }                                                                                                        \
    WRITER(loss_from_logits, T, true)                                                                        \
    WRITER(loss_from_softmax, T, false)

FOR_FLOATS(STREAMING_KERNELS)
