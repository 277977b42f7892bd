/* Instructions on integers, bits and predicates. */
#include "ptx_program.h"

/* Holds every value of every integer type. */
typedef __int128 Wide;

static Wide value_of(uint64_t bits, Type type) {
    return type.kind == 's' ? (Wide)sign_extend(bits, type.bits) : (Wide)bits;
}

static unsigned __int128 product(const Instruction *in, uint64_t a, uint64_t b) {
    return (unsigned __int128)value_of(a, in->type) * (unsigned __int128)value_of(b, in->type);
}

static bool is_less(const Instruction *in, uint64_t a, uint64_t b) {
    Type type = in->source;
    return type.kind == 's' ? sign_extend(a, type.bits) < sign_extend(b, type.bits) : a < b;
}

static uint64_t saturate(int64_t value) { return MAX(INT32_MIN, MIN(INT32_MAX, value)); }

COMPUTE(move) { return a; }
COMPUTE(add) { return a + b; }
COMPUTE(subtract) { return a - b; }
COMPUTE(add_saturating) { return saturate(sign_extend(a, 32) + sign_extend(b, 32)); }
COMPUTE(subtract_saturating) { return saturate(sign_extend(a, 32) - sign_extend(b, 32)); }
COMPUTE(negate) { return -a; }
COMPUTE(absolute) { return sign_extend(a, in->type.bits) < 0 ? -a : a; }
COMPUTE(minimum) { return is_less(in, a, b) ? a : b; }
COMPUTE(maximum) { return is_less(in, a, b) ? b : a; }
COMPUTE(minimum_or_zero) { return maximum(in, minimum(in, a, b, 0, 0), 0, 0, 0); }
COMPUTE(maximum_or_zero) { return maximum(in, maximum(in, a, b, 0, 0), 0, 0, 0); }
COMPUTE(add_distance) { return c + (is_less(in, a, b) ? b - a : a - b); }

/* These serve mul too, whose third operand is zero. */
COMPUTE(multiply_low) { return a * b + c; }
COMPUTE(multiply_high) { return (uint64_t)(product(in, a, b) >> in->type.bits) + c; }
COMPUTE(multiply_wide) { return extend(a, in->type) * extend(b, in->type) + c; }

COMPUTE(multiply_24) {
    Type narrow = {in->type.kind, 24};
    return (extend(a, narrow) * extend(b, narrow) >> (in->modifiers & M_HI ? 16 : 0)) + c;
}

/* Division by zero does not trap; its result is unspecified. */
COMPUTE(divide) { return b ? (uint64_t)(value_of(a, in->type) / value_of(b, in->type)) : POISON; }
COMPUTE(remainder_of) { return b ? (uint64_t)(value_of(a, in->type) % value_of(b, in->type)) : POISON; }

COMPUTE(bit_and) { return a & b; }
COMPUTE(bit_or) { return a | b; }
COMPUTE(bit_xor) { return a ^ b; }
COMPUTE(bit_not) { return ~a; }
COMPUTE(logical_not) { return !a; }
COMPUTE(count_ones) { return __builtin_popcountll(a); }
COMPUTE(count_leading_zeros) { return in->type.bits - (a ? 64 - __builtin_clzll(a) : 0); }
COMPUTE(shift_left) { return b < 64 ? a << b : 0; }

COMPUTE(shift_right) {
    if (in->type.kind == 's') return sign_extend(a, in->type.bits) >> MIN(b, 63);
    return b < 64 ? a >> b : 0;
}

COMPUTE(funnel_shift) {
    unsigned distance = in->modifiers & M_CLAMP ? MIN(c, 32) : c % 32;
    uint64_t both = b << 32 | a;
    return in->modifiers & M_LEFT ? both << distance >> 32 : both >> distance;
}

COMPUTE(look_up_logic) {
    uint64_t result = 0;
    for (int row = 0; row < 8; row++)
        if (d >> row & 1) result |= (row & 4 ? a : ~a) & (row & 2 ? b : ~b) & (row & 1 ? c : ~c);
    return result;
}

COMPUTE(reverse_bits) {
    uint64_t result = 0;
    for (unsigned i = 0; i < in->type.bits; i++) result = result << 1 | (a >> i & 1);
    return result;
}

COMPUTE(find_top_bit) {
    a = extend(a, in->type);
    if (in->type.kind == 's' && (int64_t)a < 0) a = ~a;
    if (!a) return UINT32_MAX;
    unsigned position = 63 - __builtin_clzll(a);
    return in->modifiers & M_SHIFTAMT ? in->type.bits - 1 - position : position;
}

