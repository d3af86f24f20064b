// A machine with nine GPUs, as the CUDA driver and NVML show it. It is built into one library with
// `nccl.c`, and linked to the fake two-device driver, which answers the calls that are not here.
#include <stdio.h>
#include <stdlib.h>

// What lies between device 0 and each device. NVML's levels go from INTERNAL, 0, to SYSTEM, 50.
enum { DEVICES = 9, UNKNOWN_TO_NVML = -1 };
static const struct { int nvlink, level, numa_node, access; } from_first[DEVICES] = {
    {0, 0, 0, 1},  {1, 50, 0, 1}, {0, 0, 0, 1},  {0, 10, 0, 1}, {0, 20, 0, 1},
    {0, 30, 0, 1}, {0, 40, 0, 1}, {0, 50, 1, 0}, {0, UNKNOWN_TO_NVML, -1, 1},
};
static int further(int a, int b) { return a > b ? a : b; }
// The buses run against the driver's order of devices.
static int bus(int device) { return 0xf0 - 0x10 * device; }

int cuDeviceGetCount(int *count) { *count = DEVICES; return 0; }
int cuDeviceCanAccessPeer(int *possible, int a, int b) { *possible = from_first[further(a, b)].access; return 0; }
int cuDeviceGetP2PAttribute(int *value, int attribute, int a, int b) {
    enum { NATIVE_ATOMIC_SUPPORTED = 3 };
    *value = from_first[further(a, b)].nvlink;
    return attribute != NATIVE_ATOMIC_SUPPORTED;
}
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    enum { PCI_BUS = 33, PCI_DEVICE = 34, PCI_DOMAIN = 50, MAJOR = 75, MINOR = 76, RDMA = 116, HOST_NUMA_ID = 134 };
    *value = attribute == PCI_BUS ? bus(device) : attribute == PCI_DOMAIN ? 0xabc : attribute == MAJOR ? 9
           : attribute == RDMA ? device != 8 : attribute == HOST_NUMA_ID ? from_first[device].numa_node
           : attribute == PCI_DEVICE || attribute == MINOR ? 0 : 1024;
    return 0;
}

// An NVML handle is one more than the device's number.
int nvmlInit_v2(void) { puts("NVML starts"); return getenv("FAKE_NVML_MISMATCH") ? 18 : 0; }
int nvmlSystemGetNVMLVersion(char *text, unsigned room) { snprintf(text, room, "12.550.1"); return 0; }
int nvmlDeviceGetHandleByPciBusId_v2(const char *address, size_t *handle) {
    unsigned domain, wanted, slot, function;
    if (sscanf(address, "%x:%x:%x.%x", &domain, &wanted, &slot, &function) != 4) return 2;
    for (int device = 0; device < DEVICES; device++)
        if (domain == 0xabc && bus(device) == wanted && from_first[device].level != UNKNOWN_TO_NVML) {
            *handle = device + 1;
            return 0;
        }
    return 6;
}
int nvmlDeviceGetP2PStatus(size_t a, size_t b, int ability, int *status) {
    enum { NVLINK = 2, OK = 0, NOT_SUPPORTED = 5 };
    *status = ability != NVLINK || from_first[further(a, b) - 1].nvlink ? OK : NOT_SUPPORTED;
    return 0;
}
int nvmlDeviceGetTopologyCommonAncestor(size_t a, size_t b, int *level) { *level = from_first[further(a, b) - 1].level; return 0; }
