// Class sampling. The launches, in order:
//   describe  this rank's header, for the ranks to exchange (only with several ranks)
//   sort      sorts each tile of labels
//   merge     joins WAYS sorted runs into one, until one is left
//   fill      writes the negatives (only for a large sample)
//   finish    remaps the labels; writes the positives, and the negatives or what replaces those of `fill`
// A launch takes the host longer than most of these take the GPU. So the block that ends the sorting goes on to
// `tally`, which keeps the distinct labels, checks them and the headers, and places each shard's.
// kernels/cpu/sample.rs explains the draw, and gives the same results.
#include "random.cuh"

// These two are also in sample.rs. `describe`, `sort` and `merge` run TILE threads a block.
constexpr int TILE = 1024;
constexpr int WAYS = 8;

constexpr uint32 WARP = 0xffffffffu;
constexpr int64 LARGEST = 0x7fffffffffffffffll;

struct Header {
    int64 num_classes, num_samples, batch, digest;
};

// What the host knows.
struct Job {
    int64 num_classes, num_samples, batch, rank, nranks, most_classes;
};

struct Faults {
    Fault samples_differ, batches_differ, labels_differ, bad_header, label_out_of_range;
};

// What `tally` finds. After a fault there are no positives and no distinct labels, and every label is
// remapped to -1, which no loss accepts.
struct Totals {
    int64 positives, distinct;
    uint64 merged_blocks;  // Of the last `merge`.
};

struct Span {
    int64 start;   // The shard's first class.
    int64 first;   // The index of its first positive among the distinct labels.
    int64 offset;  // The index of its first sample among all ranks' samples.
};

// `TallyParameters` in sample.rs.
struct Tally {
    Job job;
    const Header *headers;  // Null for one rank.
    Span *spans;            // One for each rank, and one more.
    Totals *totals;
    int64 *distinct;
    Faults faults;
};

// The first index in 0..count for which `before` is false; it is true for all earlier ones.
template <typename Before> __device__ int64 partition_point(int64 count, Before before) {
    int64 low = 0, high = count;
    while (low < high) {
        int64 middle = (low + high) >> 1;
        if (before(middle)) low = middle + 1;
        else high = middle;
    }
    return low;
}

// kernels/cpu/permutation.rs, value for value.
struct Permutation {
    static constexpr uint32 LEAST_BITS = 2, PAIR_BITS = 16, MOST_ROUNDS = 2 * (1 + PAIR_BITS / LEAST_BITS);

    uint64 size;
    uint32 bits, radix, rounds;
    const uint64 *keys;

    // The whole block constructs it together.
    __device__ Permutation(Key key, uint64 size) : size(size) {
        __shared__ uint64 round_keys[MOST_ROUNDS];
        if (threadIdx.x < MOST_ROUNDS) round_keys[threadIdx.x] = draw(key.current(), threadIdx.x) | 1ull << 32;
        __syncthreads();
        keys = round_keys;
        bits = max(uint32(63 - __clzll(size | 1)) / 2, LEAST_BITS);
        radix = max(uint32((size + (1ull << bits) - 1) >> bits), 1u << LEAST_BITS);
        rounds = 2 * max(1 + (PAIR_BITS + bits - 1) / bits, 3u);
    }

    __device__ uint32 hash(uint32 round, uint32 digit) const {
        uint64 key = keys[round];
        uint32 spread = digit * uint32(key >> 32) + uint32(key);
        return (spread ^ spread >> 16) * 0x9e3779b1u;
    }

    // `value` is below the size, or the walk might not end.
    template <bool INVERSE> __device__ uint64 apply(uint64 value) const {
        uint32 mask = (1u << bits) - 1, low = uint32(value) & mask, high = uint32(value >> bits);
        do {
            for (uint32 round = 0; round < rounds; round += 2) {
                if (INVERSE) {
                    low = (low - (hash(rounds - 1 - round, high) >> (32 - bits))) & mask;
                    high -= __umulhi(hash(rounds - 2 - round, low), radix);
                    high = min(high, high + radix);
                } else {
                    high += __umulhi(hash(round, low), radix);
                    high = min(high, high - radix);
                    low = (low + (hash(round + 1, high) >> (32 - bits))) & mask;
                }
            }
            value = uint64(high) << bits | low;
        } while (value >= size);
        return value;
    }
};

// One block.
template <typename T> __device__ void describe(Job job, const T *labels, Header *header) {
    __shared__ uint64 digest;
    if (threadIdx.x == 0) digest = 0;
    __syncthreads();
    uint64 sum = 0;
    GRID_LOOP(position, job.batch) sum += draw(int64(labels[position]), position);
    for (int step = 16; step > 0; step >>= 1) sum += __shfl_xor_sync(WARP, sum, step);
    if (threadIdx.x % 32 == 0) atomicAdd(&digest, sum);
    __syncthreads();
    if (threadIdx.x == 0) *header = {job.num_classes, job.num_samples, job.batch, int64(digest)};
}

