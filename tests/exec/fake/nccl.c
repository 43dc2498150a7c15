// A small NCCL for hosts without a GPU. Ranks meet in a file in the working directory.
//
// Like the real one, it compares nothing, orders a communicator's launches, and buffers small sends.
// Only an all-reduce and a send move data, which is the first float.

#include <arpa/inet.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { RANKS = 4, SLOTS = 1024, BUFFERED = 16, INVALID_ARGUMENT = 4, IN_PROGRESS = 7 };

void fakeEnqueue(size_t stream, int (*poll)(void *), void *argument);
int cuStreamIsCapturing(size_t stream, int *status);

typedef union {
    char bytes[128];
    struct {
        unsigned long key;
        struct sockaddr_in address;
    };
} ncclUniqueId;

typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking;
} ncclConfig_t;

struct shared {
    atomic_int members, connected;
    atomic_long entered[RANKS], sent[RANKS][RANKS], received[RANKS][RANKS];
    float terms[RANKS][SLOTS], messages[RANKS][RANKS][SLOTS];
    // For each split: how many ranks have come, with their colors and keys.
    struct {
        atomic_int count;
        int color[RANKS], key[RANKS];
    } splits[8];
};

typedef struct comm {
    struct shared *shared;
    unsigned long key;
    int rank, size, gpu, is_blocking, is_connected, splits;
    long collectives, sends[RANKS], receives[RANKS], launched;
    atomic_long ended;
    atomic_int is_aborted, is_busy, error;
    struct comm **place;
} *ncclComm_t;

struct call {
    enum { COLLECTIVE, SEND, RECEIVE } kind;
    ncclComm_t comm;
    size_t stream, count;
    int peer, is_over;
    float *input, *output;
    long number, launch;
    struct call *next;
};

// A group's calls, or the communicators that it makes.
static __thread struct call *pending, **pending_end;
static __thread ncclComm_t unready[RANKS];
static __thread int depth, unready_count, gpu;

void fakeSetDevice(int index) { gpu = index; }

