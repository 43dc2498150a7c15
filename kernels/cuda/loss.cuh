// Cross entropy over sharded classes. kernels/loss.rs describes the steps, and kernels/cpu/loss/
// has the same arithmetic for the host.
//
// Two kernels stream the logits, a warp for each segment of a row: `scan` and `write`. The others
// handle the label's column, once for each row and in float64, so one of each serves every dtype.
// They are in three files, so that a first call compiles little that it does not need.
#pragma once
#include "numbers.cuh"

// As in loss.rs. It is fixed, so that a row's result does not depend on how many rows there are.
constexpr int SEGMENT_BYTES = 16384;
// As in loss.rs: the threads of `loss_reduce`, and the most of `train`.
constexpr int LARGEST_BLOCK = 1024;

// In place of a column: another rank has the label, or the row does not count.
constexpr int64 ELSEWHERE = -1, IGNORED = -2;

// In the order of `DType`.
enum DType : int64 { FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

__device__ double not_a_number() { return __longlong_as_double(0x7ff8000000000000ll); }

// In place of the log-sum of a row with a bad label, whose loss is NaN and whose gradient is 0.
__device__ double void_row() { return __longlong_as_double(0x7ff0000000000000ll); }

// `Parameters` in loss.rs.
struct Shard {
    const void *labels;
    const int64 *class_counts;  // Null with one rank.
    DType dtype;
    DType loss_dtype;  // Of the losses, or of their gradient.
    int64 rows, classes, segments, rank, ranks, label_bytes, ignores, ignore_index;
    double angle_factor, angle_offset, cosine_offset, scale, largest_cosine;
    int64 extended;  // Whether there are `Extras`. Otherwise these three are 0.
    double smoothing, z_loss, softcap;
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

    __device__ bool is_out_of_range(int64 row) const {
        return column(row) == ELSEWHERE && (label(row) < 0 || label(row) >= classes_before(ranks));
    }

    __device__ int64 checked_column(int64 row) const {
        if (is_out_of_range(row)) bad_label.report(label(row), row, classes_before(ranks));
        return column(row);
    }

    __device__ bool bends(double cosine) const {
        return (angle_factor != 1 || angle_offset != 0) && isfinite(cosine);
    }

    __device__ double angle(double cosine) const { return angle_factor * acos(cosine) + angle_offset; }

    __device__ double target(double cosine) const {
        if (softcap != 0) return as_streamed(softcap * tanh(cosine / softcap));
        if (bends(cosine)) cosine = cos(angle(fmin(fmax(cosine, -1.0), 1.0)));
        return as_streamed((cosine - cosine_offset) * scale);
    }

