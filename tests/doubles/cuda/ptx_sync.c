/* Completes the instructions that threads execute together. As on hardware, nobody waits for an exited
 * thread. */
#include "ptx_machine.h"

#define BARRIER_COUNT 16

#define EACH_LANE(lane, mask) \
    for (uint32_t rest = (mask), lane; rest && (lane = __builtin_ctz(rest), true); rest &= rest - 1)

static uint64_t operand(const Thread *thread, int index) { return thread->slots[thread->at->from[index]]; }

static uint32_t members_of(const Thread *thread) { return thread->slots[thread->at->members]; }

static void resume(Thread *thread, uint64_t result) {
    thread->slots[thread->at->to[0]] = result & thread->at->result_mask;
    thread->at++;
    thread->state = READY;
}

static uint64_t shuffle(const Thread *lanes, int lane, uint32_t group, bool *in_range) {
    const Thread *thread = &lanes[lane];
    uint64_t how = thread->at->modifiers;
    int distance = operand(thread, 1) & 31, segment = operand(thread, 2) >> 8 & 31;
    int first = lane & segment, bound = first | (operand(thread, 2) & 31 & ~segment);
    int source = first | (distance & ~segment);
    if (how & M_UP) source = lane - distance;
    if (how & M_DOWN) source = lane + distance;
    if (how & M_BFLY) source = lane ^ distance;
    *in_range = how & M_UP ? source >= bound : source <= bound;
    if (!*in_range) source = lane;
    return group >> source & 1 ? operand(&lanes[source], 0) : POISON;
}

static uint64_t vote(const Thread *lanes, uint32_t group, uint64_t how) {
    uint32_t ayes = 0;
    EACH_LANE(lane, group) ayes |= operand(&lanes[lane], 0) << lane;
    if (how & M_BALLOT) return ayes;
    if (how & M_ANY) return ayes != 0;
    return ayes == group || (how & M_UNI && !ayes);
}

static uint64_t reduce(const Thread *lanes, uint32_t group, const Instruction *in) {
    uint64_t total = operand(&lanes[__builtin_ctz(group)], 0);
    EACH_LANE(lane, group & (group - 1)) total = in->compute(in, total, operand(&lanes[lane], 0), 0, 0);
    return total;
}

static void complete(Thread *lanes, uint32_t group) {
    const Instruction *in = lanes[__builtin_ctz(group)].at;
    if (in->operation == OP_SHUFFLE) {
        uint64_t values[WARP_SIZE];
        bool in_range[WARP_SIZE];
        EACH_LANE(lane, group) values[lane] = shuffle(lanes, lane, group, &in_range[lane]);
        EACH_LANE(lane, group) {
            lanes[lane].slots[lanes[lane].at->to[1]] = in_range[lane];
            resume(&lanes[lane], values[lane]);
        }
        return;
    }
    uint64_t result = group;
    if (in->operation == OP_VOTE) result = vote(lanes, group, in->modifiers);
    if (in->operation == OP_REDUCE) result = reduce(lanes, group, in);
    EACH_LANE(lane, group) resume(&lanes[lane], result);
}

/* Lanes meet at the same operation with the same mask, even at different places in the code. */
static bool meets(const Thread *a, const Thread *b) {
    if (a->at->operation == OP_ACTIVE_MASK) return a->at == b->at;
    return a->at->operation == b->at->operation && a->at->modifiers == b->at->modifiers &&
           members_of(a) == members_of(b);
}