static ncclComm_t join(unsigned long key, int size, int rank, int is_blocking) {
    char name[64];
    sprintf(name, "comm-%lx", key);
    int file = open(name, O_RDWR | O_CREAT, 0600);
    if (ftruncate(file, sizeof(struct shared))) abort();
    ncclComm_t comm = malloc(sizeof *comm);
    void *shared = mmap(NULL, sizeof(struct shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    *comm = (struct comm){shared, key, rank, size, gpu, is_blocking};
    close(file);
    comm->shared->members++;
    return comm;
}

static int advance(struct call *call) {
    ncclComm_t comm = call->comm;
    struct shared *shared = comm->shared;
    int own = comm->rank, peer = call->peer, slot = call->number % SLOTS;
    if (call->kind == SEND) {
        shared->messages[own][peer][slot] = *call->input;
        if (shared->sent[own][peer] == call->number) shared->sent[own][peer]++;
        return call->count <= BUFFERED || shared->received[own][peer] > call->number;
    } else if (call->kind == RECEIVE) {
        if (shared->sent[peer][own] <= call->number) return 0;
        *call->output = shared->messages[peer][own][slot];
        return ++shared->received[peer][own];
    }
    shared->terms[own][slot] = *call->input;
    if (shared->entered[own] == call->number) shared->entered[own]++;
    float sum = 0;
    for (int rank = 0; rank < comm->size; rank++) {
        if (shared->entered[rank] <= call->number) return 0;
        sum += shared->terms[rank][slot];
    }
    *call->output = sum;
    return 1;
}

// The calls of one launch run side by side.
static int poll_launch(void *first) {
    ncclComm_t comm = ((struct call *)first)->comm;
    int is_over = comm->ended == ((struct call *)first)->launch;
    if (is_over)
        for (struct call *call = first; call; call = call->next)
            is_over &= call->is_over = call->is_over || advance(call);
    comm->ended += is_over;
    return is_over || comm->is_aborted;
}

static void *enqueue(void *first) {
    struct call *call = first;
    ncclComm_t comm = call->comm;
    if (!comm->is_blocking) usleep(20000);
    // The real one opens its connections in the first call, which waits for the peers.
    if (getenv("FAKE_CONNECTS_LATE") && !comm->is_connected++)
        for (comm->shared->connected++; comm->shared->connected < comm->size;) usleep(200);
    call->launch = comm->launched++;
    fakeEnqueue(call->stream, poll_launch, first);
    comm->is_busy = 0;
    return NULL;
}

static int flush(void) {
    int status = 0;
    while (unready_count) {
        ncclComm_t comm = unready[--unready_count];
        if (comm->place) *comm->place = comm;
        while (comm->is_blocking && comm->shared->members < comm->size) usleep(200);
        status = comm->is_blocking ? status : IN_PROGRESS;
    }
    while (pending) {
        ncclComm_t comm = pending->comm;
        struct call *first = NULL, **end = &first;
        for (struct call **link = &pending, *call; (call = *link);)
            if (call->comm == comm) *link = call->next, call->next = NULL, *end = call, end = &call->next;
            else link = &call->next;
        comm->is_busy = 1;
        if (comm->is_blocking) enqueue(first);
        else pthread_create(&(pthread_t){0}, NULL, enqueue, first), status = IN_PROGRESS;
    }
    return status;
}

int ncclGroupStart(void) { return depth++, 0; }
int ncclGroupEnd(void) { return --depth ? 0 : flush(); }

static int issue(int kind, void *input, void *output, size_t count, int peer, ncclComm_t comm, size_t stream) {
    int is_captured;
    cuStreamIsCapturing(stream, &is_captured);
    if (peer < 0 || peer >= comm->size || !input) return INVALID_ARGUMENT;
    if (is_captured || (kind == COLLECTIVE && !count)) return 0;
    long *number = kind == COLLECTIVE ? &comm->collectives : kind == SEND ? &comm->sends[peer] : &comm->receives[peer];
    struct call *call = malloc(sizeof *call);
    *call = (struct call){kind, comm, stream, count, peer, 0, input, output, (*number)++};
    // These two go through the library's own symbols, as some calls of the real one do.
    ncclGroupStart();
    *(pending ? pending_end : &pending) = call;
    pending_end = &call->next;
    return ncclGroupEnd();
}

int ncclAllReduce(void *input, void *output, size_t count, int dtype, int op, ncclComm_t comm, size_t stream) {
    return issue(COLLECTIVE, input, output, count, 0, comm, stream);
}

int ncclAllReduceConfig(void *input, void *output, size_t count, int dtype, int op, ncclComm_t comm, size_t stream,
                        size_t config) {
    return config == 42 ? ncclAllReduce(input, output, count, dtype, op, comm, stream) : INVALID_ARGUMENT;
}

int ncclBroadcast(void *input, void *output, size_t count, int dtype, int root, ncclComm_t comm, size_t stream) {
    return issue(COLLECTIVE, input, output, count, root, comm, stream);
}

int ncclBcast(void *data, size_t count, int dtype, int root, ncclComm_t comm, size_t stream) {
    return ncclBroadcast(data, data, count, dtype, root, comm, stream);
}

int ncclSend(void *data, size_t count, int dtype, int peer, ncclComm_t comm, size_t stream) {
    return issue(SEND, data, data, count, peer, comm, stream);
}

int ncclRecv(void *data, size_t count, int dtype, int peer, ncclComm_t comm, size_t stream) {
    return issue(RECEIVE, data, data, count, peer, comm, stream);
}

int ncclGetUniqueId(ncclUniqueId *id) {
    static atomic_int count;
    memset(id, 0, sizeof *id);
    id->key = (unsigned long)getpid() << 16 | count++;
    id->address = (struct sockaddr_in){.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    return 0;
}

int ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    // As in the real one, ranks meet only if all bytes of their ids are equal.
    unsigned long key = 0;
    for (size_t index = 0; index < sizeof id; index++) key = key * 1000003 + id.bytes[index];
    ncclGroupStart();
    ncclComm_t made = unready[unready_count++] = join(key, size, rank, !config || config->blocking);
    // Old releases write the handle at the group's end.
    if (getenv("FAKE_WRITES_LATE")) made->place = comm;
    else *comm = made;
    return ncclGroupEnd();
}

int ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    return ncclCommInitRankConfig(comm, size, id, rank, NULL);
}

int ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int count, ncclUniqueId *ids, void *config) {
    return ncclCommInitRankConfig(comm, size, ids[0], rank, config);
}

