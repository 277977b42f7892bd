/* Floating-point instructions.
 *
 * Narrow types are computed in double and rounded again. For + - * / and sqrt that gives the correctly
 * rounded result in every mode, because a double has more than twice their precision.
 */
#include "ptx_float.h"

#define IN(bits) decode(bits, in->source, in->modifiers)
#define OUT(value) encode(value, in->type, in->modifiers)

ROUNDED(add) { return OUT(IN(a) + IN(b)); }
ROUNDED(subtract) { return OUT(IN(a) - IN(b)); }
ROUNDED(multiply) { return OUT(IN(a) * IN(b)); }
ROUNDED(divide) { return OUT(IN(a) / IN(b)); }
ROUNDED(reciprocal) { return OUT(1 / IN(a)); }
ROUNDED(square_root) { return OUT(sqrt(IN(a))); }
ROUNDED(multiply_add) {
    return OUT(in->type.bits == 32 ? fmaf(IN(a), IN(b), IN(c)) : fma(IN(a), IN(b), IN(c)));
}

/* Approximate division and roots are off in the last bit, as on hardware, so that a test of exact results
 * notices them. */
COMPUTE(divide_full) {
    int exponent;
    double inverse = (float)frexp(1 / IN(b), &exponent);
    return OUT(IN(a) * ldexp(inverse, exponent));
}

COMPUTE(divide_approximately) {
    return fabs(IN(b)) > 0x1p126 ? OUT(IN(a) * copysign(0, IN(b))) : divide_full(in, a, b, 0, 0);
}

COMPUTE(square_root_approximately) { return in_mode(FE_TOWARDZERO, square_root_body, in, a, 0, 0); }

/* The .approx.ftz.f64 forms read and write only the upper word. */
static uint64_t significant_bits(const Instruction *in) {
    return in->type.bits == 64 && in->modifiers & M_FTZ ? ~0ull << 32 : ~0ull;
}

COMPUTE(reciprocal_approximately) { return OUT(1 / IN(a & significant_bits(in))) & significant_bits(in); }
COMPUTE(reciprocal_root) { return OUT(1 / sqrt(IN(a & significant_bits(in)))) & significant_bits(in); }
COMPUTE(sine) { return OUT(sin(IN(a))); }
COMPUTE(cosine) { return OUT(cos(IN(a))); }
COMPUTE(power_of_two) { return OUT(exp2(IN(a))); }
COMPUTE(logarithm) { return OUT(log2(IN(a))); }
COMPUTE(hyperbolic_tangent) { return OUT(tanh(IN(a))); }

COMPUTE(negate) { return OUT(-IN(a)); }
COMPUTE(absolute) { return OUT(fabs(IN(a))); }

/* The sign comes from the first operand, unlike in C. */
COMPUTE(copy_sign) {
    uint64_t sign = 1ull << (in->type.bits - 1);
    return (a & sign) | (b & ~sign);
}

static double extreme(const Instruction *in, double x, double y, bool least) {
    if (isnan(x) || isnan(y)) return in->modifiers & M_KEEP_NAN ? NAN : isnan(x) ? y : x;
    bool x_is_less = x < y || (x == y && signbit(x));
    return x_is_less == least ? x : y;
}

static uint64_t extreme_of_operands(const Instruction *in, uint64_t a, uint64_t b, uint64_t c, bool least) {
    double result = extreme(in, IN(a), IN(b), least);
    return OUT(in->from[2] == SLOT_ZERO ? result : extreme(in, result, IN(c), least));
}

COMPUTE(minimum) { return extreme_of_operands(in, a, b, c, true); }
COMPUTE(maximum) { return extreme_of_operands(in, a, b, c, false); }

COMPUTE(compare) {
    double x = IN(a), y = IN(b);
    return comparison_result(in, x < y ? LESS : x > y ? GREATER : x == y ? EQUAL : UNORDERED, c);
}

COMPUTE(select_by_sign) { return IN(c) >= 0 ? a : b; }

