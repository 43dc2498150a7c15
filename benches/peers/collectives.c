/* MPI's side of mpi.py: collectives OP fresh|step BYTES...
 * Follows the method of `ringops bench`, and prints the microseconds for each size. */
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>

#define BATCHES 7
#define BATCH_MICROSECONDS 5600.0
#define PAGE 4096
#define HUGE_PAGE (2 << 20)

enum op { ALL_REDUCE, ALL_GATHER, ALL_TO_ALL, REDUCE_SCATTER, BROADCAST, BARRIER };
static const char *names[] = {"all_reduce", "all_gather", "all_to_all", "reduce_scatter", "broadcast", "barrier"};

static enum op op;
static int rank, ranks, times_whole_step;
static uint32_t block, inputs, outputs, round_number;
static float *input, *output;
static volatile float seen;

static double microseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return 1e6 * now.tv_sec + 1e-3 * now.tv_nsec;
}

/* The same numbers, at the same cost, as in cli/bench/collective.rs. */
static inline float element(uint32_t owner, uint32_t index, uint32_t round) {
    uint32_t stream = (owner + round * 5) * 668265263u;
    return (int)((index * 2654435761u + stream) >> 27) + 1;
}

static void communicate(void) {
    if (op == ALL_REDUCE) MPI_Allreduce(input, output, block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else if (op == ALL_GATHER) MPI_Allgather(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
    else if (op == ALL_TO_ALL) MPI_Alltoall(input, block, MPI_FLOAT, output, block, MPI_FLOAT, MPI_COMM_WORLD);
    else if (op == REDUCE_SCATTER) MPI_Reduce_scatter_block(input, output, block, MPI_FLOAT, MPI_SUM, MPI_COMM_WORLD);
    else if (op == BROADCAST) MPI_Bcast(input, block, MPI_FLOAT, round_number % ranks, MPI_COMM_WORLD);
    else MPI_Barrier(MPI_COMM_WORLD);
}

static float right_answer(uint32_t index) {
    uint32_t start = op == ALL_TO_ALL || op == REDUCE_SCATTER ? rank * block : 0;
    if (op == BROADCAST) return element(round_number % ranks, index, round_number);
    if (op == ALL_GATHER || op == ALL_TO_ALL) return element(index / block, start + index % block, round_number);
    float total = 0;
    for (int owner = 0; owner < ranks; owner++) total += element(owner, start + index, round_number);
    return total;
}

/* Leaves the slowest rank's time in the calls in spent[0], and in all in spent[1]. */
static void batch(long calls, double spent[2]) {
    MPI_Barrier(MPI_COMM_WORLD);
    double began = microseconds();
    for (spent[0] = 0; calls > 0; calls--) {
        uint32_t round = ++round_number, count = inputs, owner = rank;
        for (uint32_t index = 0; index < count; index++) input[index] = element(owner, index, round);
        if (!times_whole_step) spent[0] -= microseconds() - began;
        communicate();
        if (!times_whole_step) spent[0] += microseconds() - began;
        unsigned char folded = 0;
        for (size_t byte = 0; byte < outputs * sizeof(float); byte += 64) folded ^= ((unsigned char *)output)[byte];
        seen = folded;
    }
    spent[1] = microseconds() - began;
    MPI_Allreduce(MPI_IN_PLACE, spent, 2, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
}

static int by_value(const void *left, const void *right) {
    return *(const double *)left < *(const double *)right ? -1 : 1;
}

/* Large buffers get huge pages, as those of ringops and numpy do. The kernel copies them faster. */
static float *allocate(size_t count) {
    size_t bytes = count * sizeof(float), page = bytes < HUGE_PAGE ? PAGE : HUGE_PAGE;
    size_t room = (bytes / page + 1) * page;
    float *start = aligned_alloc(page, room);
    if (page == HUGE_PAGE) madvise(start, room, MADV_HUGEPAGE);
    return start;
}

static double median_time(size_t bytes) {
    uint32_t parts = op == ALL_REDUCE || op == BROADCAST ? 1 : ranks;
    block = op == BARRIER ? 0 : bytes < 4 * parts ? 1 : bytes / 4 / parts;
    inputs = op == ALL_GATHER ? block : block * parts;
    outputs = op == REDUCE_SCATTER ? block : block * parts;
    input = allocate(inputs);
    output = op == BROADCAST ? input : allocate(outputs);

    double spent[2], means[BATCHES];
    batch(1, spent);
    for (uint32_t index = 0; index < outputs; index++) {
        if (output[index] != right_answer(index)) MPI_Abort(MPI_COMM_WORLD, 1);
    }
    long calls = 1;
    for (int long_batches = 0; long_batches < 2; long_batches++) {
        batch(calls, spent);
        if (spent[1] < BATCH_MICROSECONDS) calls *= 2, long_batches = -1;
    }
    for (int index = 0; index < BATCHES; index++) {
        batch(calls, spent);
        means[index] = spent[times_whole_step] / calls;
    }
    if (output != input) free(output);
    free(input);
    qsort(means, BATCHES, sizeof(double), by_value);
    return means[BATCHES / 2];
}

int main(int count, char **words) {
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    while (op < BARRIER && strcmp(words[1], names[op]) != 0) op++;
    times_whole_step = strcmp(words[2], "step") == 0;
    for (int word = 3; word < count; word++) {
        double time = median_time(strtoull(words[word], NULL, 10));
        if (rank == 0) printf("{\"time_us\": %f}\n", time);
    }
    return MPI_Finalize();
}