// Copies the first of each run of equal labels, and returns their number to the whole block.
__device__ int64 keep_distinct(int64 batch, const int64 *sorted, int64 *distinct) {
    constexpr int ROWS = 8;  // A warp takes this many rows of 32 labels at a time.
    __shared__ int warp_counts[TILE / 32];
    int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    int64 count = 0;
    for (int64 base = 0; base < batch; base += TILE * ROWS) {
        int64 labels[ROWS];
        bool is_new[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            int64 position = base + (warp * ROWS + row) * 32 + lane, within = min(position, batch - 1);
            labels[row] = sorted[within];
            is_new[row] = (position < batch) & ((position == 0) | (sorted[max(within - 1, 0ll)] != labels[row]));
        }
        int places[ROWS], in_warp = 0;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            uint32 votes = __ballot_sync(WARP, is_new[row]);
            places[row] = in_warp + __popc(votes & ((1u << lane) - 1));
            in_warp += __popc(votes);
        }
        if (lane == 0) warp_counts[warp] = in_warp;
        __syncthreads();
        int running = warp_counts[lane];
        for (int step = 1; step < 32; step <<= 1) {
            int earlier = __shfl_up_sync(WARP, running, step);
            if (lane >= step) running += earlier;
        }
        int64 warp_start = count + __shfl_sync(WARP, running, warp) - in_warp;
        count += __shfl_sync(WARP, running, 31);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            if (is_new[row]) distinct[warp_start + places[row]] = labels[row];
        }
        __syncthreads();
    }
    return count;
}

// Checks that the ranks agree, and writes each shard's start, then the class total.
__device__ bool place_shards(const Job &job, const Header *headers, Span *spans, const Faults &faults) {
    int64 start = 0;
    for (int64 rank = 0; rank < job.nranks; rank++) {
        Header alone = {job.num_classes, job.num_samples, job.batch, 0};
        Header first = headers ? headers[0] : alone, header = headers ? headers[rank] : alone;
        if (header.num_samples != first.num_samples) {
            faults.samples_differ.report(rank, first.num_samples, header.num_samples);
        } else if (header.batch != first.batch) {
            faults.batches_differ.report(rank, first.batch, header.batch);
        } else if (header.digest != first.digest) {
            faults.labels_differ.report(rank);
        } else if (header.num_classes < job.num_samples || header.num_classes > job.most_classes ||
                   (rank == job.rank && header.num_classes != job.num_classes)) {
            faults.bad_header.report(rank, header.num_classes);
        } else {
            spans[rank].start = start;
            start += header.num_classes;
            continue;
        }
        return false;
    }
    spans[job.nranks].start = start;
    return true;
}

// One block.
__device__ __noinline__ void tally(const Tally &plan, const int64 *sorted) {
    const Job &job = plan.job;
    Span *spans = plan.spans;
    int64 *distinct = plan.distinct;
    int64 count = keep_distinct(job.batch, sorted, distinct);
    bool valid = true;
    if (threadIdx.x == 0) {
        *plan.totals = {};
        valid = place_shards(job, plan.headers, spans, plan.faults);
        if (valid && count > 0) {
            int64 least = distinct[0], most = distinct[count - 1], total = spans[job.nranks].start;
            valid = least >= 0 && most < total;
            if (!valid) plan.faults.label_out_of_range.report(least < 0 ? least : most, total);
        }
    }
    if (!__syncthreads_and(valid)) return;
    for (int64 rank = 1 + threadIdx.x; rank < job.nranks; rank += TILE) {
        int64 start = spans[rank].start;
        spans[rank].first = partition_point(count, [=](int64 index) { return distinct[index] < start; });
    }
    __syncthreads();
    if (threadIdx.x != 0) return;
    spans[0].first = 0;
    spans[job.nranks].first = count;
    int64 offset = 0;
    for (int64 rank = 0; rank < job.nranks; rank++) {
        spans[rank].offset = offset;
        offset += max(spans[rank + 1].first - spans[rank].first, job.num_samples);
    }
    *plan.totals = {spans[job.rank + 1].first - spans[job.rank].first, count};
}

// A bitonic sort with a label in each thread, and a block for each tile.
template <typename T> __device__ void sort(const Tally &plan, const T *labels, int64 *sorted) {
    __shared__ int64 tile[TILE];
    int thread = threadIdx.x;
    int64 batch = plan.job.batch, position = int64(blockIdx.x) * TILE + thread;
    int64 label = position < batch ? int64(labels[position]) : LARGEST;
#pragma unroll
    for (int width = 2; width <= TILE; width <<= 1) {
#pragma unroll
        for (int step = width >> 1; step > 0; step >>= 1) {
            int64 other;
            if (step < 32) {
                other = __shfl_xor_sync(WARP, label, step);
            } else {
                tile[thread] = label;
                __syncthreads();
                other = tile[thread ^ step];
                __syncthreads();
            }
            bool keeps_less = ((thread & width) == 0) == ((thread & step) == 0);
            if ((other < label) == keeps_less) label = other;
        }
    }
    if (position < batch) sorted[position] = label;
    if (position == 0) plan.totals->merged_blocks = 0;
    if (gridDim.x > 1) return;
    __syncthreads();
    tally(plan, sorted);
}

