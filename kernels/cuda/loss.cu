// The kernels of loss.cuh that work row by row, and those that stream a loss without extras.
#include "loss.cuh"

__device__ int64 summary_words(const Shard &shard) { return shard.extended ? 6 : 4; }

extern "C" __global__ void loss_summarise(Shard shard, const void *logits, const WideMass *masses, double *summaries) {
    WARP_LOOP(row, shard.rows) {
        WideMass mass = WideMass::none();
        for (int64 index = threadIdx.x % WARP; index < shard.segments; index += WARP) {
            mass.merge(masses[row * shard.segments + index]);
        }
        mass.merge_warp();
        if (threadIdx.x % WARP == 0) {
            Row own = summarise_row(shard, row, logits, mass);
            double *words = summaries + row * summary_words(shard);
            *reinterpret_cast<Summary *>(words) = {own.mass.max, own.mass.sum, own.target, shard.label(row)};
            if (shard.extended) words[4] = own.mass.tilt, words[5] = own.mass.total;
        }
    }
}

// Writes `log_sums` or, if that is null, the recipes for Softmax.
extern "C" __global__ void loss_finish(
    Shard shard, const double *summaries, void *losses, double *log_sums, Recipe *recipes
) {
    GRID_LOOP(row, shard.rows) {
        Row whole = {WideMass::none(), 0};
        int64 first_label = 0;
        bool labels_differ = false;
        for (int64 rank = 0; rank < shard.ranks; ++rank) {
            const double *words = summaries + (rank * shard.rows + row) * summary_words(shard);
            Summary part = *reinterpret_cast<const Summary *>(words);
            if (rank == 0) first_label = part.label;
            if (part.label != first_label) shard.labels_differ.report(row, rank), labels_differ = true;
            whole.mass.merge({part.max, part.sum, shard.extended ? words[4] : 0, shard.extended ? words[5] : 0});
            whole.target += part.target;
        }
        finish_row(shard, row, whole, labels_differ, losses, log_sums);
        if (!log_sums) {
            double share = exp(whole.target - whole.mass.max) / whole.mass.sum;
            recipes[row] = {max(shard.column(row), ELSEWHERE), whole.mass.max, 1 / whole.mass.sum, share};
        }
    }
}

// One block of LARGEST_BLOCK threads, so the order of the sum is fixed.
extern "C" __global__ void __launch_bounds__(LARGEST_BLOCK)
    loss_reduce(Shard shard, const double *losses, int64 mean, void *total, double *divisor) {
    __shared__ double sums[WARP], counts[WARP];
    double sum = 0, count = 0;
    GRID_LOOP(row, shard.rows) sum += losses[row], count += shard.column(row) != IGNORED;
    sum = WideMass::warp_sum(sum), count = WideMass::warp_sum(count);
    if (threadIdx.x % WARP == 0) sums[threadIdx.x / WARP] = sum, counts[threadIdx.x / WARP] = count;
    __syncthreads();
    if (threadIdx.x >= WARP) return;
    sum = WideMass::warp_sum(sums[threadIdx.x]), count = WideMass::warp_sum(counts[threadIdx.x]);
    if (threadIdx.x != 0) return;
    *divisor = mean ? count : 1;
    shard.store(shard.loss_dtype, total, 0, sum / *divisor);
}

// One of `softmax` and `log_sums` is null.
extern "C" __global__ void loss_derive(
    Shard shard, Upstream upstream, const void *logits, const void *softmax, const double *log_sums, Recipe *recipes
) {
    GRID_LOOP(row, shard.rows) {
        Kept kept = {log_sums ? log_sums[row << shard.extended] : 0, shard.extended ? log_sums[2 * row + 1] : 0};
        recipes[row] = derive_row(shard, row, logits, softmax, kept, upstream);
    }
}

#define STREAMING_KERNELS(T)                                                                                 \
    SCANNER(loss_scan_plain_##T, T, false)                                                                   \
    WRITER(loss_from_logits_plain_##T, T, true, false)                                                       \
    WRITER(loss_from_softmax_plain_##T, T, false, false)

FOR_FLOATS(STREAMING_KERNELS)
