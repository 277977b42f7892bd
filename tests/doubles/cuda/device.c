/* Questions about devices. */
#include "driver.h"

#define KIB 1024

CUresult check_device(CUdevice ordinal) {
    return ordinal >= 0 && (size_t)ordinal < config.devices.count ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

Multiprocessor multiprocessor_of(const Device *device) {
    int capability = device->capability;
    if (capability < 70) return (Multiprocessor){2048, 32, 64 * KIB, 48 * KIB};
    if (capability < 75) return (Multiprocessor){2048, 32, 96 * KIB, 96 * KIB};
    if (capability < 80) return (Multiprocessor){1024, 16, 64 * KIB, 64 * KIB};
    if (capability == 80) return (Multiprocessor){2048, 32, 164 * KIB, 163 * KIB};
    if (capability < 90 || capability >= 120) return (Multiprocessor){1536, 16, 100 * KIB, 99 * KIB};
    return (Multiprocessor){2048, 32, 228 * KIB, 227 * KIB};
}

CUresult cuDeviceGetCount(int *count) {
    ENTER(NEEDS_INIT);
    if (!count) return CUDA_ERROR_INVALID_VALUE;
    *count = config.devices.count;
    return CUDA_SUCCESS;
}

static CUresult check_query(const void *answer, CUdevice ordinal) {
    return answer ? check_device(ordinal) : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGet(CUdevice *device, int ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(device, ordinal));
    *device = ordinal;
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetName(char *name, int length, CUdevice ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(length > 0 ? name : NULL, ordinal));
    snprintf(name, length, "%s", config.devices.items[ordinal].name);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetPCIBusId(char *id, int length, CUdevice ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(length > 0 ? id : NULL, ordinal));
    snprintf(id, length, "0000:%02X:00.0", config.devices.items[ordinal].index + 1);
    return CUDA_SUCCESS;
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(uuid, ordinal));
    *uuid = config.devices.items[ordinal].uuid;
    return CUDA_SUCCESS;
}

CUresult cuDeviceTotalMem_v2(size_t *nbytes, CUdevice ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(nbytes, ordinal));
    *nbytes = config.devices.items[ordinal].memory_bytes;
    return CUDA_SUCCESS;
}

/* Abilities that are not listed read as absent. */
static int attribute_of(const Device *device, CUdevice_attribute attribute) {
    Multiprocessor multiprocessor = multiprocessor_of(device);
    switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return MAX_THREADS_PER_BLOCK;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return MAX_BLOCK_Z;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return MAX_GRID_YZ;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return DEFAULT_SHARED_BYTES;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN: return multiprocessor.shared_bytes_per_block;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return multiprocessor.shared_bytes;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return multiprocessor.threads;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCKS_PER_MULTIPROCESSOR: return multiprocessor.blocks;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return REGISTERS_PER_BLOCK;
    case CU_DEVICE_ATTRIBUTE_TOTAL_CONSTANT_MEMORY: return 64 * KIB;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_PITCH: return MAX_PITCH;
    case CU_DEVICE_ATTRIBUTE_CLOCK_RATE:
    case CU_DEVICE_ATTRIBUTE_MEMORY_CLOCK_RATE: return 1000 * 1000;
    case CU_DEVICE_ATTRIBUTE_GLOBAL_MEMORY_BUS_WIDTH: return 256;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 4096 * KIB;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return device->multiprocessors;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return device->capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return device->capability % 10;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID: return device->index + 1;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED: return device->integrated;
    case CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS: return device->pageable;
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_KERNELS:
    case CU_DEVICE_ATTRIBUTE_ASYNC_ENGINE_COUNT:
    case CU_DEVICE_ATTRIBUTE_GPU_OVERLAP: return 1;
    default: return 0;
    }
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice ordinal) {
    ENTER(NEEDS_INIT);
    TRY(check_query(value, ordinal));
    if (attribute < 1 || attribute >= CU_DEVICE_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
    *value = attribute_of(&config.devices.items[ordinal], attribute);
    return CUDA_SUCCESS;
}
