// A loss whose gradient is made in the forward pass. A loss with extras is bound by arithmetic, and is
// faster in the separate steps.
#include "loss.cuh"

// What the other columns' gradients depend on, besides their own mass.
struct RowFacts {
    int64 column;  // IGNORED for a bad label too.
    double target, weight;
};

// These two are not inlined, so that their float64 arithmetic is compiled once and costs the loops no registers.
__device__ __noinline__ RowFacts read_row(const Shard &shard, const Upstream &upstream, const void *logits) {
    int64 row = blockIdx.x, column = shard.is_out_of_range(row) ? IGNORED : shard.column(row);
    double target = column < 0 ? 0 : shard.target(shard.load(shard.dtype, logits, row * shard.classes + column));
    return {column, target, row_weight(shard, row, upstream)};
}

// Writes the loss, what is kept, and the gradient in the label's column.
__device__ __noinline__ void finish_label(
    const Shard &shard, const Upstream &upstream, void *logits, WideMass mass, void *losses, double *log_sums
) {
    int64 row = blockIdx.x;
    Kept kept = finish_row(shard, row, summarise_row(shard, row, logits, mass), false, losses, log_sums);
    Recipe recipe = derive_row(shard, row, logits, nullptr, kept, upstream);
    int64 column = shard.column(row);
    if (column >= 0) shard.store(shard.dtype, logits, row * shard.classes + column, recipe.at_column);
}

// Both passes of a lone rank, with a block for each row. The gradient replaces the logits.
//
// The work in float64 takes a third as long as both passes, so it has the first warp to itself and runs beside them.
template <typename T>
__device__ void train(const Shard &shard, const Upstream &upstream, T *logits, void *losses, double *log_sums) {
    using W = Wide<T>;
    __shared__ WideMass masses[LARGEST_BLOCK / WARP];
    __shared__ RowFacts facts;
    T *row = logits + blockIdx.x * shard.classes;
    int64 column = shard.column(blockIdx.x);
    Segment<T, true> segment(row, shard.classes, 0, column, true);
    int warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    if (threadIdx.x == 0) facts = read_row(shard, upstream, logits);
    WideMass part = warp == 0 ? WideMass::none() : segment.template scan<false>(shard, row, column);
    if (lane == 0) masses[warp] = part;
    __syncthreads();
    bool has_part = lane > 0 && lane < blockDim.x / WARP;
    if (warp == 0) {
        WideMass mass = has_part ? masses[lane] : WideMass::none();
        mass.merge_warp();
        if (lane == 0) finish_label(shard, upstream, logits, mass, losses, log_sums);
        return;
    }
    // The label takes the first warp's place.
    Mass<W, false> mass = Mass<W, false>::none();
    if (has_part) mass = {W(masses[lane].max), W(masses[lane].sum)};
    if (lane == 0 && facts.column >= 0) mass.add(W(facts.target));
    mass.merge_warp();
    segment.template write<true, false>(shard, {facts.column, mass.max, W(facts.weight) / mass.sum}, row, row);
}

// `values` is aligned for packs.
template <typename T> __device__ void rescale(Untyped factor, int64 count, T *values) {
    constexpr int SIZE = Pack<T>::SIZE;
    Wide<T> by = Wide<T>(factor.read());
    if (by == 1) return;
    GRID_LOOP(index, count / SIZE) {
        Pack<T> pack;
        pack.bits = reinterpret_cast<uint4 *>(values)[index];
#pragma unroll
        for (int i = 0; i < SIZE; ++i) pack.values[i] = T(Wide<T>(pack.values[i]) * by);
        reinterpret_cast<uint4 *>(values)[index] = pack.bits;
    }
    GRID_LOOP(index, count % SIZE) values[count - 1 - index] = T(Wide<T>(values[count - 1 - index]) * by);
}

#define KERNELS(T)                                                                                           \
    extern "C" __global__ void __launch_bounds__(LARGEST_BLOCK) loss_train_plain_##T(                        \
        const __grid_constant__ Shard shard, const __grid_constant__ Upstream upstream, T *logits,           \
        void *losses, double *log_sums                                                                       \
    ) {                                                                                                      \
        train(shard, upstream, logits, losses, log_sums);                                                    \
    }                                                                                                        \
    extern "C" __global__ void loss_rescale_##T(Untyped factor, int64 count, T *values) {                    \
        rescale(factor, count, values);                                                                      \
    }

FOR_FLOATS(KERNELS)