COMPUTE(classify) {
    double x = IN(a);
    unsigned outcome = flush(a, in->type) != a ? IS_SUBNORMAL : IS_NORMAL;
    if (x == 0) outcome = IS_ZERO;
    if (!isfinite(x)) outcome = isnan(x) ? IS_NAN : IS_INFINITE;
    return (in->outcomes & outcome) != 0;
}

/* In global memory, an atomic sum of f32 flushes subnormals. */
COMPUTE(add_atomically) {
    uint64_t how = in->type.bits == 32 && in->space != SPACE_SHARED ? M_FTZ : 0;
    return encode(decode(a, in->type, how) + decode(b, in->type, how), in->type, how);
}


const Form float_forms[] = {
    {"add", "fh", "daa", add, 0, M_ROUNDING | M_FTZ | M_SAT, OP_COMPUTE},
    {"sub", "fh", "daa", subtract, 0, M_ROUNDING | M_FTZ | M_SAT, OP_COMPUTE},
    {"mul", "fh", "daa", multiply, 0, M_ROUNDING | M_FTZ | M_SAT, OP_COMPUTE},
    {"fma", "fh", "daaa", multiply_add, M_ROUNDING, M_FTZ | M_SAT, OP_COMPUTE},
    {"mad", "f", "daaa", multiply_add, M_ROUNDING, M_FTZ | M_SAT, OP_COMPUTE},
    {"div", "f", "daa", divide, M_ROUNDING, M_FTZ, OP_COMPUTE},
    {"div", "f", "daa", divide_full, M_FULL, M_FTZ, OP_COMPUTE},
    {"div", "f", "daa", divide_approximately, M_APPROX, M_FTZ, OP_COMPUTE},
    {"rcp", "f", "da", reciprocal, M_ROUNDING, M_FTZ, OP_COMPUTE},
    {"rcp", "f", "da", reciprocal_approximately, M_APPROX, M_FTZ, OP_COMPUTE},
    {"sqrt", "f", "da", square_root, M_ROUNDING, M_FTZ, OP_COMPUTE},
    {"sqrt", "f", "da", square_root_approximately, M_APPROX, M_FTZ, OP_COMPUTE},
    {"rsqrt", "f", "da", reciprocal_root, M_APPROX, M_FTZ, OP_COMPUTE},
    {"sin", "f", "da", sine, M_APPROX, M_FTZ, OP_COMPUTE},
    {"cos", "f", "da", cosine, M_APPROX, M_FTZ, OP_COMPUTE},
    {"ex2", "fh", "da", power_of_two, M_APPROX, M_FTZ, OP_COMPUTE},
    {"lg2", "f", "da", logarithm, M_APPROX, M_FTZ, OP_COMPUTE},
    {"tanh", "fh", "da", hyperbolic_tangent, M_APPROX, 0, OP_COMPUTE},
    {"neg", "fh", "da", negate, 0, M_FTZ, OP_COMPUTE},
    {"abs", "fh", "da", absolute, 0, M_FTZ, OP_COMPUTE},
    {"copysign", "f", "daa", copy_sign, 0, 0, OP_COMPUTE},
    {"min", "fh", "daa?a", minimum, 0, M_FTZ | M_KEEP_NAN, OP_COMPUTE},
    {"max", "fh", "daa?a", maximum, 0, M_FTZ | M_KEEP_NAN, OP_COMPUTE},
    {"setp", "fh", "P|aa?p", compare, M_COMPARISON, M_LOGIC | M_FTZ, OP_COMPUTE},
    {"set", "f", "dbb?p", compare, M_COMPARISON, M_LOGIC | M_FTZ, OP_COMPUTE},
    {"slct", "f", "daab", select_by_sign, 0, M_FTZ, OP_COMPUTE},
    {"testp", "f", "Pa", classify, M_CLASS, 0, OP_COMPUTE},
    {"atom", "fh", "dma", add_atomically, M_ADD, M_ACCESS, OP_ATOMIC},
    {"red", "fh", "ma", add_atomically, M_ADD, M_ACCESS, OP_ATOMIC},
    {0},
};
