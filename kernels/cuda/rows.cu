// Moves rows. Kernels that only copy count widths and strides in their own words.
#include "numbers.cuh"

constexpr int64 NO_ROW = -1;

struct Table {
    int64 rows, width, start, limit, wrap;
};

struct Indices {
    const void *values;
    int64 element_size;
    int64 count;
    Fault fault;

    __device__ int64 row(int64 position, const Table &table) const {
        int64 given = element_size == 4 ? static_cast<const int32 *>(values)[position]
                                        : static_cast<const int64 *>(values)[position];
        int64 index = given < 0 ? given + table.wrap : given;
        if (index < 0 || (table.limit >= 0 && index >= table.limit)) {
            fault.report(given, position, table.limit);
            return NO_ROW;
        }
        int64 local = index - table.start;
        return local >= 0 && local < table.rows ? local : NO_ROW;
    }
};

#define COPY_KERNELS(bytes, Word) \
    extern "C" __global__ void copy_columns_##bytes( \
        const Word *from, int64 from_stride, Word *to, int64 to_stride, int64 rows, int64 width) { \
        GRID_LOOP(i, rows * width) { \
            int64 row = i / width, column = i - row * width; \
            to[row * to_stride + column] = from[row * from_stride + column]; \
        } \
    } \
    extern "C" __global__ void gather_##bytes(Table table, Indices indices, const Word *values, Word *output) { \
        int64 threads_per_row = max(table.width, 1ll); \
        GRID_LOOP(i, indices.count * threads_per_row) { \
            int64 position = i / threads_per_row, column = i - position * threads_per_row; \
            int64 row = indices.row(position, table); \
            if (table.width > 0) output[i] = row == NO_ROW ? Word{} : values[row * table.width + column]; \
        } \
    }
FOR_ELEMENT_WORDS(COPY_KERNELS)
COPY_KERNELS(16, uint4)

extern "C" __global__ void one_hot(Table table, Indices indices, float *output) {
    GRID_LOOP(i, indices.count) {
        int64 row = indices.row(i, table);
        if (row != NO_ROW) output[i * table.rows + row] = 1;
    }
}

struct Entry {
    int64 row, position;
};

extern "C" __global__ void list_rows(Table table, Indices indices, Entry *entries) {
    GRID_LOOP(i, indices.count) entries[i] = Entry{indices.row(i, table), i};
}

// One pass of a stable merge sort by row, over sorted runs of `run` entries, a power of two. An
// entry moves past those of the neighbouring run that belong before it.
extern "C" __global__ void merge_rows(const Entry *from, Entry *to, int64 count, int64 run) {
    GRID_LOOP(i, count) {
        Entry entry = from[i];
        int64 own = i & -run, neighbour = min(own ^ run, count);
        int64 first_row_after = entry.row + (neighbour < own);
        int64 low = neighbour, high = min(neighbour + run, count);
        while (low < high) {
            int64 middle = (low + high) / 2;
            if (from[middle].row < first_row_after) low = middle + 1;
            else high = middle;
        }
        to[(own & ~run) + (i - own) + (low - neighbour)] = entry;
    }
}

// The threads of a row's first entry add up all of its entries.
#define SUM_ROWS(T) \
    extern "C" __global__ void sum_rows_##T( \
        const Entry *entries, int64 count, int64 width, const T *gradient, T *table) { \
        GRID_LOOP(i, count * width) { \
            int64 first = i / width, column = i - first * width, row = entries[first].row; \
            if (row == NO_ROW || (first > 0 && entries[first - 1].row == row)) continue; \
            Wide<T> sum = 0; \
            for (int64 next = first; next < count && entries[next].row == row; ++next) { \
                sum += Wide<T>(gradient[entries[next].position * width + column]); \
            } \
            table[row * width + column] = T(sum); \
        } \
    }
FOR_FLOATS(SUM_ROWS)
