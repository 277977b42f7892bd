/* From an instruction's dotted name to its form, types and modifiers. */
#include "ptx_parser.h"

#define M_COMBINING (M_LOGIC | M_ADD | M_LEAST | M_GREATEST)
#define M_ATOMIC (M_COMBINING | M_INC | M_DEC)

static const Form control_forms[] = {
    {"ld", "busf", "rm", NULL, 0, M_ACCESS | M_VECTOR, OP_LOAD},
    {"ldu", "busf", "rm", NULL, 0, M_SPACE | M_VECTOR, OP_LOAD},
    {"st", "busf", "mv", NULL, 0, M_ACCESS | M_VECTOR, OP_STORE},
    {"atom", "bus", "dma", combine_integers, M_ATOMIC | M_EXCH, M_ACCESS, OP_ATOMIC},
    {"atom", "b", "dmaa", combine_integers, M_CAS, M_ACCESS, OP_ATOMIC},
    {"red", "bus", "ma", combine_integers, M_ATOMIC, M_ACCESS, OP_ATOMIC},
    {"membar", "", "", NULL, M_HINT, 0, OP_NOTHING},
    {"fence", "", "", NULL, M_HINT, M_ORDERED, OP_NOTHING},
    {"nanosleep", "u", "u", NULL, 0, 0, OP_NOTHING},
    {"bra", "", "l", NULL, 0, M_UNI, OP_BRANCH},
    {"brx", "", "ul", NULL, M_IDX, M_UNI, OP_BRANCH_INDEXED},
    {"call", "", "", NULL, 0, M_UNI, OP_CALL},
    {"ret", "", "", NULL, 0, M_UNI, OP_RETURN},
    {"exit", "", "", NULL, 0, 0, OP_EXIT},
    {"trap", "", "", NULL, 0, 0, OP_TRAP},
    {"bar", "", "k", NULL, M_WARP, M_SYNC, OP_WARP_BARRIER},
    {"barrier", "", "u?k", NULL, M_SYNC, M_ALIGNED | M_HINT, OP_BARRIER},
    {"barrier", "u", "Uup", NULL, M_POPC, M_RED | M_ALIGNED | M_HINT, OP_BARRIER},
    {"barrier", "p", "Pup", NULL, M_AND | M_OR, M_RED | M_ALIGNED | M_HINT, OP_BARRIER},
    {"shfl", "b", "d|auuk", NULL, M_UP | M_DOWN | M_BFLY | M_IDX, M_SYNC, OP_SHUFFLE},
    {"vote", "p", "Ppk", NULL, M_ALL | M_ANY | M_UNI, M_SYNC, OP_VOTE},
    {"vote", "b", "Upk", NULL, M_BALLOT, M_SYNC, OP_VOTE},
    {"redux", "bus", "dak", combine_integers, M_COMBINING, M_SYNC, OP_REDUCE},
    {"activemask", "b", "U", NULL, 0, 0, OP_ACTIVE_MASK},
    {0},
};

typedef struct {
    const char *name;
    uint64_t bit;
    uint8_t value; /* the space, vector length or outcomes */
} Modifier;

static const Modifier modifiers[] = {
    {"rn", M_RN, 0}, {"rz", M_RZ, 0}, {"rm", M_RM, 0}, {"rp", M_RP, 0},
    {"rni", M_RNI, 0}, {"rzi", M_RZI, 0}, {"rmi", M_RMI, 0}, {"rpi", M_RPI, 0},
    {"ftz", M_FTZ, 0}, {"sat", M_SAT, 0}, {"approx", M_APPROX, 0}, {"full", M_FULL, 0},
    {"NaN", M_KEEP_NAN, 0},
    {"lo", M_LO, 0}, {"hi", M_HI, 0}, {"wide", M_WIDE, 0}, {"cc", M_CC, 0}, {"relu", M_RELU, 0},
    {"and", M_AND, 0}, {"or", M_OR, 0}, {"xor", M_XOR, 0}, {"add", M_ADD, 0}, {"popc", M_POPC, 0},
    {"min", M_LEAST, 0}, {"max", M_GREATEST, 0}, {"inc", M_INC, 0}, {"dec", M_DEC, 0},
    {"exch", M_EXCH, 0}, {"cas", M_CAS, 0},
    {"l", M_LEFT, 0}, {"r", M_RIGHT, 0}, {"wrap", M_WRAP, 0}, {"clamp", M_CLAMP, 0},
    {"shiftamt", M_SHIFTAMT, 0},
    {"up", M_UP, 0}, {"down", M_DOWN, 0}, {"bfly", M_BFLY, 0}, {"idx", M_IDX, 0},
    {"all", M_ALL, 0}, {"any", M_ANY, 0}, {"uni", M_UNI, 0}, {"ballot", M_BALLOT, 0},
    {"sync", M_SYNC, 0}, {"aligned", M_ALIGNED, 0}, {"red", M_RED, 0}, {"warp", M_WARP, 0},
    {"to", M_TO, 0}, {"v2", M_VECTOR, 2}, {"v4", M_VECTOR, 4},

    {"global", M_SPACE, SPACE_GLOBAL}, {"const", M_SPACE, SPACE_CONST}, {"local", M_SPACE, SPACE_LOCAL},
    {"shared", M_SPACE, SPACE_SHARED}, {"shared::cta", M_SPACE, SPACE_SHARED},
    {"param", M_SPACE, SPACE_PARAM}, {"param::entry", M_SPACE, SPACE_PARAM},
    {"param::func", M_SPACE, SPACE_PARAM},

    /* Memory here is sequentially consistent, so orderings, scopes and cache hints change no result. */
    {"volatile", M_ORDERED, 0}, {"relaxed", M_ORDERED, 0}, {"acquire", M_ORDERED, 0},
    {"release", M_ORDERED, 0}, {"acq_rel", M_ORDERED, 0}, {"sc", M_ORDERED, 0},
    {"cta", M_HINT, 0}, {"cluster", M_HINT, 0}, {"gpu", M_HINT, 0}, {"gl", M_HINT, 0}, {"sys", M_HINT, 0},
    {"weak", M_HINT, 0}, {"nc", M_HINT, 0}, {"ca", M_HINT, 0}, {"cg", M_HINT, 0}, {"cs", M_HINT, 0},
    {"lu", M_HINT, 0}, {"cv", M_HINT, 0}, {"wb", M_HINT, 0}, {"wt", M_HINT, 0}, {"noftz", M_HINT, 0},

    {"finite", M_CLASS, IS_ZERO | IS_SUBNORMAL | IS_NORMAL}, {"infinite", M_CLASS, IS_INFINITE},
    {"number", M_CLASS, IS_NAN - 1}, {"notanumber", M_CLASS, IS_NAN},
    {"normal", M_CLASS, IS_ZERO | IS_NORMAL}, {"subnormal", M_CLASS, IS_SUBNORMAL},
    {0},
};

