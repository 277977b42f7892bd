/* Decides which thread runs next, so that code which relies on an order that nothing promises goes wrong.
 *
 * Blocks start alternately from the two ends of the grid. A sweep gives each warp of a block one turn,
 * forwards or backwards at random. Threads are stopped at random just before stores, which loses unprotected
 * updates.
 */
#include <fenv.h>
#include <limits.h>
#include <stdarg.h>
#include <time.h>

#include "ptx_machine.h"

/* Few blocks run at a time, to stay in the cache. When none finishes for this many sweeps, they may be
 * waiting for another, so one more starts if the device has room. */
#define USUAL_BLOCKS 2
#define PATIENCE_SWEEPS 32

#define WARP_OPERATIONS_PER_TURN 64
#define TURNS_PER_CLOCK_READING 4096

void fault(const Thread *thread, const Instruction *in, CUresult status, const char *format, ...) {
    Machine *machine = thread->block->machine;
    const uint64_t *block = &thread->slots[SLOT_CTAID], *index = &thread->slots[SLOT_TID];
    fprintf(stderr, "cuda double: kernel %s, PTX line %u, block (%lu, %lu, %lu), thread (%lu, %lu, %lu): ",
            machine->launch->kernel->function->name, in->line, block[0], block[1], block[2], index[0],
            index[1], index[2]);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
    machine->status = status;
    longjmp(machine->on_fault, 1);
}

