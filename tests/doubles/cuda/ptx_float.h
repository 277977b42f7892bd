/* Between the bits of a floating-point register and a C double, which holds all of them exactly. */
#pragma once

#include <fenv.h>
#include <math.h>

#include "ptx_program.h"

static inline double as_double(uint64_t bits) { return (union { uint64_t bits; double value; }){bits}.value; }
static inline float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static inline uint64_t double_bits(double value) {
    return (union {
               double value;
               uint64_t bits;
           }){value}
        .bits;
}
static inline uint32_t float_bits(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

/* ptx_convert.c: f16 and bf16. */
double decode_half(uint64_t bits, Type type);
uint64_t encode_half(double value, Type type);

/* Keeps only the sign of a subnormal. */
static inline uint64_t flush(uint64_t bits, Type type) {
    uint64_t exponent = type.bits == 64 ? 0x7FFull << 52 : type.bits == 32 ? 0xFFu << 23 : 0x1Fu << 10;
    return bits & exponent ? bits : bits & 1ull << (type.bits - 1);
}

static inline double decode(uint64_t bits, Type type, uint64_t modifiers) {
    if (modifiers & M_FTZ) bits = flush(bits, type);
    return type.bits == 64 ? as_double(bits) : type.bits == 32 ? as_float(bits) : decode_half(bits, type);
}

/* Rounds in the current mode. */
static inline uint64_t encode(double value, Type type, uint64_t modifiers) {
    if (modifiers & M_SAT) value = value > 1 ? 1 : value > 0 ? value : 0;
    if (type.bits < 64 && isnan(value)) return mask_of(type.bits - 1);
    uint64_t bits = type.bits == 64   ? double_bits(value)
                    : type.bits == 32 ? float_bits(value)
                                      : encode_half(value, type);
    return modifiers & M_FTZ ? flush(bits, type) : bits;
}

/* Calls `compute` in the instruction's rounding mode. Through a volatile pointer, since GCC would otherwise
 * be free to move the arithmetic across fesetround. */
static inline uint64_t in_mode(int mode, Compute *compute, const Instruction *in, uint64_t a, uint64_t b,
                               uint64_t c) {
    Compute *volatile opaque = compute;
    fesetround(mode);
    uint64_t result = opaque(in, a, b, c, 0);
    fesetround(FE_TONEAREST);
    return result;
}

/* Like COMPUTE, for a body that runs in the instruction's rounding mode. */
#define ROUNDED(name)                                                                              \
    static Compute name##_body;                                                                    \
    COMPUTE(name) {                                                                                \
        uint64_t how = in->modifiers;                                                              \
        if (!(how & (M_RZ | M_RM | M_RP))) return name##_body(in, a, b, c, d);                     \
        int mode = how & M_RZ ? FE_TOWARDZERO : how & M_RM ? FE_DOWNWARD : FE_UPWARD;              \
        return in_mode(mode, name##_body, in, a, b, c);                                            \
    }                                                                                              \
    COMPUTE(name##_body)
