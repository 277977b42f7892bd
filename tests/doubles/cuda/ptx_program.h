/* Decoded PTX.
 *
 * A call has one frame: an array of 64-bit slots that holds its registers, the constants that it uses, the
 * special registers, and its .param and .local variables. So every operand is a slot's number. A slot holds
 * its value zero-extended from the register's width.
 */
#pragma once

#include "ptx.h"

/* A generic address is a window plus a shared or local address. Global and constant addresses are generic. */
#define SHARED_WINDOW 0x180000000000ull
#define LOCAL_WINDOW 0x190000000000ull
#define WINDOW_BYTES (1ull << 32)

/* Shared variable i is at (i + 1) * SHARED_STRIDE, so an address tells which variable's bounds apply. */
#define SHARED_STRIDE (1u << 18)

typedef uint32_t Slot;

enum {
    SLOT_ZERO,
    SLOT_SINK,
    SLOT_TID,
    SLOT_NTID = SLOT_TID + 3,
    SLOT_CTAID = SLOT_NTID + 3,
    SLOT_NCTAID = SLOT_CTAID + 3,
    SLOT_LANEID = SLOT_NCTAID + 3,
    SLOT_WARPID,
    SLOT_NWARPID,
    SLOT_SMID,
    SLOT_NSMID,
    SLOT_LANEMASK_EQ,
    SLOT_LANEMASK_LT,
    SLOT_LANEMASK_LE,
    SLOT_LANEMASK_GT,
    SLOT_LANEMASK_GE,
    SLOT_DYNAMIC_SHARED_BYTES,
    SLOT_CLOCK, /* counts scheduling turns */
    SLOT_CARRY,
    FIXED_SLOTS
};

/* The kind is PTX's letter b, u, s or f; or p for a predicate, h for bfloat16. */
typedef struct { char kind; uint8_t bits; } Type;

typedef enum { SPACE_GENERIC, SPACE_GLOBAL, SPACE_CONST, SPACE_SHARED, SPACE_LOCAL, SPACE_PARAM } Space;

#define MODIFIERS(X)                                                                                     \
    X(RN) X(RZ) X(RM) X(RP) X(RNI) X(RZI) X(RMI) X(RPI) X(FTZ) X(SAT) X(APPROX) X(FULL) X(KEEP_NAN)      \
    X(LO) X(HI) X(WIDE) X(CC) X(RELU) X(AND) X(OR) X(XOR) X(ADD) X(LEAST) X(GREATEST) X(INC) X(DEC)      \
    X(EXCH) X(CAS) X(POPC) X(LEFT) X(RIGHT) X(WRAP) X(CLAMP) X(SHIFTAMT) X(UP) X(DOWN) X(BFLY) X(IDX)    \
    X(ALL) X(ANY) X(UNI) X(BALLOT) X(SYNC) X(ALIGNED) X(RED) X(WARP) X(TO) X(ORDERED) X(HINT) X(SPACE)   \
    X(VECTOR) X(COMPARISON) X(CLASS)

#define AS_POSITION(name) POSITION_OF_##name,
#define AS_BIT(name) M_##name = 1ull << POSITION_OF_##name,
enum { MODIFIERS(AS_POSITION) };
enum { MODIFIERS(AS_BIT) };

#define M_ROUNDING (M_RN | M_RZ | M_RM | M_RP)
#define M_INTEGRAL (M_RNI | M_RZI | M_RMI | M_RPI)
#define M_LOGIC (M_AND | M_OR | M_XOR)
#define M_ACCESS (M_SPACE | M_ORDERED | M_HINT)

/* A comparison, or testp's class, is the set of outcomes that make it true. */
enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
enum { IS_ZERO = 1, IS_SUBNORMAL = 2, IS_NORMAL = 4, IS_INFINITE = 8, IS_NAN = 16 };

typedef enum {
    OP_COMPUTE,
    OP_COMPUTE_HALVES, /* on both halves of packed operands */
    OP_COMPUTE_PAIR,   /* two predicates, from bits 0 and 1 of the result */
    OP_CARRY,
    OP_PACK,
    OP_UNPACK,
    OP_LOAD,
    OP_STORE,
    OP_ATOMIC,
    OP_BRANCH,
    OP_BRANCH_INDEXED,
    OP_CALL,
    OP_RETURN,
    OP_EXIT,
    OP_TRAP,
    OP_NOTHING,
    OP_BARRIER,
    OP_WARP_BARRIER,
    OP_SHUFFLE,
    OP_VOTE,
    OP_REDUCE,
    OP_ACTIVE_MASK,
} Operation;

