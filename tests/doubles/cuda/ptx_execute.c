/* One thread's turn. */
#include "ptx_machine.h"

#define MAX_STACK_BYTES (8 << 20)

/* A turn lasts this many branches. An access that may be part of a spin loop counts for many. */
#define TURN_FUEL 1024
#define POLLING_COST 128

static void enter_frame(Thread *thread) {
    thread->slots = (uint64_t *)(thread->stack + LAST(thread->frames).address);
}

void push_frame(Thread *thread, const Function *function, Instruction *call) {
    const Frame *caller = call ? &LAST(thread->frames) : NULL;
    size_t top = caller ? caller->address + caller->function->frame.count * sizeof(uint64_t) : 0;
    size_t address = round_up(top, function->frame_alignment),
           nbytes = function->frame.count * sizeof(uint64_t);
    if (address + nbytes > MAX_STACK_BYTES)
        fault(thread, call, CUDA_ERROR_HARDWARE_STACK_ERROR, "the stack overflows");
    if (address + nbytes > thread->stack_bytes) {
        thread->stack_bytes = 2 * address + nbytes;
        thread->stack = must(realloc(thread->stack, thread->stack_bytes));
    }
    memcpy(thread->stack + address, function->frame.items, nbytes);
    if (caller)
        memcpy(thread->stack + address, thread->stack + caller->address, FIXED_SLOTS * sizeof(uint64_t));
    APPEND(thread->frames, (Frame){function, address, call});
    enter_frame(thread);
    EACH(variable, function->addressed) thread->slots[variable->slot] += address;
}

static void copy_values(uint8_t *to_frame, Spans to, const uint8_t *from_frame, Spans from) {
    for (size_t i = 0; i < to.count; i++)
        memcpy(to_frame + to.items[i].offset, from_frame + from.items[i].offset, to.items[i].nbytes);
}

/* The linker lets no undefined function through but vprintf. */
static void call_vprintf(Thread *thread, const Instruction *in, const Call *call) {
    const Span *arguments = call->arguments.items;
    uint64_t *slots = thread->slots;
    int count = print_formatted(thread, in, slots[arguments[0].offset / 8], slots[arguments[1].offset / 8]);
    EACH(result, call->results) slots[result->offset / 8] = count;
}

/* Both return the next instruction. */
static Instruction *call_function(Thread *thread, Instruction *in) {
    Frame caller = LAST(thread->frames);
    const Call *call = &caller.function->calls.items[in->offset];
    if (!call->callee->is_defined) {
        call_vprintf(thread, in, call);
        return in + 1;
    }
    push_frame(thread, call->callee, in);
    copy_values((uint8_t *)thread->slots, call->callee->parameters, thread->stack + caller.address,
                call->arguments);
    return call->callee->code.items;
}

static Instruction *return_to_caller(Thread *thread) {
    Frame callee = thread->frames.items[--thread->frames.count];
    const Call *call = &LAST(thread->frames).function->calls.items[callee.call->offset];
    enter_frame(thread);
    copy_values((uint8_t *)thread->slots, call->results, thread->stack + callee.address,
                callee.function->results);
    return callee.call + 1;
}

static inline uint64_t read_bits(const uint8_t *bytes, unsigned bits) {
    uint64_t value = 0;
    if (bits == 64) memcpy(&value, bytes, 8);
    else if (bits == 32) memcpy(&value, bytes, 4);
    else if (bits == 16) memcpy(&value, bytes, 2);
    else value = *bytes;
    return value;
}

static inline void write_bits(uint8_t *bytes, unsigned bits, uint64_t value) {
    if (bits == 64) memcpy(bytes, &value, 8);
    else if (bits == 32) memcpy(bytes, &value, 4);
    else if (bits == 16) memcpy(bytes, &value, 2);
    else *bytes = value;
}

static inline uint8_t *operand_bytes(Thread *thread, Instruction *in, unsigned nbytes) {
    if (in->space == SPACE_PARAM) return (uint8_t *)thread->slots + in->offset;
    return locate(thread, in, thread->slots[in->base] + in->offset, nbytes);
}

static void load(Thread *thread, Instruction *in) {
    unsigned bits = in->type.bits;
    const uint8_t *bytes = operand_bytes(thread, in, in->count * bits / 8);
    for (int i = 0; i < in->count; i++, bytes += bits / 8)
        thread->slots[in->to[i]] = extend(read_bits(bytes, bits), in->type) & in->result_mask;
}

static void store(Thread *thread, Instruction *in) {
    unsigned bits = in->type.bits;
    uint8_t *bytes = operand_bytes(thread, in, in->count * bits / 8);
    for (int i = 0; i < in->count; i++, bytes += bits / 8)
        write_bits(bytes, bits, thread->slots[in->from[i]]);
}