int ncclCommGrow(ncclComm_t old, int size, ncclUniqueId *id, int rank, ncclComm_t *comm, void *config) {
    return ncclCommInitRankConfig(comm, size, *id, old ? old->rank : rank, config);
}

int ncclCommInitAll(ncclComm_t *comms, int size, int *gpus) {
    ncclUniqueId id;
    ncclGetUniqueId(&id);
    ncclGroupStart();
    for (gpu = 0; gpu < size; gpu++) ncclCommInitRank(&comms[gpu], size, id, gpu);
    return ncclGroupEnd();
}

struct split {
    ncclComm_t parent, *child;
    int number, color, key;
};

static void *finish_split(void *argument) {
    struct split *split = argument;
    ncclComm_t parent = split->parent;
    __auto_type all = &parent->shared->splits[split->number];
    all->color[parent->rank] = split->color, all->key[parent->rank] = split->key;
    for (all->count++; all->count < parent->size;) usleep(200);
    int size = 0, rank = 0;
    for (int other = 0; other < parent->size; other++) {
        if (all->color[other] != split->color) continue;
        size++;
        rank += all->key[other] < split->key || (all->key[other] == split->key && other < parent->rank);
    }
    if (!parent->is_blocking) usleep(20000);
    unsigned long key = parent->key * 31 + split->number * 8 + split->color + 1;
    if (split->color >= 0) *split->child = join(key, size, rank, parent->is_blocking);
    parent->is_busy = 0;
    return NULL;
}

int ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *child, void *config) {
    struct split *split = malloc(sizeof *split);
    *split = (struct split){parent, child, parent->splits++, color, key};
    *child = NULL, parent->is_busy = 1;
    if (parent->is_blocking) return finish_split(split), 0;
    // The real one says "success" here, though the child's handle is yet to be written.
    return pthread_create(&(pthread_t){0}, NULL, finish_split, split), 0;
}

// Each of the real one's functions has such a second name, which is not redirected.
__typeof__(ncclCommSplit) pncclCommSplit __attribute__((alias("ncclCommSplit")));

int ncclCommShrink(ncclComm_t parent, int *excluded, int count, ncclComm_t *child, void *config, int flags) {
    int rank = parent->rank;
    for (int index = 0; index < count; index++) rank -= excluded[index] < parent->rank;
    parent->is_aborted = flags;
    return *child = join(parent->key * 37, parent->size - count, rank, 1), 0;
}

int ncclCommGetAsyncError(ncclComm_t comm, int *state) {
    // The real one is not safe beside the program's own calls.
    if (syscall(SYS_gettid) != getpid()) abort();
    return *state = comm->is_busy || comm->shared->members < comm->size ? IN_PROGRESS : comm->error, 0;
}

void fakeFail(ncclComm_t comm, int error) { comm->error = error; }

int ncclCommCuDevice(ncclComm_t comm, int *index) { return *index = comm->gpu, 0; }
int ncclCommAbort(ncclComm_t comm) { return comm->is_aborted = 1, 0; }

int ncclCommDestroy(ncclComm_t comm) {
    while (comm->ended < comm->launched && !comm->is_aborted) usleep(200);
    return 0;
}

int ncclOfALaterRelease(int first, double second) { return first + (int)second; }
