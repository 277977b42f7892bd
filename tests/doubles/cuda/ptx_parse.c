/* The interpreter is not here yet: every module is refused. */
#include "ptx.h"

CUresult ptx_load(const char *text, Loading *loading, Program **program) {
    (void)text, (void)program;
    snprintf(loading->log, sizeof loading->log, "the double has no interpreter yet");
    return CUDA_ERROR_NOT_SUPPORTED;
}
void ptx_unload(Program *program) { (void)program; }
const Kernel *ptx_kernel(const Program *program, const char *name) { return (void)program, (void)name, NULL; }
const Region *ptx_variable(const Program *program, const char *name) { return (void)program, (void)name, NULL; }
CUresult ptx_run(const Launch *launch) { return (void)launch, CUDA_ERROR_NOT_SUPPORTED; }
