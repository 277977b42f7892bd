/* Allocation of device memory and pinned host memory. */
#include "driver.h"

#define ALIGNMENT 256

static void release(Region *region) {
    if (region->kind == REGION_DEVICE) region->owner->allocated_bytes -= round_up(region->nbytes, ALIGNMENT);
    region_destroy(region);
}

void free_memory_of(Context *context) {
    for (size_t i = regions.count; i--;)
        if (regions.items[i].owner == context) release(&regions.items[i]);
    context->local_reserve_bytes = 0;
}

static uint64_t free_bytes(const Context *context) {
    return context->device->memory_bytes / ALIGNMENT * ALIGNMENT - context->allocated_bytes -
           context->local_reserve_bytes;
}

/* The driver makes room for every thread that the device can hold, however few are launched, and keeps it. */
CUresult reserve_local_memory(Context *context, uint64_t frame_bytes) {
    uint64_t nbytes = frame_bytes * multiprocessor_of(context->device).threads * context->device->multiprocessors;
    if (nbytes > context->local_reserve_bytes + free_bytes(context)) return CUDA_ERROR_OUT_OF_MEMORY;
    context->local_reserve_bytes = MAX(context->local_reserve_bytes, nbytes);
    return CUDA_SUCCESS;
}

CUresult cuMemGetInfo_v2(size_t *available, size_t *total) {
    ENTER(NEEDS_CONTEXT);
    if (available) *available = free_bytes(current_context());
    if (total) *total = current_context()->device->memory_bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAlloc_v2(CUdeviceptr *address, size_t nbytes) {
    ENTER(NEEDS_CONTEXT);
    Context *context = current_context();
    if (!address || !nbytes) return CUDA_ERROR_INVALID_VALUE;
    TRY(check_unsafe_call());
    if (nbytes > free_bytes(context)) return CUDA_ERROR_OUT_OF_MEMORY;
    const Region *region = region_create(context, REGION_DEVICE, nbytes, ALIGNMENT);
    if (!region) return CUDA_ERROR_OUT_OF_MEMORY;
    context->allocated_bytes += round_up(nbytes, ALIGNMENT);
    *address = region->address;
    return CUDA_SUCCESS;
}

static CUresult free_region(uint64_t address, RegionKind kind) {
    if (!address) return CUDA_SUCCESS;
    TRY(check_unsafe_call());
    outwait_stall(NULL);
    Region *region = region_at(address);
    if (!region || region->address != address || region->kind != kind) return CUDA_ERROR_INVALID_VALUE;
    if (kind == REGION_DEVICE && region->owner != current_context()) return CUDA_ERROR_INVALID_CONTEXT;
    finish_everything();
    TRY(current_context()->fault);
    release(region);
    return CUDA_SUCCESS;
}

CUresult cuMemFree_v2(CUdeviceptr address) {
    ENTER(NEEDS_CONTEXT);
    return free_region(address, REGION_DEVICE);
}

static CUresult allocate_pinned(void **pointer, size_t nbytes) {
    if (!pointer || !nbytes) return CUDA_ERROR_INVALID_VALUE;
    TRY(check_unsafe_call());
    const Region *region = region_create(current_context(), REGION_PINNED, nbytes, ALIGNMENT);
    if (!region) return CUDA_ERROR_OUT_OF_MEMORY;
    *pointer = region->bytes;
    return CUDA_SUCCESS;
}

CUresult cuMemAllocHost_v2(void **pointer, size_t nbytes) {
    ENTER(NEEDS_CONTEXT);
    return allocate_pinned(pointer, nbytes);
}

CUresult cuMemHostAlloc(void **pointer, size_t nbytes, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    unsigned known = CU_MEMHOSTALLOC_PORTABLE | CU_MEMHOSTALLOC_DEVICEMAP | CU_MEMHOSTALLOC_WRITECOMBINED;
    return flags & ~known ? CUDA_ERROR_INVALID_VALUE : allocate_pinned(pointer, nbytes);
}

CUresult cuMemFreeHost(void *pointer) {
    ENTER(NEEDS_CONTEXT);
    return free_region((uintptr_t)pointer, REGION_PINNED);
}

CUresult cuMemHostGetDevicePointer_v2(CUdeviceptr *address, void *pointer, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    const Region *region = region_at((uintptr_t)pointer);
    if (!address || flags || !region || region->kind != REGION_PINNED) return CUDA_ERROR_INVALID_VALUE;
    *address = (uintptr_t)pointer;
    return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange_v2(CUdeviceptr *base, size_t *nbytes, CUdeviceptr address) {
    ENTER(NEEDS_CONTEXT);
    const Region *region = region_at(address);
    if (!region) return CUDA_ERROR_NOT_FOUND;
    if (base) *base = region->address;
    if (nbytes) *nbytes = region->nbytes;
    return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void *value, CUpointer_attribute attribute, CUdeviceptr address) {
    ENTER(NEEDS_INIT);
    const Region *region = region_at(address);
    if (!value || !region) return CUDA_ERROR_INVALID_VALUE;
    switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: *(CUcontext *)value = (CUcontext)region->owner; break;
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: *(int *)value = ordinal_of(region->owner); break;
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: *(CUdeviceptr *)value = address; break;
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: *(CUdeviceptr *)value = region->address; break;
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: *(size_t *)value = region->nbytes; break;
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
        *(unsigned *)value = region->kind == REGION_PINNED ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE;
        break;
    default: return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

static int count_regions(RegionKind kind) {
    LOCK();
    int count = 0;
    EACH(region, regions) count += region->kind == kind;
    return count;
}

int cuda_double_live_allocations(void) { return count_regions(REGION_DEVICE); }

int cuda_double_live_host_allocations(void) { return count_regions(REGION_PINNED); }

size_t cuda_double_live_bytes(void) {
    LOCK();
    size_t nbytes = 0;
    EACH(region, regions)
        if (region->kind == REGION_DEVICE) nbytes += region->nbytes;
    return nbytes;
}
