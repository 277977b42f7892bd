/* A kernel's limits, its occupancy and its launch. */
#include "driver.h"

static unsigned seed;

void cuda_double_set_seed(unsigned value) {
    LOCK();
    seed = value;
}

static CUresult find_kernel(CUfunction handle, LoadedKernel **loaded) {
    *loaded = handle_object(handle, HANDLE_FUNCTION, current_context());
    return *loaded ? CUDA_SUCCESS : CUDA_ERROR_INVALID_HANDLE;
}

static uint32_t declared_threads(const Kernel *kernel) {
    const uint32_t *required = kernel->required_block;
    return required[0] ? required[0] * required[1] * required[2] : kernel->max_threads;
}

/* The real compiler spills until the declared number of threads fits. */
static uint32_t registers_per_thread(const Kernel *kernel) {
    uint32_t wanted = current_context()->device->registers, threads = declared_threads(kernel);
    uint32_t affordable = threads ? REGISTERS_PER_BLOCK / round_up(threads, WARP_SIZE) / 8 * 8 : wanted;
    return MAX(1, MIN(wanted, affordable));
}

static uint32_t threads_by_registers(const Kernel *kernel) {
    return REGISTERS_PER_BLOCK / round_up(registers_per_thread(kernel), 8) / WARP_SIZE * WARP_SIZE;
}

static uint32_t thread_limit(const Kernel *kernel) {
    uint32_t limit = MIN(MAX_THREADS_PER_BLOCK, threads_by_registers(kernel));
    return declared_threads(kernel) ? MIN(limit, declared_threads(kernel)) : limit;
}

static uint32_t blocks_per_multiprocessor(const LoadedKernel *loaded, uint32_t threads,
                                          size_t dynamic_shared_bytes) {
    const Kernel *kernel = loaded->kernel;
    if (threads > thread_limit(kernel) || dynamic_shared_bytes > loaded->max_dynamic_shared_bytes) return 0;
    Multiprocessor room = multiprocessor_of(current_context()->device);
    uint32_t by_threads =
        MIN((uint32_t)room.threads, threads_by_registers(kernel)) / round_up(threads, WARP_SIZE);
    uint32_t by_shared = room.shared_bytes / MAX(1, kernel->shared_bytes + dynamic_shared_bytes);
    return MIN((uint32_t)room.blocks, MIN(by_threads, by_shared));
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction handle) {
    ENTER(NEEDS_CONTEXT);
    LoadedKernel *loaded;
    TRY(find_kernel(handle, &loaded));
    if (!value || attribute >= CU_FUNC_ATTRIBUTE_MAX) return CUDA_ERROR_INVALID_VALUE;
    const Kernel *kernel = loaded->kernel;
    switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: *value = thread_limit(kernel); break;
    case CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: *value = kernel->shared_bytes; break;
    case CU_FUNC_ATTRIBUTE_LOCAL_SIZE_BYTES: *value = kernel->local_bytes; break;
    case CU_FUNC_ATTRIBUTE_NUM_REGS: *value = registers_per_thread(kernel); break;
    case CU_FUNC_ATTRIBUTE_PTX_VERSION: *value = kernel->target; break;
    case CU_FUNC_ATTRIBUTE_BINARY_VERSION: *value = current_context()->device->capability; break;
    case CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: *value = loaded->max_dynamic_shared_bytes; break;
    default: *value = 0;
    }
    return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction handle, CUfunction_attribute attribute, int value) {
    ENTER(NEEDS_CONTEXT);
    LoadedKernel *loaded;
    TRY(find_kernel(handle, &loaded));
    if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
    int room =
        multiprocessor_of(current_context()->device).shared_bytes_per_block - loaded->kernel->shared_bytes;
    if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0 || value > room)
        return CUDA_ERROR_INVALID_VALUE;
    loaded->max_dynamic_shared_bytes = value;
    return CUDA_SUCCESS;
}

CUresult cuFuncGetParamInfo(CUfunction handle, size_t index, size_t *offset, size_t *nbytes) {
    ENTER(NEEDS_CONTEXT);
    LoadedKernel *loaded;
    TRY(find_kernel(handle, &loaded));
    if (!offset || index >= loaded->kernel->parameters.count) return CUDA_ERROR_INVALID_VALUE;
    *offset = loaded->kernel->parameters.items[index].offset;
    if (nbytes) *nbytes = loaded->kernel->parameters.items[index].nbytes;
    return CUDA_SUCCESS;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction handle, int threads,
                                                     size_t dynamic_shared_bytes) {
    ENTER(NEEDS_CONTEXT);
    LoadedKernel *loaded;
    TRY(find_kernel(handle, &loaded));
    if (!blocks || threads <= 0) return CUDA_ERROR_INVALID_VALUE;
    *blocks = blocks_per_multiprocessor(loaded, threads, dynamic_shared_bytes);
    return CUDA_SUCCESS;
}

