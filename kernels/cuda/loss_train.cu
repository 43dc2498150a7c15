// A loss whose gradient is made in the forward pass. A loss with extras is bound by arithmetic, and is
// faster in the separate steps.
#include "loss.cuh"

// Not inlined, so that its float64 arithmetic is compiled once and costs `train`'s loops no registers.
__device__ __noinline__ Recipe train_row(
    const Shard &shard, const Upstream &upstream, const void *logits, WideMass mass, void *losses, double *log_sums
) {
    int64 row = blockIdx.x;
    Kept kept = finish_row(shard, row, summarise_row(shard, row, logits, mass), false, losses, log_sums);
    return derive_row(shard, row, logits, nullptr, kept, upstream);
}

// Both passes of a lone rank, with a block for each row. The gradient replaces the logits.
template <typename T>
__device__ void train(const Shard &shard, const Upstream &upstream, T *logits, void *losses, double *log_sums) {
    __shared__ WideMass masses[LARGEST_BLOCK / WARP];
    __shared__ Recipe recipe;
    T *row = logits + blockIdx.x * shard.classes;
    int64 column = shard.column(blockIdx.x);
    Segment<T, true> segment(row, shard.classes, 0, column, true);
    WideMass mass = segment.template scan<false>(shard, row, column);
    if (threadIdx.x % WARP == 0) masses[threadIdx.x / WARP] = mass;
    __syncthreads();
    if (threadIdx.x < WARP) {
        mass = threadIdx.x < blockDim.x / WARP ? masses[threadIdx.x] : WideMass::none();
        mass.merge_warp();
        if (threadIdx.x == 0) recipe = train_row(shard, upstream, logits, mass, losses, log_sums);
    }
    __syncthreads();
    segment.template write<true, false>(shard, recipe, row, row);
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
