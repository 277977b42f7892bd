/* A test double of the three calls of libamdhip64 that offloom makes. It counts the waits for each device. */
#include <unistd.h>

#pragma GCC visibility push(default)

enum { DEVICES = 8, INVALID_DEVICE = 101 };

static _Thread_local int current;
static int waits[DEVICES];
static _Atomic int stalled;

int hipGetDevice(int *device) {
    *device = current;
    return 0;
}

int hipSetDevice(int device) {
    if (device < 0 || device >= DEVICES) return INVALID_DEVICE;
    current = device;
    return 0;
}

int hipDeviceSynchronize(void) {
    waits[current]++;
    while (stalled) usleep(1000);
    return 0;
}

/* While `on`, a wait does not return. */
void hip_double_stall(int on) { stalled = on; }

int hip_double_waits(int device) { return waits[device]; }