/* Apart from the others, because .lo and .hi are in both. */
static const Modifier comparisons[] = {
    {"eq", M_COMPARISON, EQUAL}, {"equ", M_COMPARISON, EQUAL | UNORDERED},
    {"ne", M_COMPARISON, LESS | GREATER}, {"neu", M_COMPARISON, LESS | GREATER | UNORDERED},
    {"lt", M_COMPARISON, LESS}, {"ltu", M_COMPARISON, LESS | UNORDERED},
    {"le", M_COMPARISON, LESS | EQUAL}, {"leu", M_COMPARISON, LESS | EQUAL | UNORDERED},
    {"gt", M_COMPARISON, GREATER}, {"gtu", M_COMPARISON, GREATER | UNORDERED},
    {"ge", M_COMPARISON, GREATER | EQUAL}, {"geu", M_COMPARISON, GREATER | EQUAL | UNORDERED},
    {"lo", M_COMPARISON, LESS}, {"ls", M_COMPARISON, LESS | EQUAL},
    {"hi", M_COMPARISON, GREATER}, {"hs", M_COMPARISON, GREATER | EQUAL},
    {"num", M_COMPARISON, LESS | EQUAL | GREATER}, {"nan", M_COMPARISON, UNORDERED},
    {0},
};

static bool apply_modifier(const Modifier *table, Text name, Instruction *in) {
    while (table->name && !text_is(name, table->name)) table++;
    in->modifiers |= table->bit;
    if (table->bit == M_SPACE) in->space = table->value;
    else if (table->bit == M_VECTOR) in->count = table->value;
    else if (table->value) in->outcomes = table->value;
    return table->name;
}

static bool apply_type(Text name, Instruction *in, bool *packed) {
    bool is_pair = name.length > 2 && !memcmp(name.start + name.length - 2, "x2", 2);
    Type type = type_named((Text){name.start, name.length - 2 * is_pair});
    if (!type.kind) return false;
    if (!in->type.kind) in->type = type;
    in->source = type;
    *packed |= is_pair;
    return true;
}

static Text next_part(Text *rest) {
    const char *dot = memchr(rest->start, '.', rest->length);
    Text part = {rest->start, dot ? dot - rest->start : rest->length};
    int used = part.length + (dot != NULL);
    *rest = (Text){rest->start + used, rest->length - used};
    return part;
}

static bool fits(const Form *form, Text name, const Instruction *in) {
    if (*form->name != *name.start || !text_is(name, form->name)) return false;
    if (in->source.kind ? !strchr(form->kinds, in->source.kind) : *form->kinds) return false;
    if (form->needs_one_of && !(in->modifiers & form->needs_one_of)) return false;
    return !(in->modifiers & ~(form->needs_one_of | form->allows));
}

static const Form *find_form(Text name, const Instruction *in) {
    const Form *tables[] = {control_forms, integer_forms, float_forms, conversion_forms};
    for (size_t i = 0; i < LENGTH(tables); i++)
        for (const Form *form = tables[i]; form->name; form++)
            if (fits(form, name, in)) return form;
    return NULL;
}

/* Valid PTX, for which hardware can give another answer than the manual. */
static const char *const miscompiled[] = {"neg.s16", "abs.s16", "min.s16", "min.u16", "max.s16", "max.u16"};

const Form *decode_mnemonic(Parser *parser, Text mnemonic, Instruction *in) {
    for (size_t i = 0; i < LENGTH(miscompiled); i++)
        if (text_is(mnemonic, miscompiled[i])) INVALID(parser, "ptxas miscompiles '%s'", miscompiled[i]);
    Text rest = mnemonic, name = next_part(&rest);
    bool compares = text_is(name, "setp") || text_is(name, "set"), packed = false, known = true;
    while (rest.length && known) {
        Text part = next_part(&rest);
        known = apply_type(part, in, &packed) || (compares && apply_modifier(comparisons, part, in)) ||
                apply_modifier(modifiers, part, in);
    }
    if (text_is(name, "bar") && !(in->modifiers & M_WARP)) {
        name = (Text){"barrier", 7};
        in->modifiers |= M_ALIGNED;
    }
    const Form *form = known ? find_form(name, in) : NULL;
    bool is_elementwise =
        form && form->operation == OP_COMPUTE && !form->operands[strspn(form->operands, "da?")];
    if (!form || (packed && !is_elementwise))
        INVALID(parser, "Instruction '%.*s' does not exist, or the double does not know it", SHOW(mnemonic));
    in->operation = packed ? OP_COMPUTE_HALVES : form->operation;
    in->compute = form->compute;
    return form;
}