uint32_t release_warp(Thread *lanes, unsigned count) {
    uint32_t live = 0, waiting = 0, released = 0;
    bool some_are_held = false;
    for (unsigned lane = 0; lane < count; lane++) {
        live |= (uint32_t)(lanes[lane].state != EXITED) << lane;
        waiting |= (uint32_t)(lanes[lane].state == AT_WARP_OPERATION) << lane;
        some_are_held |= lanes[lane].is_held;
    }
    while (waiting) {
        const Thread *leader = &lanes[__builtin_ctz(waiting)];
        uint32_t group = 0;
        EACH_LANE(lane, waiting) group |= (uint32_t)meets(leader, &lanes[lane]) << lane;
        waiting &= ~group;

        uint32_t members = members_of(leader);
        if (leader->at->operation == OP_ACTIVE_MASK) {
            if (some_are_held) continue;
        } else if (group & ~members) {
            const Thread *stranger = &lanes[__builtin_ctz(group & ~members)];
            fault(stranger, stranger->at, CUDA_ERROR_ILLEGAL_INSTRUCTION, "the mask %#x leaves this lane out",
                  members);
        } else if (group != (members & live)) {
            continue;
        }
        complete(lanes, group);
        released |= group;
    }
    return released;
}

static bool waits_at(const Thread *thread, uint64_t barrier) {
    return thread->state == AT_BARRIER && operand(thread, 0) == barrier;
}

static void check_alignment(const Thread *a, const Thread *b) {
    if (a->at != b->at && (a->at->modifiers | b->at->modifiers) & M_ALIGNED)
        fault(a, a->at, CUDA_ERROR_LAUNCH_FAILED, "divergent barrier: another thread waits on line %u",
              b->at->line);
}

/* A warp arrives when all its live threads have. Returns the mask of such warps. */
static uint32_t arrived_warps(const Block *block, uint64_t barrier) {
    uint32_t some = 0, missing = 0;
    for (uint32_t i = 0; i < block->machine->threads_per_block; i++) {
        const Thread *thread = &block->threads[i];
        if (waits_at(thread, barrier)) some |= 1u << i / WARP_SIZE;
        else if (thread->state != EXITED) missing |= 1u << i / WARP_SIZE;
    }
    return some & ~missing;
}

static void release_barrier(Block *block, uint64_t barrier) {
    uint32_t warps = arrived_warps(block, barrier), count = 0, ayes = 0;
    Thread *arrived[WARP_SIZE * WARP_SIZE];
    for (uint32_t i = 0; i < block->machine->threads_per_block; i++)
        if (warps >> i / WARP_SIZE & 1 && block->threads[i].state != EXITED)
            arrived[count++] = &block->threads[i];
    if (!count) return;
    uint32_t expected = members_of(arrived[0]);
    if (expected % WARP_SIZE)
        fault(arrived[0], arrived[0]->at, CUDA_ERROR_ILLEGAL_INSTRUCTION, "a barrier for %u threads",
              expected);
    if (expected ? (uint32_t)__builtin_popcount(warps) * WARP_SIZE < expected : count < block->live_threads)
        return;

    for (uint32_t i = 0; i < count; i++) {
        ayes += operand(arrived[i], 1);
        if (!i) continue;
        /* With a thread count, different warps may use different instructions. */
        bool same_warp =
            (arrived[i] - block->threads) / WARP_SIZE == (arrived[i - 1] - block->threads) / WARP_SIZE;
        if (!expected || same_warp) check_alignment(arrived[i], arrived[i - 1]);
    }
    for (uint32_t i = 0; i < count; i++) {
        uint64_t how = arrived[i]->at->modifiers;
        resume(arrived[i], how & M_AND ? ayes == count : how & M_OR ? ayes > 0 : ayes);
    }
}

void release_barriers(Block *block) {
    uint32_t in_use = 0;
    for (uint32_t i = 0; i < block->machine->threads_per_block; i++) {
        const Thread *thread = &block->threads[i];
        if (thread->state != AT_BARRIER) continue;
        if (operand(thread, 0) >= BARRIER_COUNT)
            fault(thread, thread->at, CUDA_ERROR_ILLEGAL_INSTRUCTION, "there is no barrier %lu",
                  operand(thread, 0));
        in_use |= 1u << operand(thread, 0);
    }
    for (unsigned barrier = 0; barrier < BARRIER_COUNT; barrier++)
        if (in_use >> barrier & 1) release_barrier(block, barrier);
}
