// An NCCL that moves no data. It prints how it is set up and what it is given, and misbehaves to order.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INVALID_USAGE = 5, REMOTE_ERROR = 6, IN_PROGRESS = 7, NOT_READY = 600, LAUNCH_FAILED = 719 };

// What an all-reduce of so many elements does. `stuck.rs` has the same numbers.
enum { NEVER_ENDS = 2, NEVER_CONNECTS = 3, LOSES_ITS_PEER = 4, KILLS_DEVICE_0 = 5 };

typedef struct { _Atomic int state; int device; } Comm;
typedef struct { char bytes[128]; } Id;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char *net_name;
    int split_share;
} Config;
static _Thread_local int group_depth, group_status;

// What each device's events say in place of the truth, while a kernel is stuck or after a fault.
static _Atomic int trouble[2];

int fakeCurrentDevice(void);
static int on_event(const char *name, void *event) {
    int device = fakeCurrentDevice(), status = device < 0 ? 0 : trouble[device];
    return status ?: ((int (*)(void *))dlsym(RTLD_NEXT, name))(event);
}
int cuEventQuery(void *event) { return on_event("cuEventQuery", event); }
int cuEventSynchronize(void *event) {
    int status;
    while ((status = on_event("cuEventSynchronize", event)) == NOT_READY) usleep(1000);
    return status;
}

int ncclGetVersion(int *version) { *version = 22703; return 0; }
const char *ncclGetLastError(void *comm) { return "the fake has no such call"; }
int ncclGetUniqueId(Id *id) { memset(id, 1, sizeof *id); return 0; }
int ncclGroupStart(void) { group_depth++; return 0; }
int ncclGroupEnd(void) { int status = group_status; group_depth--; group_status = 0; return status; }
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
    if (config->size != sizeof *config || config->magic != 0xcafebeef) return 4;
    // The real one would wait for ever for the ranks that this thread has yet to start.
    if ((config->blocking || getenv("NCCL_COMM_BLOCKING")) && size > 1 && !group_depth) abort();
    printf("rank %d of %d: blocking %d, network %s", rank, size, config->blocking, config->net_name ?: "unset");
    if (config->min_ctas > 0) printf(", at least %d", config->min_ctas);
    if (config->max_ctas > 0) printf(", at most %d", config->max_ctas);
    puts("");
    // On a network that does not exist, rank 0 fails and the others wait for it.
    *comm = malloc(sizeof(Comm));
    (*comm)->device = fakeCurrentDevice();
    (*comm)->state = strcmp(config->net_name ?: "", "Pigeons") ? 0 : rank ? IN_PROGRESS : INVALID_USAGE;
    return 0;
}
int ncclCommGetAsyncError(Comm *comm, int *status) { *status = comm->state; return 0; }
int ncclCommFinalize(Comm *comm) { return 0; }
int ncclCommDestroy(Comm *comm) { free(comm); return 0; }
// As in the real one, an aborted kernel ends as if all were well.
int ncclCommAbort(Comm *comm) {
    if (trouble[comm->device] == NOT_READY) trouble[comm->device] = 0;
    usleep(100000);
    printf("aborted in state %d\n", comm->state);
    fflush(stdout);
    free(comm);
    return 0;
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int reduce, Comm *comm) {
    if (count == NEVER_ENDS || count == KILLS_DEVICE_0)
        trouble[comm->device] = count == KILLS_DEVICE_0 && comm->device == 0 ? LAUNCH_FAILED : NOT_READY;
    if (count == NEVER_CONNECTS || count == LOSES_ITS_PEER) {
        comm->state = count == NEVER_CONNECTS ? IN_PROGRESS : REMOTE_ERROR;
        group_status = IN_PROGRESS;
    }
    return 0;
}
#define PRINTED(name) int name(void) { puts(#name); return fflush(stdout); }
PRINTED(ncclReduce) PRINTED(ncclBroadcast) PRINTED(ncclAllGather) PRINTED(ncclReduceScatter)
PRINTED(ncclSend) PRINTED(ncclRecv)
