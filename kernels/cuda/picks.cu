// Single elements of each row: the one that a label names, or the largest ones.
#include "numbers.cuh"

struct Labelled {
    int64 classes, stride, ignored;
};

struct Lines {
    int64 count, len, step;
};

// An element's place in the wanted order, which is that of kernels/cpu/picks.rs.
struct Entry {
    int64 key, index;

    __device__ bool precedes(Entry other) const { return key < other.key || (key == other.key && index < other.index); }
};

constexpr int64 LARGEST = 0x7fffffffffffffffll;

__device__ inline int64 key_of(Untyped input, int64 at) {
    if (!input.is_float()) return input.integer(at);
    double value = input.read(at);
    int64 magnitude = __double_as_longlong(fabs(value));
    return value != value ? LARGEST : value < 0 ? -magnitude : magnitude;
}

// A warp takes a line, and reads it once for each result. `flip` has all bits set to start with the largest.
template <typename Word>
__device__ void top(Lines lines, int64 count, int64 flip, Untyped input, Word *values, int64 *indices) {
    WARP_LOOP(line, lines.count) {
        int64 outer = line / lines.step * lines.step, inner = line % lines.step;
        int64 from = outer * lines.len + inner, to = outer * count + inner;
        Entry last{~LARGEST, -1};
        for (int64 rank = 0; rank < count; ++rank) {
            Entry best{LARGEST, LARGEST};
            for (int64 index = threadIdx.x % WARP; index < lines.len; index += WARP) {
                Entry entry{key_of(input, from + index * lines.step) ^ flip, index};
                if (last.precedes(entry) && entry.precedes(best)) best = entry;
            }
            for (int distance = WARP / 2; distance > 0; distance /= 2) {
                Entry other{
                    __shfl_xor_sync(ALL_LANES, best.key, distance), __shfl_xor_sync(ALL_LANES, best.index, distance)};
                if (other.precedes(best)) best = other;
            }
            last = best;
            if (threadIdx.x % WARP == 0) {
                values[to + rank * lines.step] = input.at<Word>(from + best.index * lines.step);
                indices[to + rank * lines.step] = best.index;
            }
        }
    }
}

#define KERNELS(bytes, Word) \
    extern "C" __global__ void copy_labelled_##bytes( \
        Labelled layout, Fault fault, const int64 *labels, int64 rows, int64 is_to_matrix, const Word *from, Word *to) { \
        GRID_LOOP(row, rows) { \
            int64 label = labels[row]; \
            if (label == layout.ignored) continue; \
            if (label < 0 || label >= layout.classes) { \
                fault.report(label, row, layout.classes); \
                continue; \
            } \
            int64 element = row * layout.stride + label; \
            to[is_to_matrix ? element : row] = from[is_to_matrix ? row : element]; \
        } \
    } \
    extern "C" __global__ void top_##bytes( \
        Lines lines, int64 count, int64 flip, Untyped input, Word *values, int64 *indices) { \
        top(lines, count, flip, input, values, indices); \
    }
FOR_ELEMENT_WORDS(KERNELS)