static CUresult check_geometry(const Kernel *kernel, const uint32_t grid[3], const uint32_t block[3]) {
    static const uint32_t max_grid[3] = {INT32_MAX, MAX_GRID_YZ, MAX_GRID_YZ};
    static const uint32_t max_block[3] = {MAX_THREADS_PER_BLOCK, MAX_THREADS_PER_BLOCK, MAX_BLOCK_Z};
    for (int axis = 0; axis < 3; axis++) {
        uint32_t required = kernel->required_block[axis];
        if (!grid[axis] || grid[axis] > max_grid[axis]) return CUDA_ERROR_INVALID_VALUE;
        if (!block[axis] || block[axis] > max_block[axis]) return CUDA_ERROR_INVALID_VALUE;
        if (required && block[axis] != required) return CUDA_ERROR_INVALID_VALUE;
    }
    uint32_t threads = block[0] * block[1] * block[2];
    if (threads > MAX_THREADS_PER_BLOCK || (kernel->max_threads && threads > kernel->max_threads))
        return CUDA_ERROR_INVALID_VALUE;
    return threads > thread_limit(kernel) ? CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES : CUDA_SUCCESS;
}

static CUresult copy_packed_arguments(Launch *launch, void **extra) {
    const void *buffer = NULL;
    const size_t *nbytes = NULL;
    for (; *extra != CU_LAUNCH_PARAM_END; extra += 2) {
        if (*extra == CU_LAUNCH_PARAM_BUFFER_POINTER) buffer = extra[1];
        else if (*extra == CU_LAUNCH_PARAM_BUFFER_SIZE) nbytes = extra[1];
        else return CUDA_ERROR_INVALID_VALUE;
    }
    size_t wanted = launch->kernel->argument_bytes;
    if ((nbytes ? *nbytes : 0) != wanted || (wanted && !buffer)) return CUDA_ERROR_INVALID_VALUE;
    if (wanted) memcpy(launch->arguments, buffer, wanted);
    return CUDA_SUCCESS;
}

static CUresult copy_arguments(Launch *launch, void **pointers, void **extra) {
    if (extra) return pointers ? CUDA_ERROR_INVALID_VALUE : copy_packed_arguments(launch, extra);
    EACH(parameter, launch->kernel->parameters) {
        if (!pointers || !*pointers) return CUDA_ERROR_INVALID_VALUE;
        memcpy(launch->arguments + parameter->offset, *pointers++, parameter->nbytes);
    }
    return CUDA_SUCCESS;
}

static CUresult run_launch(void *launch) { return ptx_run(launch); }

CUresult cuLaunchKernel(CUfunction handle, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned dynamic_shared_bytes,
                        CUstream stream_handle, void **pointers, void **extra) {
    ENTER(NEEDS_CONTEXT);
    LoadedKernel *loaded;
    Stream *stream;
    TRY(find_kernel(handle, &loaded));
    TRY(find_stream(stream_handle, &stream));
    const Device *device = current_context()->device;
    Launch plan = {
        .kernel = loaded->kernel,
        .context = current_context(),
        .grid = {grid_x, grid_y, grid_z},
        .block = {block_x, block_y, block_z},
        .dynamic_shared_bytes = dynamic_shared_bytes,
        .multiprocessors = device->multiprocessors,
        .pageable = device->pageable,
        .seed = seed,
        .timeout_s = config.timeout_s,
    };
    TRY(check_geometry(plan.kernel, plan.grid, plan.block));
    if (dynamic_shared_bytes > loaded->max_dynamic_shared_bytes) return CUDA_ERROR_INVALID_VALUE;
    plan.resident_blocks =
        device->multiprocessors *
        blocks_per_multiprocessor(loaded, block_x * block_y * block_z, dynamic_shared_bytes);

    Launch *launch = zeroed(sizeof plan + plan.kernel->argument_bytes);
    *launch = plan;
    CUresult status = copy_arguments(launch, pointers, extra);
    if (!status) status = reserve_local_memory(current_context(), plan.kernel->local_bytes);
    if (status) free(launch);
    else enqueue_kernel(stream, run_launch, launch, 0.001 * grid_x * grid_y * grid_z);
    return status;
}
