// As much of libcuda as following a stream takes. A thread runs each stream's steps in order.

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <unistd.h>

enum { STREAMS = 16, NOT_READY = 600 };

// `poll` returns whether the step is over.
struct step {
    int (*poll)(void *);
    void *argument;
    struct step *next;
};

// A stream's handle is its index.
static struct {
    struct step *first, *last;
    int is_capturing;
} streams[STREAMS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static __thread void *context;
static atomic_int is_freeing;

static void *run_streams(void *unused) {
    for (;; usleep(200)) {
        pthread_mutex_lock(&lock);
        for (int index = 0; index < STREAMS; index++)
            for (struct step *step; (step = streams[index].first) && step->poll(step->argument); free(step))
                streams[index].first = step->next;
        pthread_mutex_unlock(&lock);
    }
    return unused;
}

static void start(void) { pthread_create(&(pthread_t){0}, NULL, run_streams, NULL); }

// What is captured never runs.
void fakeEnqueue(size_t stream, int (*poll)(void *), void *argument) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    if (streams[stream].is_capturing) return;
    struct step *step = malloc(sizeof *step);
    *step = (struct step){poll, argument, NULL};
    pthread_mutex_lock(&lock);
    *(streams[stream].first ? &streams[stream].last->next : &streams[stream].first) = step;
    streams[stream].last = step;
    pthread_mutex_unlock(&lock);
}

static int is_zero(void *count) { return *(atomic_int *)count == 0; }
static int count_down(void *count) { return --*(atomic_int *)count, 1; }

// Stands for a kernel that runs until the program clears `flag`.
void fakeCompute(size_t stream, atomic_int *flag) { fakeEnqueue(stream, is_zero, flag); }
void fakeCapture(size_t stream, int is_capturing) { streams[stream].is_capturing = is_capturing; }

// An event counts its records that are still queued.
int cuEventCreate(atomic_int **event, unsigned flags) { return *event = calloc(1, sizeof **event), 0; }
int cuEventDestroy_v2(atomic_int *event) { return 0; }
int cuStreamWaitEvent(size_t stream, atomic_int *event, unsigned flags) { return fakeCompute(stream, event), 0; }

int cuEventQuery(atomic_int *event) {
    while (is_freeing) usleep(200);
    return *event ? NOT_READY : 0;
}

int cuEventRecord(atomic_int *event, size_t stream) {
    // It would become a part of the program's graph.
    if (streams[stream].is_capturing) abort();
    ++*event;
    return fakeEnqueue(stream, count_down, event), 0;
}

int cuStreamSynchronize(size_t stream) {
    atomic_int event = 0;
    for (cuEventRecord(&event, stream); event;) usleep(200);
    return 0;
}

// Stands for a call such as cudaFree, which waits for the GPU and meanwhile keeps others out of the driver.
void fakeFree(size_t stream) { is_freeing = 1, cuStreamSynchronize(stream), is_freeing = 0; }

int cuStreamIsCapturing(size_t stream, int *status) { return *status = streams[stream].is_capturing, 0; }
int cuThreadExchangeStreamCaptureMode(int *mode) { return 0; }
int cuInit(unsigned flags) { return 0; }
int cuDeviceGetCount(int *count) { return *count = 8, 0; }
int cuDeviceGet(int *device, int index) { return *device = index, 0; }
int cuDevicePrimaryCtxRetain(size_t *handle, int device) { return *handle = 1 + device, 0; }
int cuDevicePrimaryCtxRelease_v2(int device) { return 0; }
// Its handle tells which GPU was asked.
int cuMemCreate(int *handle, size_t bytes, const int *properties, long flags) { return *handle = properties[3], 0; }
int cuCtxGetCurrent(void **handle) { return *handle = context, 0; }
int cuCtxSetCurrent(void *handle) { return context = handle, 0; }
int cuGetErrorName(int status, const char **text) { return *text = "FAKE", 0; }
int cuGetErrorString(int status, const char **text) { return *text = "fake", 0; }
