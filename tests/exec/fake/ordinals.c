// Selects the GPU that the argument names, and prints what it then sees of the GPUs.

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int cudaGetDeviceCount(int *count);
int cudaSetDevice(int gpu);
int cudaGetDevice(int *gpu);
int cudaDeviceGetAttribute(int *value, int attribute, int gpu);
int cudaPointerGetAttributes(int *attributes, void *pointer);
int cudaGetDriverEntryPoint(const char *name, void **function, long flags, int *status);
int cuDeviceGet(int *device, int index);

static void *find_current(void *gpu) { return cudaGetDevice(gpu), NULL; }

int main(int count, char **arguments, char **variables) {
    int gpu = atoi(arguments[1]), current, elsewhere, attribute, device, memory, pointer[8], properties[8] = {1, 0, 1, gpu};
    int (*create)(int *, size_t, const int *, long);
    pthread_t thread;
    // As setting a title does.
    for (; *variables; variables++) memset(*variables, 0, strlen(*variables));
    cudaGetDeviceCount(&count);
    if (cudaSetDevice(gpu)) return printf("no GPU %d of %d\n", gpu, count), 0;
    cudaGetDevice(&current);
    pthread_create(&thread, NULL, find_current, &elsewhere);
    pthread_join(thread, NULL);
    cudaPointerGetAttributes(pointer, NULL);
    cudaDeviceGetAttribute(&attribute, 70, gpu);
    cuDeviceGet(&device, gpu);
    cudaGetDriverEntryPoint("cuMemCreate", (void **)&create, 0, NULL);
    create(&memory, 1, properties, 0);
    printf("GPU %d of %d, pointer on %d, other thread on %d; ", current, count, pointer[1], elsewhere);
    printf("really %d, %d and %d\n", attribute - 70, device, memory);
}
