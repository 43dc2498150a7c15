// CUDA's runtime on a host with two GPUs, as far as ordinals go. An attribute tells which GPU was asked.

#include <string.h>

enum { GPUS = 2, INVALID_DEVICE = 101 };

static __thread int current;

static int check(int gpu) { return gpu >= 0 && gpu < GPUS ? 0 : INVALID_DEVICE; }

int cudaGetDeviceCount(int *count) { return *count = GPUS, 0; }
int cudaSetDevice(int gpu) { return check(gpu) ?: (current = gpu, 0); }
int cudaGetDevice(int *gpu) { return *gpu = current, 0; }
int cudaDeviceGetAttribute(int *value, int attribute, int gpu) { return *value = attribute + gpu, check(gpu); }
int cudaPointerGetAttributes(int *attributes, void *pointer) { return attributes[1] = current, 0; }

static int create(int *handle, size_t bytes, const int *properties, long flags) { return *handle = properties[3], 0; }

// As the real one does, it hands out a function of the driver's without going through its symbol.
int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status) {
    return *function = strcmp(name, "cuMemCreate") ? NULL : create, 0;
}
