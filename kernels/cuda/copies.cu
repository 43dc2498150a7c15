// Many small copies in one launch: a row of blocks for each.
#include "common.cuh"

// As in copies.rs.
constexpr int MOST_COPIES = 128;

struct Copy {
    uint64 from, to;
    int64 bytes;
};

struct Copies {
    Copy each[MOST_COPIES];
};

template <typename Word> __device__ void copy_words(Copy copy) {
    const Word *from = reinterpret_cast<const Word *>(copy.from);
    GRID_LOOP(index, copy.bytes / int64(sizeof(Word))) reinterpret_cast<Word *>(copy.to)[index] = from[index];
}

extern "C" __global__ void copy_many(const __grid_constant__ Copies copies) {
    Copy copy = copies.each[blockIdx.y];
    uint64 offsets = copy.from | copy.to | copy.bytes;
    if (offsets % 16 == 0) copy_words<uint4>(copy);
    else if (offsets % 4 == 0) copy_words<uint32>(copy);
    else copy_words<uint8>(copy);
}