// A label finds its place by searching all runs of its group side by side; among equal labels,
// those that come earlier stay earlier. `run` is a power of two.
__device__ void merge_label(int64 position, int64 batch, int64 run, const int64 *from, int64 *to) {
    int64 label = from[position], group = position & ~(run * WAYS - 1);
    int64 before[WAYS] = {};
    for (int64 step = run; step > 0; step >>= 1) {
#pragma unroll
        for (int way = 0; way < WAYS; way++) {
            int64 probe = group + way * run + before[way] + step - 1;
            bool exists = before[way] + step <= run && probe < batch;
            int64 other = from[exists ? probe : position];
            if (exists && (other < label || (other == label && probe < position))) before[way] += step;
        }
    }
    int64 place = group;
#pragma unroll
    for (int way = 0; way < WAYS; way++) place += before[way];
    to[place] = label;
}

// A block places `share` labels, at most TILE. In the last merge, `from` is the tally's `distinct`.
extern "C" __global__ void __launch_bounds__(TILE)
    sample_merge(const __grid_constant__ Tally plan, int64 share, int64 run, const int64 *from, int64 *to) {
    int64 batch = plan.job.batch, position = blockIdx.x * share + threadIdx.x;
    if (threadIdx.x < share && position < batch) merge_label(position, batch, run, from, to);
    if (run * WAYS < batch) return;
    __threadfence();
    __syncthreads();
    bool is_last = threadIdx.x == 0 && atomicAdd(&plan.totals->merged_blocks, 1ull) == gridDim.x - 1;
    if (!__syncthreads_or(is_last)) return;
    __threadfence();
    tally(plan, to);
}

// `sampled` has at least `num_samples` elements.
template <typename T> __device__ void fill(Job job, Key key, const Totals *totals, T *sampled) {
    int64 positives = totals->positives;
    Permutation permutation(key, job.num_classes - positives);
    GRID_LOOP(index, job.num_samples - positives) sampled[positives + index] = T(permutation.apply<false>(index));
}

__device__ int64 remap(int64 label, const Span *spans, int64 nranks, const int64 *distinct, int64 count) {
    const Span &span = spans[partition_point(nranks - 1, [=](int64 at) { return spans[at + 1].start <= label; })];
    return span.offset - span.first + partition_point(count, [=](int64 at) { return distinct[at] < label; });
}

// The first `batch` items remap a label each, and the next place a positive each. Unless `is_filled`, the
// rest draw a negative each. `sampled` has `length` elements, at least `num_samples`.
template <typename T>
__device__ void finish(const Tally &plan, Key key, const T *labels, T *remapped, T *sampled, int64 length,
                       bool is_filled) {
    const Job &job = plan.job;
    int64 count = plan.totals->distinct, positives = plan.totals->positives, free = job.num_classes - positives;
    Permutation permutation(key, free);
    int64 placed = min(positives, length);
    GRID_LOOP(item, job.batch + (is_filled ? placed : max(placed, job.num_samples))) {
        if (item < job.batch) {
            remapped[item] = T(count > 0 ? remap(labels[item], plan.spans, job.nranks, plan.distinct, count) : -1);
            continue;
        }
        // After a fault the spans are not set, but then there are no positives to look at.
        int64 index = item - job.batch, start = plan.spans[job.rank].start;
        const int64 *own = plan.distinct + plan.spans[job.rank].first;
        // What is drawn in place of a positive: the free class with `below` free ones under it, which lies
        // past every positive with no more.
        auto replacement = [=](int64 positive_index) {
            int64 below = free - 1 - positive_index;
            return below + partition_point(positives, [=](int64 at) { return own[at] - start - at <= below; });
        };
        if (index >= positives) {
            int64 drawn = permutation.apply<false>(index - positives);
            int64 found = partition_point(positives, [=](int64 at) { return own[at] - start < drawn; });
            sampled[index] = T(found < positives && own[found] - start == drawn ? replacement(found) : drawn);
            continue;
        }
        int64 positive = own[index] - start;
        sampled[index] = T(positive);
        if (!is_filled || positive >= free) continue;
        int64 drawn_at = positives + int64(permutation.apply<true>(positive));
        if (drawn_at < job.num_samples) sampled[drawn_at] = T(replacement(index));
    }
}

#define KERNELS(T) \
    extern "C" __global__ void __launch_bounds__(TILE) sample_describe_##T(Job job, const T *labels, Header *header) { \
        describe(job, labels, header); \
    } \
    extern "C" __global__ void __launch_bounds__(TILE) \
        sample_sort_##T(const __grid_constant__ Tally plan, const T *labels, int64 *sorted) { \
        sort(plan, labels, sorted); \
    } \
    extern "C" __global__ void sample_fill_##T(Job job, Key key, const Totals *totals, T *sampled) { \
        fill(job, key, totals, sampled); \
    } \
    extern "C" __global__ void sample_finish_##T(Tally plan, Key key, const T *labels, T *remapped, T *sampled, \
                                                 int64 length, int64 is_filled) { \
        finish(plan, key, labels, remapped, sampled, length, is_filled); \
    }

KERNELS(int32)
KERNELS(int64)