static unsigned random_below(Machine *machine, unsigned limit) {
    machine->random = machine->random * 6364136223846793005ull + 1442695040888963407ull;
    return (machine->random >> 40) % limit;
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static void set_coordinates(uint64_t *index, uint64_t *extent, uint64_t linear, const uint32_t sizes[3]) {
    for (int axis = 0; axis < 3; axis++) {
        index[axis] = linear % sizes[axis];
        extent[axis] = sizes[axis];
        linear /= sizes[axis];
    }
}

static void start_thread(Block *block, uint64_t block_number, uint32_t number) {
    const Launch *launch = block->machine->launch;
    const Function *function = launch->kernel->function;
    Thread *thread = &block->threads[number];
    thread->block = block;
    thread->state = READY;
    thread->at = function->code.items;
    thread->frames.count = 0;
    push_frame(thread, function, NULL);

    uint64_t *slots = thread->slots;
    for (size_t i = 0; i < function->parameters.count; i++) {
        Span argument = launch->kernel->parameters.items[i];
        memcpy((uint8_t *)slots + function->parameters.items[i].offset, launch->arguments + argument.offset,
               argument.nbytes);
    }
    set_coordinates(&slots[SLOT_TID], &slots[SLOT_NTID], number, launch->block);
    set_coordinates(&slots[SLOT_CTAID], &slots[SLOT_NCTAID], block_number, launch->grid);
    uint32_t own = 1u << number % WARP_SIZE, below = own - 1;
    slots[SLOT_LANEID] = number % WARP_SIZE;
    slots[SLOT_WARPID] = number / WARP_SIZE;
    slots[SLOT_NWARPID] = 64;
    slots[SLOT_SMID] = block_number % launch->multiprocessors;
    slots[SLOT_NSMID] = launch->multiprocessors;
    slots[SLOT_LANEMASK_EQ] = own;
    slots[SLOT_LANEMASK_LT] = below;
    slots[SLOT_LANEMASK_LE] = below | own;
    slots[SLOT_LANEMASK_GT] = ~(below | own);
    slots[SLOT_LANEMASK_GE] = ~below;
    slots[SLOT_DYNAMIC_SHARED_BYTES] = launch->dynamic_shared_bytes;
}

static size_t shared_bytes(const Launch *launch) {
    return launch->kernel->shared_bytes + launch->dynamic_shared_bytes;
}

static Block *idle_block(Machine *machine) {
    EACH(block, machine->blocks)
        if (!(*block)->live_threads) return *block;
    Block *block = zeroed(sizeof *block + machine->threads_per_block * sizeof(Thread));
    block->machine = machine;
    block->shared = zeroed(shared_bytes(machine->launch));
    return *APPEND(machine->blocks, block);
}

static void start_block(Machine *machine, uint64_t number) {
    Block *block = idle_block(machine);
    poison(block->shared, shared_bytes(machine->launch));
    block->live_threads = machine->threads_per_block;
    for (uint32_t i = 0; i < machine->threads_per_block; i++) start_thread(block, number, i);
}

static void give_turn(Thread *thread) {
    static const int stores_allowed[] = {0, 0, 0, 1, 1, 2, INT_MAX - 1, INT_MAX - 1};
    Machine *machine = thread->block->machine;
    if (++machine->turns % TURNS_PER_CLOCK_READING == 0 && cpu_seconds() > machine->deadline_s)
        fault(thread, thread->at, CUDA_ERROR_LAUNCH_TIMEOUT, "still running after %g s (CUDA_DOUBLE_TIMEOUT)",
              machine->launch->timeout_s);
    thread->slots[SLOT_CLOCK] = machine->turns;
    run_thread(thread, stores_allowed[random_below(machine, LENGTH(stores_allowed))]);
    thread->block->live_threads -= thread->state == EXITED;
}

static void run_warp(Thread *lanes, unsigned count, bool backwards) {
    uint32_t due = ~0u;
    for (int round = 0; due && round < WARP_OPERATIONS_PER_TURN; round++) {
        for (unsigned i = 0; i < count; i++) {
            unsigned lane = backwards ? count - 1 - i : i;
            if (due >> lane & 1 && lanes[lane].state == READY) give_turn(&lanes[lane]);
        }
        due = release_warp(lanes, count);
    }
}

static void check_for_deadlock(const Block *block) {
    const Thread *first = NULL, *other = NULL;
    for (uint32_t i = 0; i < block->machine->threads_per_block; i++) {
        const Thread *thread = &block->threads[i];
        if (thread->state == READY) return;
        if (thread->state == EXITED) continue;
        if (!first) first = other = thread;
        if (thread->at != first->at) other = thread;
    }
    if (first)
        fault(first, first->at, CUDA_ERROR_LAUNCH_FAILED,
              "deadlock: every live thread waits, here or as on line %u", other->at->line);
}

static void sweep(Block *block) {
    uint32_t threads = block->machine->threads_per_block, warps = round_up(threads, WARP_SIZE) / WARP_SIZE;
    bool backwards = random_below(block->machine, 2);
    for (uint32_t i = 0; i < warps; i++) {
        uint32_t first = (backwards ? warps - 1 - i : i) * WARP_SIZE;
        run_warp(&block->threads[first], MIN(WARP_SIZE, threads - first), backwards);
    }
    release_barriers(block);
    check_for_deadlock(block);
}

static void run_grid(Machine *machine) {
    const Launch *launch = machine->launch;
    uint64_t total = (uint64_t)launch->grid[0] * launch->grid[1] * launch->grid[2], started = 0, finished = 0;
    for (uint64_t fruitless_sweeps = 0; finished < total; fruitless_sweeps++) {
        uint64_t wanted =
            MIN(USUAL_BLOCKS + fruitless_sweeps / PATIENCE_SWEEPS, MAX(launch->resident_blocks, 1));
        for (; started < total && started - finished < wanted; started++)
            start_block(machine, started % 2 ? started / 2 : total - 1 - started / 2);
        EACH(block, machine->blocks) {
            if (!(*block)->live_threads) continue;
            sweep(*block);
            if (!(*block)->live_threads) finished++, fruitless_sweeps = 0;
        }
    }
}

static CUresult try_running(Machine *machine) {
    if (!setjmp(machine->on_fault)) run_grid(machine);
    return machine->status;
}

static void free_blocks(Machine *machine) {
    EACH(block, machine->blocks) {
        for (uint32_t i = 0; i < machine->threads_per_block; i++) {
            free((*block)->threads[i].stack);
            free((*block)->threads[i].frames.items);
        }
        free((*block)->shared);
        free(*block);
    }
    free(machine->blocks.items);
}

CUresult ptx_run(const Launch *launch) {
    Machine machine = {
        .launch = launch,
        .threads_per_block = launch->block[0] * launch->block[1] * launch->block[2],
        .random = launch->seed,
        .deadline_s = cpu_seconds() + launch->timeout_s,
    };
    /* The caller's rounding and flushing must not reach the kernel, nor the kernel's exception flags the
     * caller. */
    fenv_t callers;
    fegetenv(&callers);
    fesetenv(FE_DFL_ENV);
    CUresult status = try_running(&machine);
    fesetenv(&callers);
    free_blocks(&machine);
    return status;
}
