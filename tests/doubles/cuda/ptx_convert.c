/* The cvt instruction, and the 16-bit floating-point formats. */
#include "ptx_float.h"

static int fraction_bits(Type type) { return type.kind == 'h' ? 7 : 10; }
static int exponent_bias(Type type) { return type.kind == 'h' ? 127 : 15; }

double decode_half(uint64_t bits, Type type) {
    int places = fraction_bits(type), bias = exponent_bias(type);
    int exponent = (bits & 0x7FFF) >> places, fraction = bits & mask_of(places);
    double magnitude = fraction ? NAN : INFINITY;
    if (exponent <= 2 * bias)
        magnitude = ldexp(fraction + ((exponent > 0) << places), MAX(exponent, 1) - bias - places);
    return bits & 0x8000 ? -magnitude : magnitude;
}

uint64_t encode_half(double value, Type type) {
    int places = fraction_bits(type), bias = exponent_bias(type);
    uint64_t sign = signbit(value) ? 0x8000 : 0, infinity = (2 * bias + 1) << places;
    if (value == 0 || isinf(value)) return sign | (value == 0 ? 0 : infinity);

    int exponent = MAX(ilogb(value), 1 - bias);
    /* The leading one, or a carry out of the fraction, adds itself to the exponent field. */
    uint64_t significand = fabs(nearbyint(ldexp(value, places - exponent)));
    uint64_t magnitude = ((uint64_t)(exponent + bias - 1) << places) + significand;
    int mode = fegetround();
    bool may_overflow = mode == FE_TONEAREST || mode == (sign ? FE_DOWNWARD : FE_UPWARD);
    return sign | MIN(magnitude, may_overflow ? infinity : infinity - 1);
}

/* In cvt, .ftz touches only f32. */
static uint64_t modifiers_for(const Instruction *in, Type type) {
    return type.bits == 32 ? in->modifiers : in->modifiers & ~M_FTZ;
}

static double float_operand(const Instruction *in, uint64_t bits) {
    double value = decode(bits & mask_of(in->source.bits), in->source, modifiers_for(in, in->source));
    uint64_t how = in->modifiers;
    if (!(how & M_INTEGRAL)) return value;
    return how & M_RZI   ? trunc(value)
           : how & M_RMI ? floor(value)
           : how & M_RPI ? ceil(value)
                         : nearbyint(value);
}

static uint64_t clamp(__int128 value, Type type) {
    __int128 greatest = mask_of(type.bits - (type.kind == 's')), least = type.kind == 's' ? -greatest - 1 : 0;
    return MAX(least, MIN(greatest, value));
}

COMPUTE(integer_to_integer) {
    a = extend(a, in->source);
    if (in->modifiers & M_SAT)
        return clamp(in->source.kind == 's' ? (__int128)(int64_t)a : (__int128)a, in->type);
    return extend(a, in->type);
}

ROUNDED(integer_to_float) {
    a = extend(a, in->source);
    /* A long double holds 64 bits, so there is only one rounding. */
    long double exact = in->source.kind == 's' ? (long double)(int64_t)a : (long double)a;
    return encode(in->type.bits == 32 ? (float)exact : (double)exact, in->type, modifiers_for(in, in->type));
}

COMPUTE(float_to_integer) {
    double value = float_operand(in, a);
    if (isnan(value))
        return in->source.bits == 64 || in->type.bits == 64 ? extend(1ull << (in->type.bits - 1), in->type)
                                                            : 0;
    return clamp(MAX(-0x1p65, MIN(0x1p65, value)), in->type);
}

ROUNDED(float_to_float) { return encode(float_operand(in, a), in->type, modifiers_for(in, in->type)); }

COMPUTE(from_integer) { return (is_float(in->type) ? integer_to_float : integer_to_integer)(in, a, 0, 0, 0); }
COMPUTE(from_float) { return (is_float(in->type) ? float_to_float : float_to_integer)(in, a, 0, 0, 0); }

const Form conversion_forms[] = {
    {"cvt", "us", "rc", from_integer, 0, M_ROUNDING | M_FTZ | M_SAT, OP_COMPUTE},
    {"cvt", "fh", "rc", from_float, 0, M_ROUNDING | M_INTEGRAL | M_FTZ | M_SAT, OP_COMPUTE},
    {0},
};
