// `Walk` in arguments/walk.rs.
#pragma once
#include "numbers.cuh"

constexpr int AXES = 9;

struct Places {
    int64 first, second;
};

struct Walk {
    int64 count, rank, dims[AXES], strides[2][AXES];

    // Where the element of this number lies on each side.
    __device__ Places places(int64 number) const {
        Places places{0, 0};
#pragma unroll
        for (int axis = 0; axis < AXES; ++axis) {
            int64 outer = axis + 1 < rank ? number / dims[axis] : 0, index = number - outer * dims[axis];
            places.first += index * strides[0][axis];
            places.second += index * strides[1][axis];
            if (outer == 0) break;
            number = outer;
        }
        return places;
    }
};