typedef struct Instruction Instruction;

/* The result may have stray high bits. Operands that the instruction lacks are zero. */
typedef uint64_t Compute(const Instruction *in, uint64_t a, uint64_t b, uint64_t c, uint64_t d);

#define COMPUTE(name)                                                                        \
    static uint64_t name(UNUSED const Instruction *in, UNUSED uint64_t a, UNUSED uint64_t b, \
                         UNUSED uint64_t c, UNUSED uint64_t d)

struct Instruction {
    Compute *compute;
    uint64_t result_mask;
    Slot guard, to[4], from[4];
    uint8_t skip_if; /* the guard's value that skips the instruction */
    uint8_t operation, space, outcomes;
    uint8_t count;     /* elements of a vector */
    Type type, source; /* the first and second type in the name; the same if there is one */
    Slot base;         /* of an address; SLOT_ZERO in SPACE_PARAM, where the offset is into the frame */
    Slot members;      /* a warp operation's lane mask, or a barrier's thread count */
    uint32_t line;
    uint32_t region_hint; /* where in `regions` the last access went */
    uint64_t modifiers;
    int64_t offset; /* of an address; a branch's target; a call's number */
};

/* Spans count bytes from the start of a frame. */
typedef struct {
    Function *callee;
    Spans arguments, results;
    uint32_t line;
} Call;

/* A variable of the frame whose local address is put in `slot` on entry. */
typedef struct {
    Span span;
    Slot slot;
} Addressed;

struct Function {
    char *name;
    bool is_kernel, is_defined;
    LIST(Instruction) code;
    LIST(uint64_t) frame; /* as it is on entry */
    uint32_t frame_alignment, local_bytes;
    Spans parameters, results;
    LIST(Addressed) addressed;
    LIST(Call) calls;
    LIST(uint32_t) shared_used;
    Kernel kernel;
    Span *shared_layout; /* of a kernel: where each shared variable is in a block's memory */
};

typedef struct {
    uint32_t nbytes, alignment;
    bool is_dynamic;
} SharedVariable;

typedef struct {
    char *name;
    uint64_t address;
} GlobalVariable;

struct Program {
    LIST(Function *) functions;
    LIST(GlobalVariable) globals;
    LIST(SharedVariable) shared;
};

/* One form of an instruction. The letters of `operands`, with results first:
 *
 *   d, a   a result, a source of the first type      D, A   the same, twice as wide
 *   U, u   the same, 32 bits wide                    P, p   predicates; a source may be negated
 *   w      a source 64 bits wide                     +      the carry flag, as the fourth source
 *   r, v   a result, a source that may be a vector, and wider than the type
 *   b      a source of the second type               c      the same, which may be wider
 *   m      an address          l   a label           k      the `members` operand
 *   |      an optional second result, a predicate    ?      the next operand is optional
 */
typedef struct {
    const char *name;
    const char *kinds; /* of the last type in the name; empty if it has none */
    const char *operands;
    Compute *compute;
    uint64_t needs_one_of, allows;
    Operation operation;
} Form;

/* Each ends with an empty row. */
extern const Form integer_forms[], float_forms[], conversion_forms[];

static inline uint64_t mask_of(unsigned bits) { return bits < 64 ? (1ull << bits) - 1 : ~0ull; }

static inline int64_t sign_extend(uint64_t value, unsigned bits) {
    return (int64_t)(value << (64 - bits)) >> (64 - bits);
}

/* The value of `type` in the low bits of `value`, extended to 64 bits. */
static inline uint64_t extend(uint64_t value, Type type) {
    return type.kind == 's' ? (uint64_t)sign_extend(value, type.bits) : value & mask_of(type.bits);
}

static inline bool is_float(Type type) { return type.kind == 'f' || type.kind == 'h'; }

/* ptx_integer.c */
uint64_t add_with_carry(const Instruction *in, uint64_t *slots);
uint64_t combine_integers(const Instruction *in, uint64_t a, uint64_t b, uint64_t c, uint64_t d);

/* The two results of setp, or the one of set, for a comparison's outcome and the predicate to combine it
 * with. */
uint64_t comparison_result(const Instruction *in, unsigned outcome, bool other);
