/* What the driver needs of the PTX interpreter. */
#pragma once

#include "region.h"

#define WARP_SIZE 32

typedef struct Program Program;
typedef struct Function Function;

typedef struct { uint32_t offset, nbytes; } Span;
typedef LIST(Span) Spans;

typedef struct {
    const Program *program;
    const Function *function;
    Spans parameters; /* within the argument buffer */
    uint32_t argument_bytes, shared_bytes, local_bytes;
    uint32_t max_threads;       /* .maxntid, or 0 */
    uint32_t required_block[3]; /* .reqntid, or zeros */
    int target;                 /* 90 for sm_90 */
} Kernel;

typedef struct {
    Context *context; /* gets the module's variables */
    int capability;   /* 90 for sm_90 */
    int newest_ptx;   /* 88 for PTX 8.8 */
    char log[400];    /* why loading failed */
} Loading;

typedef struct {
    const Kernel *kernel;
    const Context *context;
    uint32_t grid[3], block[3];
    uint32_t dynamic_shared_bytes;
    uint32_t resident_blocks; /* how many the device can hold at once */
    uint32_t multiprocessors;
    bool pageable;
    unsigned seed;
    double timeout_s;
    uint8_t arguments[];
} Launch;

CUresult ptx_load(const char *text, Loading *loading, Program **program);
void ptx_unload(Program *program);
const Kernel *ptx_kernel(const Program *program, const char *name);
const Region *ptx_variable(const Program *program, const char *name);

/* Runs to the end or to the first fault, which it explains on stderr. */
CUresult ptx_run(const Launch *launch);