COMPUTE(extract_field) {
    unsigned length = c & 0xFF;
    if (!length) return 0;
    return extend(shift_right(in, a, b & 0xFF, 0, 0), (Type){in->type.kind, MIN(length, 64)});
}

COMPUTE(insert_field) {
    unsigned position = c & 0xFF;
    if (position >= 64) return b;
    uint64_t field = mask_of(d & 0xFF) << position;
    return (b & ~field) | (a << position & field);
}

COMPUTE(extend_field) {
    unsigned length = in->modifiers & M_CLAMP ? MIN(b, 32) : b % 32;
    return length ? extend(a, (Type){in->type.kind, length}) : 0;
}

COMPUTE(make_mask) {
    if (in->modifiers & M_CLAMP) return mask_of(MIN(b, 32)) << MIN(a, 32);
    return mask_of(b % 32) << a % 32;
}

COMPUTE(permute_bytes) {
    uint64_t bytes = b << 32 | a, result = 0;
    for (int i = 0; i < 4; i++, c >>= 4) {
        uint8_t byte = bytes >> 8 * (c & 7);
        if (c & 8) byte = byte & 0x80 ? 0xFF : 0;
        result |= (uint64_t)byte << 8 * i;
    }
    return result;
}

uint64_t comparison_result(const Instruction *in, unsigned outcome, bool other) {
    unsigned pair = in->outcomes & outcome ? 1 : 2, others = other ? 3 : 0;
    if (in->modifiers & M_AND) pair &= others;
    if (in->modifiers & M_OR) pair |= others;
    if (in->modifiers & M_XOR) pair ^= others;
    if (in->result_mask == 1) return pair;
    return !(pair & 1) ? 0 : in->type.kind == 'f' ? 0x3F800000 : UINT32_MAX;
}

COMPUTE(compare) { return comparison_result(in, a == b ? EQUAL : is_less(in, a, b) ? LESS : GREATER, c); }
COMPUTE(select_by_predicate) { return c ? a : b; }
COMPUTE(select_by_sign) { return (int32_t)c >= 0 ? a : b; }

static uint64_t window_of(const Instruction *in) {
    return in->space == SPACE_SHARED ? SHARED_WINDOW : in->space == SPACE_LOCAL ? LOCAL_WINDOW : 0;
}

COMPUTE(convert_address) { return in->modifiers & M_TO ? a - window_of(in) : a + window_of(in); }

COMPUTE(is_in_space) {
    uint64_t window = a & -WINDOW_BYTES;
    return (window == SHARED_WINDOW || window == LOCAL_WINDOW ? window : 0) == window_of(in);
}

/* The new value of an atomic's location, or one step of a warp's reduction. */
uint64_t combine_integers(const Instruction *in, uint64_t a, uint64_t b, uint64_t c, UNUSED uint64_t d) {
    uint64_t how = in->modifiers;
    if (how & M_ADD) return a + b;
    if (how & M_AND) return a & b;
    if (how & M_OR) return a | b;
    if (how & M_XOR) return a ^ b;
    if (how & M_LEAST) return minimum(in, a, b, 0, 0);
    if (how & M_GREATEST) return maximum(in, a, b, 0, 0);
    if (how & M_INC) return a >= b ? 0 : a + 1;
    if (how & M_DEC) return a == 0 || a > b ? b : a - 1;
    if (how & M_CAS) return a == b ? c : a;
    return b;
}

uint64_t add_with_carry(const Instruction *in, uint64_t *slots) {
    uint64_t a = slots[in->from[0]], b = slots[in->from[1]], carry = slots[in->from[3]];
    if (in->modifiers & (M_LO | M_HI)) {
        a = (uint64_t)(product(in, a, b) >> (in->modifiers & M_HI ? in->type.bits : 0)) & in->result_mask;
        b = slots[in->from[2]];
    }
    Wide total = in->compute == subtract ? (Wide)a - b - carry : (Wide)a + b + carry;
    if (in->modifiers & M_CC) slots[SLOT_CARRY] = total >> in->type.bits & 1;
    return total;
}