    __device__ double slope(double cosine) const {
        if (softcap != 0) return 1 - tanh(cosine / softcap) * tanh(cosine / softcap);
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

// A product in which a logit of -inf, whose share is 0, gives 0.
template <typename W> __device__ W weighted(W share, W value) { return share == 0 ? 0 : share * value; }

// The sum of exp(z - max) over some logits. `max` starts finite, so that -inf adds 0 and not NaN.
// If EXTENDED, `tilt` is the sum of exp(z - max) * (z - max), and `total` that of z.
template <typename W, bool EXTENDED> struct Mass {
    W max, sum, tilt, total;

    __device__ static Mass none() { return {LOWEST<W>, 0, 0, 0}; }

    __device__ void raise(W top) {
        top = fmax(top, max);
        W decay = exponential(max - top);
        if (EXTENDED) tilt = weighted(decay, tilt + sum * (max - top));
        sum *= decay;
        max = top;
    }

    // `z` is at most `max`.
    __device__ void add_below(W z) {
        W share = exponential(z - max);
        sum += share;
        if (EXTENDED) tilt += weighted(share, z - max), total += z;
    }

    __device__ void add(W z) {
        raise(z);
        add_below(z);
    }

    __device__ void merge(Mass other) {
        raise(other.max);
        other.raise(max);
        sum += other.sum, tilt += other.tilt, total += other.total;
    }

    __device__ static W warp_sum(W value) {
        for (int step = WARP / 2; step > 0; step /= 2) value += __shfl_xor_sync(ALL_LANES, value, step);
        return value;
    }

    __device__ void merge_warp() {
        W top = max;
        for (int step = WARP / 2; step > 0; step /= 2) top = fmax(top, __shfl_xor_sync(ALL_LANES, top, step));
        raise(top);
        sum = warp_sum(sum);
        if (EXTENDED) tilt = warp_sum(tilt), total = warp_sum(total);
    }

    __device__ Mass<double, true> widened() const { return {max, sum, tilt, total}; }
};

using WideMass = Mass<double, true>;

// `Summary` in kernels/arguments/loss.rs. With extras, a mass's `tilt` and `total` follow it.
struct Summary {
    double max, sum, target;
    int64 label;
};

// What is known of a row, on one rank or on all.
struct Row {
    WideMass mass;
    double target;
};

// What the backward pass needs of a row. In memory, `entropy` is there only with extras.
struct Kept {
    double log_sum, entropy;
};

// `UpstreamParameters` in loss.rs. Both gradients are of `loss_dtype`.
struct Upstream {
    const void *losses;
    int64 stride;           // 0 if all rows have one gradient.
    const double *divisor;  // May be null, as may `entropies`.
    const void *entropies;
};

// How `write` makes a row: `at_column` in the label's column, and elsewhere, with d = z - shift,
// exp(d) * (factor + slant * d) + offset, times the slope of the soft cap.
struct Recipe {
    int64 column;
    double shift, factor, at_column, slant, offset;
};

// Turns a stored logit into `z`. It is rounded before the maximum is subtracted, so that the
// largest gives exactly 0.
template <typename W, bool EXTENDED> struct Scaler {
    W scale, cap, inverse_cap;

    __device__ Scaler(const Shard &shard)
        : scale(shard.scale), cap(shard.softcap), inverse_cap(EXTENDED && cap != 0 ? 1 / cap : 0) {}

    __device__ W operator()(W logit) const {
        if (!EXTENDED) return product(logit, scale);
        return cap == 0 ? logit : product(cap, tanh(logit * inverse_cap));
    }

    __device__ W slope(W z) const { return cap == 0 ? 1 : (1 - z * inverse_cap) * (1 + z * inverse_cap); }
};

template <typename T> struct Pack {
    static constexpr int SIZE = 16 / sizeof(T);
    union {
        uint4 bits;
        T values[SIZE];
        uint32 words[4];
    };

    __device__ void round_from(const Wide<T> (&wide)[SIZE]) {
#pragma unroll
        for (int i = 0; i < SIZE; ++i) values[i] = T(wide[i]);
    }
};

#if __CUDA_ARCH__ >= 800
// A single conversion takes a turn of the unit that `exponential` keeps busy, and that of a pair does not.
template <> __device__ void Pack<bfloat16>::round_from(const float (&wide)[SIZE]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(words[i]) : "f"(wide[2 * i + 1]), "f"(wide[2 * i]));
}
#endif

// One warp's part of a row or, if WHOLE, the row of all a block's warps but the first. Whatever the row's own address, its
// segments meet on cache lines. Most elements lie in aligned packs. The rest are loose: those before
// the first pack and after the last, and those of the pack with the label's column.
template <typename T, bool WHOLE> struct Segment {
    static constexpr int SIZE = Pack<T>::SIZE;
    // The 16-byte loads that a thread has in flight. A whole row has no other block beside it to hide them.
    static constexpr int LOADS = WHOLE ? 8 : 4;
    int64 body;                // The column of the first pack. The other members count from it.
    int begin, end, packs;
    int label_pack;            // Negative if no pack has the label's column.

    __device__ static int lanes() { return WHOLE ? blockDim.x - WARP : WARP; }
    __device__ static int lane() { return WHOLE ? threadIdx.x - WARP : threadIdx.x % WARP; }

    __device__ Segment(const T *row, int64 classes, int64 index, int64 column, bool packed) {
        int64 length = WHOLE ? classes : int64(SEGMENT_BYTES / sizeof(T));
        int64 lead = (0 - uint64(row)) % 128 / sizeof(T);
        body = min(classes, lead + index * length);
        begin = index == 0 ? -int(body) : 0;
        end = int(min(classes - body, length));
        packs = packed ? end / SIZE : 0;
        label_pack = column >= body && column - body < packs * SIZE ? int(column - body) / SIZE : -1;
    }

    // Calls `visit(column)` for this lane's loose elements.
    template <typename Visit> __device__ void each_loose(Visit visit) const {
        int before = -begin, labelled = label_pack < 0 ? 0 : SIZE;
#pragma unroll 1
        for (int index = lane(); index < before + labelled + end - packs * SIZE; index += lanes()) {
            int rest = index - before;
            int skipped = rest < 0 ? 0 : rest < labelled ? label_pack * SIZE : packs * SIZE - labelled;
            visit(body + skipped + rest);
        }
    }

    // Calls `visit(index, pack)` for this lane's packs.
    template <bool BACKWARDS, typename Visit> __device__ void each_pack(const T *row, Visit visit) const {
        const uint4 *from = reinterpret_cast<const uint4 *>(row + body);
        int stride = LOADS * lanes(), first = lane() + (BACKWARDS ? (packs - 1) / stride * stride : 0);
#pragma unroll 1
        for (; BACKWARDS ? first >= 0 : first < packs; first += BACKWARDS ? -stride : stride) {
            Pack<T> loaded[LOADS];
#pragma unroll
            for (int load = 0; load < LOADS; ++load) {
                int index = first + load * lanes();
                loaded[load].bits = index < packs ? from[index] : uint4{};
            }
#pragma unroll
            for (int load = 0; load < LOADS; ++load) {
                int index = first + load * lanes();
                if (index < packs && index != label_pack) visit(index, loaded[load]);
            }
        }
    }

    // The mass of this warp's elements, without the label's column.
    template <bool EXTENDED> __device__ WideMass scan(const Shard &shard, const T *row, int64 column) const {
        using W = Wide<T>;
        Scaler<W, EXTENDED> scaled(shard);
        Mass<W, EXTENDED> mass = Mass<W, EXTENDED>::none();
        each_pack<false>(row, [&](int, const Pack<T> &pack) {
            W z[SIZE], top = mass.max;
#pragma unroll
            for (int i = 0; i < SIZE; ++i) {
                z[i] = scaled(W(pack.values[i]));
                top = fmax(top, z[i]);
            }
            mass.raise(top);
#pragma unroll
            for (int i = 0; i < SIZE; ++i) mass.add_below(z[i]);
        });
        each_loose([&](int64 at) {
            if (at != column) mass.add(scaled(W(row[at])));
        });
        mass.merge_warp();
        return mass.widened();
    }

    // Follows the recipe. `to` may be `from`, which holds logits if EXPONENTIATE, else Softmax. A
    // whole row has just been scanned, so it starts at the end, which is still in the nearest cache.
    // Its label's column is left to the caller.
    template <bool EXPONENTIATE, bool EXTENDED>
    __device__ void write(const Shard &shard, const Recipe &recipe, const T *from, T *to) const {
        using W = Wide<T>;
        Scaler<W, EXTENDED> scaled(shard);
        int64 column = recipe.column;
        W shift = W(recipe.shift), factor = W(recipe.factor), slant = W(recipe.slant), offset = W(recipe.offset);
        auto map = [&](T value) {
            W z = scaled(W(value)), share = EXPONENTIATE ? exponential(z - shift) : W(value);
            return EXTENDED ? (share * factor + weighted(share, z - shift) * slant + offset) * scaled.slope(z)
                            : share * factor;
        };
        each_pack<WHOLE>(from, [&](int index, const Pack<T> &pack) {
            W wide[SIZE];
#pragma unroll
            for (int i = 0; i < SIZE; ++i) wide[i] = map(pack.values[i]);
            Pack<T> result;
            result.round_from(wide);
            if (column == IGNORED) result.bits = {};
            uint4 *place = reinterpret_cast<uint4 *>(to + body) + index;
            // What has been written must not push out of the cache what is still to be read.
            if (WHOLE) __stcs(place, result.bits);
            else *place = result.bits;
        });
        each_loose([&](int64 at) {
            if (at != column) to[at] = T(column == IGNORED ? W(0) : map(from[at]));
            else if (!WHOLE) to[at] = rounded<T>(recipe.at_column);
        });
    }
};

// Adds the label's column to the mass of this rank's others.
__device__ Row summarise_row(const Shard &shard, int64 row, const void *logits, WideMass mass) {
    int64 column = shard.checked_column(row);
    if (column < 0) return {mass, 0};
    double target = shard.target(shard.load(shard.dtype, logits, row * shard.classes + column));
    mass.add(target);
    return {mass, target};
}

// Writes a row's loss and, unless `log_sums` is null, what is kept of it.
__device__ Kept finish_row(
    const Shard &shard, int64 row, const Row &whole, bool labels_differ, void *losses, double *log_sums
) {
    const WideMass &mass = whole.mass;
    double log_mass = log(mass.sum), loss = log_mass - (whole.target - mass.max);
    Kept kept = {mass.max + log_mass, log_mass - mass.tilt / mass.sum};
    if (shard.smoothing != 0) {
        double uniform = kept.log_sum - mass.total / shard.classes_before(shard.ranks);
        loss = (1 - shard.smoothing) * loss + shard.smoothing * uniform;
    }
    if (shard.z_loss != 0) loss += shard.z_loss * kept.log_sum * kept.log_sum;
    if (shard.column(row) == IGNORED) loss = kept.entropy = 0;
    if (labels_differ || shard.is_out_of_range(row)) loss = kept.entropy = not_a_number(), kept.log_sum = void_row();
    shard.store(shard.loss_dtype, losses, row, loss);
    if (log_sums) log_sums[row << shard.extended] = kept.log_sum;
    if (log_sums && shard.extended) log_sums[2 * row + 1] = kept.entropy;
    return kept;
}

// The factor of a row's softmax in its gradient.
__device__ double row_weight(const Shard &shard, int64 row, const Upstream &upstream) {
    double weight = shard.load(shard.loss_dtype, upstream.losses, row * upstream.stride) * shard.scale;
    return upstream.divisor ? weight / *upstream.divisor : weight;
}

// The recipe for a row's gradient: from `kept` and `logits` or, unless it is null, from `softmax`.
// Then `logits` may be null where no margin needs them.
__device__ Recipe derive_row(
    const Shard &shard, int64 row, const void *logits, const void *softmax, Kept kept, const Upstream &upstream
) {
    if (kept.log_sum == void_row()) return {IGNORED};
    double weight = row_weight(shard, row, upstream);
    Recipe recipe = {shard.checked_column(row), softmax ? 0 : shard.as_streamed(kept.log_sum)};
    // The extras add p * (extra + slant * (z - log_sum)) + offset, where p is the softmax.
    double extra = 0, slant = 0;
    if (shard.extended) {
        slant = upstream.entropies ? -shard.load(shard.loss_dtype, upstream.entropies, row) : 0;
        extra = 2 * shard.z_loss * kept.log_sum * weight + slant * kept.entropy;
        recipe.offset = -weight * shard.smoothing / shard.classes_before(shard.ranks);
    }
    // What the shift loses in rounding goes into the factors.
    double lost = recipe.shift - kept.log_sum, correction = exp(lost);
    recipe.factor = correction * (weight + extra + slant * lost);
    recipe.slant = correction * slant;
    if (recipe.column >= 0) {
        int64 at = row * shard.classes + recipe.column;
        double cosine = logits ? shard.load(shard.dtype, logits, at) : 0;
        double distance = shard.target(cosine) - kept.log_sum;
        double share = softmax ? shard.load(shard.dtype, softmax, at) : exp(distance);
        double grad = (share - 1 + shard.smoothing) * weight;
        if (shard.extended) grad += weighted(share, extra + slant * distance) + recipe.offset;
        recipe.at_column = grad * shard.slope(cosine);
    }
    return recipe;
}

template <typename T, bool EXTENDED> __device__ void scan(const Shard &shard, const T *logits, WideMass *masses) {
    WARP_LOOP(item, shard.rows * shard.segments) {
        int64 row = item / shard.segments, column = shard.column(row);
        const T *from = logits + row * shard.classes;
        Segment<T, false> segment(from, shard.classes, item - row * shard.segments, column, true);
        WideMass mass = segment.template scan<EXTENDED>(shard, from, column);
        if (threadIdx.x % WARP == 0) masses[item] = mass;
    }
}

template <typename T, bool EXPONENTIATE, bool EXTENDED>
__device__ void write(const Shard &shard, const T *input, const Recipe *recipes, T *output) {
    bool aligned_alike = (uint64(input) ^ uint64(output)) % 16 == 0;
    WARP_LOOP(item, shard.rows * shard.segments) {
        int64 row = item / shard.segments;
        T *to = output + row * shard.classes;
        Segment<T, false> segment(to, shard.classes, item - row * shard.segments, recipes[row].column, aligned_alike);
        segment.template write<EXPONENTIATE, EXTENDED>(shard, recipes[row], input + row * shard.classes, to);
    }
}

#define SCANNER(name, T, EXTENDED)                                                                           \
    extern "C" __global__ void name(Shard shard, const T *logits, WideMass *masses) {                        \
        scan<T, EXTENDED>(shard, logits, masses);                                                            \
    }

#define WRITER(name, T, EXPONENTIATE, EXTENDED)                                                              \
    extern "C" __global__ void name(Shard shard, const T *input, const Recipe *recipes, T *output) {         \
        write<T, EXPONENTIATE, EXTENDED>(shard, input, recipes, output);                                     \
    }
