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

/* The linker holds each object's header against the device and the driver. GCC's PTX is beyond the interpreter,
 * so of the rest it keeps the kernels' declarations, and gives them bodies that do nothing. */
struct CUlinkState_st {
    FILE *stream;
    char *text;
    size_t nbytes;
};

CUresult cuLinkCreate(unsigned count, CUjit_option *options, void **values, CUlinkState *state) {
    ENTER(NEEDS_CONTEXT);
    *state = zeroed(sizeof **state);
    (*state)->stream = open_memstream(&(*state)->text, &(*state)->nbytes);
    fputs(".version 6.0\n.target sm_30\n.address_size 64\n", (*state)->stream);
    return CUDA_SUCCESS;
}

CUresult cuLinkAddData(CUlinkState state, CUjitInputType type, void *data, size_t nbytes, const char *name,
                       unsigned count, CUjit_option *options, void **values) {
    const char *last = ".address_size 64", *end = strstr(data, last);
    if (type != CU_JIT_INPUT_PTX || !end) return CUDA_ERROR_INVALID_PTX;
    char *header = strndup(data, end + strlen(last) - (char *)data);
    CUmodule module;
    CUresult status = cuModuleLoadData(&module, header);
    free(header);
    TRY(status);
    for (const char *entry = data; (entry = strstr(entry, ".entry ")); entry = end) {
        end = entry + strcspn(entry, ";{");
        if (*end == '{') fprintf(state->stream, ".visible %.*s{ ret; }\n", (int)(end - entry), entry);
    }
    return cuModuleUnload(module);
}

CUresult cuLinkComplete(CUlinkState state, void **image, size_t *nbytes) {
    fflush(state->stream);
    *image = state->text;
    if (nbytes) *nbytes = state->nbytes + 1;
    return CUDA_SUCCESS;
}

CUresult cuLinkDestroy(CUlinkState state) {
    fclose(state->stream);
    free(state->text);
    free(state);
    return CUDA_SUCCESS;
}

/* Without this, GCC sizes OpenACC's launches as it does for drivers older than CUDA 6.5. */
CUresult cuOccupancyMaxPotentialBlockSize(int *blocks, int *threads, CUfunction function,
                                          CUoccupancyB2DSize shared_of, size_t shared_bytes, int limit) {
    TRY(cuFuncGetAttribute(threads, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, function));
    if (limit) *threads = MIN(*threads, limit);
    *blocks = 1;
    return CUDA_SUCCESS;
}

#define REFUSED { ENTER(NEEDS_INIT); return CUDA_ERROR_NOT_SUPPORTED; }

CUresult cuMemcpy(CUdeviceptr to, CUdeviceptr from, size_t nbytes) REFUSED
CUresult cuModuleLoad(CUmodule *handle, const char *path) REFUSED
CUresult cuStreamAddCallback(CUstream stream, CUstreamCallback callback, void *data, unsigned flags) REFUSED

#pragma GCC visibility pop
