/* What GCC's plugin must find before it lists a device, and offloom does not use. */
#include "driver.h"

/* Newer headers rename these, and GCC asks for them by their old names. */
#undef cuLinkAddData
#undef cuLinkCreate
#pragma GCC visibility push(default)

CUresult cuCtxCreate_v2(CUcontext *handle, unsigned flags UNUSED, CUdevice ordinal) {
    TRY(cuDevicePrimaryCtxRetain(handle, ordinal));
    return cuCtxPushCurrent_v2(*handle);
}

CUresult cuCtxDestroy_v2(CUcontext handle) {
    CUdevice ordinal;
    CUcontext current;
    TRY(cuCtxPushCurrent_v2(handle));
    CUresult status = cuCtxGetDevice(&ordinal);
    do TRY(cuCtxPopCurrent_v2(NULL));
    while (!cuCtxGetCurrent(&current) && current == handle);
    return status ? status : cuDevicePrimaryCtxRelease_v2(ordinal);
}

#pragma GCC diagnostic ignored "-Wunused-parameter"
#define REFUSED { ENTER(NEEDS_INIT); return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuLinkCreate(unsigned count, CUjit_option *options, void **values, CUlinkState *state) REFUSED
CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void *data, size_t nbytes, const char *name,
                       unsigned count, CUjit_option *options, void **values) REFUSED
CUresult cuLinkComplete(CUlinkState state, void **cubin, size_t *nbytes) REFUSED
CUresult cuLinkDestroy(CUlinkState state) REFUSED
CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t nbytes) REFUSED
CUresult cuModuleLoad(CUmodule *handle, const char *path) REFUSED
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) REFUSED

#pragma GCC visibility pop