const Form integer_forms[] = {
    {"mov", "pbusf", "da", move, 0, 0, OP_COMPUTE},
    {"add", "us", "daa", add, 0, 0, OP_COMPUTE},
    {"add", "s", "daa", add_saturating, M_SAT, 0, OP_COMPUTE},
    {"add", "us", "daa", add, M_CC, 0, OP_CARRY},
    {"addc", "us", "daa+", add, 0, M_CC, OP_CARRY},
    {"sub", "us", "daa", subtract, 0, 0, OP_COMPUTE},
    {"sub", "s", "daa", subtract_saturating, M_SAT, 0, OP_COMPUTE},
    {"sub", "us", "daa", subtract, M_CC, 0, OP_CARRY},
    {"subc", "us", "daa+", subtract, 0, M_CC, OP_CARRY},
    {"mul", "us", "daa", multiply_low, M_LO, 0, OP_COMPUTE},
    {"mul", "us", "daa", multiply_high, M_HI, 0, OP_COMPUTE},
    {"mul", "us", "Daa", multiply_wide, M_WIDE, 0, OP_COMPUTE},
    {"mad", "us", "daaa", multiply_low, M_LO, 0, OP_COMPUTE},
    {"mad", "us", "daaa", multiply_high, M_HI, 0, OP_COMPUTE},
    {"mad", "us", "DaaA", multiply_wide, M_WIDE, 0, OP_COMPUTE},
    {"mad", "us", "daaa", add, M_LO | M_HI, M_CC, OP_CARRY},
    {"madc", "us", "daaa+", add, M_LO | M_HI, M_CC, OP_CARRY},
    {"mul24", "us", "daa", multiply_24, M_LO | M_HI, 0, OP_COMPUTE},
    {"mad24", "us", "daaa", multiply_24, M_LO | M_HI, 0, OP_COMPUTE},
    {"sad", "us", "daaa", add_distance, 0, 0, OP_COMPUTE},
    {"div", "us", "daa", divide, 0, 0, OP_COMPUTE},
    {"rem", "us", "daa", remainder_of, 0, 0, OP_COMPUTE},
    {"neg", "s", "da", negate, 0, 0, OP_COMPUTE},
    {"abs", "s", "da", absolute, 0, 0, OP_COMPUTE},
    {"min", "us", "daa", minimum, 0, 0, OP_COMPUTE},
    {"max", "us", "daa", maximum, 0, 0, OP_COMPUTE},
    {"min", "s", "daa", minimum_or_zero, M_RELU, 0, OP_COMPUTE},
    {"max", "s", "daa", maximum_or_zero, M_RELU, 0, OP_COMPUTE},
    {"and", "pb", "daa", bit_and, 0, 0, OP_COMPUTE},
    {"or", "pb", "daa", bit_or, 0, 0, OP_COMPUTE},
    {"xor", "pb", "daa", bit_xor, 0, 0, OP_COMPUTE},
    {"not", "pb", "da", bit_not, 0, 0, OP_COMPUTE},
    {"cnot", "b", "da", logical_not, 0, 0, OP_COMPUTE},
    {"lop3", "b", "daaau", look_up_logic, 0, 0, OP_COMPUTE},
    {"shl", "b", "dau", shift_left, 0, 0, OP_COMPUTE},
    {"shr", "bus", "dau", shift_right, 0, 0, OP_COMPUTE},
    {"shf", "b", "daau", funnel_shift, M_LEFT | M_RIGHT, M_WRAP | M_CLAMP, OP_COMPUTE},
    {"popc", "b", "Ua", count_ones, 0, 0, OP_COMPUTE},
    {"clz", "b", "Ua", count_leading_zeros, 0, 0, OP_COMPUTE},
    {"brev", "b", "da", reverse_bits, 0, 0, OP_COMPUTE},
    {"bfind", "us", "Ua", find_top_bit, 0, M_SHIFTAMT, OP_COMPUTE},
    {"bfe", "us", "dauu", extract_field, 0, 0, OP_COMPUTE},
    {"bfi", "b", "daauu", insert_field, 0, 0, OP_COMPUTE},
    {"szext", "us", "dau", extend_field, M_WRAP | M_CLAMP, 0, OP_COMPUTE},
    {"bmsk", "b", "duu", make_mask, M_WRAP | M_CLAMP, 0, OP_COMPUTE},
    {"prmt", "b", "daaa", permute_bytes, 0, 0, OP_COMPUTE},
    {"setp", "bus", "P|aa?p", compare, M_COMPARISON, M_LOGIC, OP_COMPUTE},
    {"set", "bus", "dbb?p", compare, M_COMPARISON, M_LOGIC, OP_COMPUTE},
    {"selp", "busf", "daap", select_by_predicate, 0, 0, OP_COMPUTE},
    {"slct", "s", "daab", select_by_sign, 0, 0, OP_COMPUTE},
    {"cvta", "u", "da", convert_address, M_SPACE, M_TO, OP_COMPUTE},
    {"isspacep", "", "Pw", is_in_space, M_SPACE, 0, OP_COMPUTE},
    {0},
};
