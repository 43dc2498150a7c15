// Two processes sum 1 and 2. With an argument, the second asks for the maximum instead.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct {
    char bytes[128];
} ncclUniqueId;

enum { FLOAT32 = 7, SUM = 0, MAX = 2 };

int ncclGetUniqueId(ncclUniqueId *id);
int ncclCommInitRank(void **comm, int size, ncclUniqueId id, int rank);
int ncclAllReduce(void *input, void *output, size_t count, int dtype, int op, void *comm, void *stream);
int ncclOfALaterRelease(int first, double second);
int cuStreamSynchronize(void *stream);

int main(int count, char **arguments, char **variables) {
    // As setting a title does: the program's environment moves, and the old one is overwritten.
    clearenv();
    for (char *old; (old = *variables); variables++) putenv(strdup(old)), memset(old, 0, strlen(old));
    ncclUniqueId id;
    void *comm;
    int status = ncclGetUniqueId(&id), rank = fork() == 0;
    float value = 1 + rank;
    status |= ncclCommInitRank(&comm, 2, id, rank);
    status |= ncclAllReduce(&value, &value, 1, FLOAT32, rank && count > 1 ? MAX : SUM, comm, NULL);
    cuStreamSynchronize(NULL);
    printf("%g %d\n", value, ncclOfALaterRelease(40, 2.0));
    wait(NULL);
    return status;
}