static void update_atomically(Thread *thread, Instruction *in) {
    uint64_t *slots = thread->slots;
    uint8_t *bytes = operand_bytes(thread, in, in->type.bits / 8);
    uint64_t old = read_bits(bytes, in->type.bits);
    write_bits(bytes, in->type.bits, in->compute(in, old, slots[in->from[0]], slots[in->from[1]], 0));
    slots[in->to[0]] = old;
}

static inline uint64_t compute(const Instruction *in, const uint64_t *slots) {
    return in->compute(in, slots[in->from[0]], slots[in->from[1]], slots[in->from[2]], slots[in->from[3]]);
}

static uint64_t compute_halves(const Instruction *in, const uint64_t *slots) {
    unsigned bits = in->type.bits;
    uint64_t a = slots[in->from[0]], b = slots[in->from[1]], c = slots[in->from[2]], half = mask_of(bits);
    uint64_t low = in->compute(in, a & half, b & half, c & half, 0) & half;
    return in->compute(in, a >> bits, b >> bits, c >> bits, 0) << bits | low;
}

static void split(const Instruction *in, uint64_t *slots, uint64_t whole, int count, unsigned bits) {
    for (int i = 0; i < count; i++) slots[in->to[i]] = whole >> i * bits & mask_of(bits);
}

static uint64_t pack(const Instruction *in, const uint64_t *slots) {
    uint64_t whole = 0;
    for (int i = 0; i < in->count; i++) whole |= slots[in->from[i]] << i * in->source.bits;
    return whole;
}

static Instruction *code_of(const Thread *thread) { return LAST(thread->frames).function->code.items; }

static Instruction *indexed_target(Thread *thread, const Instruction *in) {
    Instruction *table = code_of(thread) + in->offset;
    uint64_t index = thread->slots[in->from[0]], count = table->offset - in->offset - 1;
    if (index >= count) fault(thread, in, CUDA_ERROR_INVALID_PC, "branch to target %lu of %lu", index, count);
    return table + 1 + index;
}

static void stop(Thread *thread, Instruction *at, ThreadState state) {
    thread->at = at;
    thread->state = state;
}

void run_thread(Thread *thread, int stores) {
    uint64_t *slots = thread->slots;
    Instruction *code = code_of(thread), *next = thread->at;
    int fuel = TURN_FUEL;
    stores += thread->is_held;
    thread->is_held = false;
    for (;;) {
        Instruction *in = next++;
        if (slots[in->guard] == in->skip_if) continue;
        if (in->operation == OP_COMPUTE) {
            slots[in->to[0]] = compute(in, slots) & in->result_mask;
            continue;
        }
        switch ((Operation)in->operation) {
        case OP_COMPUTE:
        case OP_NOTHING: break;
        case OP_COMPUTE_HALVES: slots[in->to[0]] = compute_halves(in, slots) & in->result_mask; break;
        case OP_COMPUTE_PAIR: split(in, slots, compute(in, slots), 2, 1); break;
        case OP_CARRY: slots[in->to[0]] = add_with_carry(in, slots) & in->result_mask; break;
        case OP_PACK: slots[in->to[0]] = pack(in, slots); break;
        case OP_UNPACK: split(in, slots, slots[in->from[0]], in->count, in->source.bits); break;
        case OP_LOAD:
            if (in->modifiers & M_ORDERED) fuel -= POLLING_COST;
            load(thread, in);
            break;
        case OP_STORE:
        case OP_ATOMIC:
            if (in->space < SPACE_LOCAL && stores-- == 0) {
                thread->is_held = true;
                return stop(thread, in, READY);
            }
            if (in->operation == OP_STORE) store(thread, in);
            else update_atomically(thread, in), fuel -= POLLING_COST;
            break;
        case OP_BRANCH:
            next = code + in->offset;
            if (--fuel < 0) return stop(thread, next, READY);
            break;
        case OP_BRANCH_INDEXED: next = indexed_target(thread, in); break;
        case OP_RETURN:
            if (thread->frames.count == 1) return stop(thread, in, EXITED);
            /* fall through */
        case OP_CALL:
            next = in->operation == OP_CALL ? call_function(thread, in) : return_to_caller(thread);
            slots = thread->slots;
            code = code_of(thread);
            break;
        case OP_EXIT: return stop(thread, in, EXITED);
        case OP_TRAP: fault(thread, in, CUDA_ERROR_LAUNCH_FAILED, "trap");
        case OP_BARRIER: return stop(thread, in, AT_BARRIER);
        case OP_WARP_BARRIER:
        case OP_SHUFFLE:
        case OP_VOTE:
        case OP_REDUCE:
        case OP_ACTIVE_MASK: return stop(thread, in, AT_WARP_OPERATION);
        }
    }
}
