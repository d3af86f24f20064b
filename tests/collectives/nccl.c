// An NCCL that moves no data. It prints how it is set up and what it is given, and misbehaves to order.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { INTERNAL_ERROR = 3, INVALID_USAGE = 5, REMOTE_ERROR = 6, NOT_READY = 600, LAUNCH_FAILED = 719 };

// What an all-reduce of so many elements does. `stuck.rs` has the same numbers.
enum { NEVER_ENDS = 2, NEVER_CONNECTS = 3, LOSES_ITS_PEER = 4, KILLS_DEVICE_0 = 5, NEVER_RETURNS = 6 };

typedef struct { _Atomic int *aborted, in_use; int device, shares; } Comm;
typedef struct { char bytes[128]; } Id;
typedef struct {
    size_t size;
    unsigned magic, version;
    int blocking, cluster_size, min_ctas, max_ctas;
    const char *net_name;
    int split_share;
} Config;
static _Thread_local int group_depth, group_trouble;
static _Thread_local Comm *group_comm;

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

// The real one shuts its CUDA runtime down at exit, under any thread that is still tearing down.
static _Atomic int aborting;
static void shut_down(void) { if (aborting) abort(); }

int ncclGetVersion(int *version) { *version = atoi(getenv("FAKE_NCCL_VERSION") ?: "22703"); return 0; }
const char *ncclGetLastError(void *comm) { return "the fake has no such call"; }
int ncclGetUniqueId(Id *id) { memset(id, 1, sizeof *id); return 0; }
int ncclGroupStart(void) { group_depth++; return 0; }
int ncclGroupEnd(void) {
    int count = group_trouble;
    group_depth--, group_trouble = 0;
    if (!count) return 0;
    while (count == NEVER_RETURNS || (count == NEVER_CONNECTS && !*group_comm->aborted)) usleep(1000);
    // It takes its time to leave, and still needs the communicator.
    usleep(200000);
    group_comm->in_use = 0;
    return count == LOSES_ITS_PEER ? REMOTE_ERROR : INTERNAL_ERROR;
}
int ncclCommInitRankConfig(Comm **comm, int size, Id id, int rank, Config *config) {
    if (config->size != sizeof *config || config->magic != 0xcafebeef) return 4;
    // Releases up to 2.26 crash or hang in the other mode.
    if (config->blocking != 1) abort();
    const char *network = config->net_name ?: "unset";
    flockfile(stdout);
    printf("rank %d of %d: %s, network %s", rank, size, group_depth ? "grouped" : "alone", network);
    if (config->min_ctas > 0) printf(", at least %d", config->min_ctas);
    if (config->max_ctas > 0) printf(", at most %d", config->max_ctas);
    puts("");
    fflush(stdout);
    funlockfile(stdout);
    // On a network that does not exist, rank 0 fails and the others wait for it. On a dead one all wait.
    if (!strcmp(network, "Pigeons") && rank == 0) return INVALID_USAGE;
    while (!strcmp(network, "Pigeons") || !strcmp(network, "Dead")) usleep(1000);
    atexit(shut_down);
    *comm = malloc(sizeof(Comm));
    **comm = (Comm){calloc(1, sizeof(int)), 0, fakeCurrentDevice(), config->split_share == 1};
    return 0;
}
int ncclCommSplit(Comm *parent, int color, int key, Comm **child, Config *config) {
    *child = malloc(sizeof(Comm));
    **child = (Comm){parent->shares ? parent->aborted : calloc(1, sizeof(int)), 0, parent->device, 0};
    return 0;
}
int ncclCommGetAsyncError(Comm *comm, int *status) { *status = 0; return 0; }
int ncclCommDestroy(Comm *comm) { free(comm); return 0; }
// As in the real one, an aborted kernel ends as if all were well, and no thread may be in `comm`.
int ncclCommAbort(Comm *comm) {
    if (comm->in_use) abort();
    aborting++, *comm->aborted = 1;
    if (trouble[comm->device] == NOT_READY) trouble[comm->device] = 0;
    usleep(100000);
    aborting--, free(comm);
    return 0;
}

int ncclAllReduce(void *from, void *to, size_t count, int type, int reduce, Comm *comm) {
    if (count == NEVER_ENDS || count == KILLS_DEVICE_0)
        trouble[comm->device] = count == KILLS_DEVICE_0 && comm->device == 0 ? LAUNCH_FAILED : NOT_READY;
    if ((count == NEVER_CONNECTS || count == NEVER_RETURNS || count == LOSES_ITS_PEER) && !group_trouble)
        group_trouble = count, group_comm = comm, comm->in_use = 1;
    return 0;
}
#define PRINTED(name) int name(void) { puts(#name); return fflush(stdout); }
PRINTED(ncclReduce) PRINTED(ncclBroadcast) PRINTED(ncclAllGather) PRINTED(ncclReduceScatter)
PRINTED(ncclSend) PRINTED(ncclRecv)
