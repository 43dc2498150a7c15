// The generator of kernels/arguments/random.rs.
#pragma once
#include "common.cuh"

__device__ inline uint64 draw(uint64 key, int64 index) {
    uint64 state = key + uint64(index + 1) * 0x9e3779b97f4a7c15ull;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9ull;
    state = (state ^ state >> 27) * 0x94d049bb133111ebull;
    return state ^ state >> 31;
}

// `Key` in kernels/arguments/random.rs.
struct Key {
    uint64 value;
    const int64 *counter;

    __device__ uint64 current() const { return counter ? draw(value, *counter) : value; }
};
