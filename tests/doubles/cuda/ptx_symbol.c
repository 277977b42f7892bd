/* Names, labels, and room in the frame of the function being read. */
#include "ptx_parser.h"

#define MAX_FRAME_BYTES (4 << 20)

Span reserve(Parser *parser, uint64_t nbytes, uint32_t alignment) {
    Function *function = parser->function;
    uint64_t offset = round_up(function->frame.count * sizeof(uint64_t), alignment);
    if (offset + nbytes > MAX_FRAME_BYTES)
        INVALID(parser, "Function '%s' needs too much memory", function->name);
    while (function->frame.count * sizeof(uint64_t) < offset + nbytes) APPEND(function->frame, POISON);
    function->frame_alignment = MAX(function->frame_alignment, alignment);
    return (Span){offset, nbytes};
}

Slot constant_slot(Parser *parser, uint64_t value) {
    EACH(slot, parser->constants)
        if (parser->function->frame.items[*slot] == value) return *slot;
    APPEND(parser->function->frame, value);
    return *APPEND(parser->constants, parser->function->frame.count - 1);
}

void declare(Parser *parser, Symbol symbol, size_t scope_start) {
    for (size_t i = scope_start; i < parser->symbols.count; i++) {
        const Symbol *other = &parser->symbols.items[i];
        if (same_text(other->name, symbol.name) && !other->range == !symbol.range)
            INVALID(parser, "Duplicate definition of '%.*s'", SHOW(symbol.name));
    }
    APPEND(parser->symbols, symbol);
}

/* Which of the registers `range` declares is called `name`; or -1. */
static long index_in_range(const Symbol *range, Text name) {
    int prefix = range->name.length;
    if (name.length <= prefix || memcmp(name.start, range->name.start, prefix)) return -1;
    char *end;
    unsigned long index = strtoul(name.start + prefix, &end, 10);
    return end == name.start + name.length && index < range->range ? (long)index : -1;
}

static bool find_special_register(Text name, Symbol *found) {
    static const struct { const char *name; Slot slot; uint8_t bits; bool has_axes; } specials[] = {
        {"%tid", SLOT_TID, 32, true},
        {"%ntid", SLOT_NTID, 32, true},
        {"%ctaid", SLOT_CTAID, 32, true},
        {"%nctaid", SLOT_NCTAID, 32, true},
        {"%laneid", SLOT_LANEID, 32, false},
        {"%warpid", SLOT_WARPID, 32, false},
        {"%nwarpid", SLOT_NWARPID, 32, false},
        {"%smid", SLOT_SMID, 32, false},
        {"%nsmid", SLOT_NSMID, 32, false},
        {"%lanemask_eq", SLOT_LANEMASK_EQ, 32, false},
        {"%lanemask_lt", SLOT_LANEMASK_LT, 32, false},
        {"%lanemask_le", SLOT_LANEMASK_LE, 32, false},
        {"%lanemask_gt", SLOT_LANEMASK_GT, 32, false},
        {"%lanemask_ge", SLOT_LANEMASK_GE, 32, false},
        {"%dynamic_smem_size", SLOT_DYNAMIC_SHARED_BYTES, 32, false},
        {"%clock", SLOT_CLOCK, 32, false},
        {"%clock64", SLOT_CLOCK, 64, false},
        {"%globaltimer", SLOT_CLOCK, 64, false},
    };
    const char *end = name.start + name.length;
    bool has_axis = name.length > 2 && end[-2] == '.' && end[-1] >= 'x' && end[-1] <= 'z';
    Text stem = {name.start, name.length - 2 * has_axis};
    for (size_t i = 0; i < LENGTH(specials); i++) {
        if (specials[i].has_axes != has_axis || !text_is(stem, specials[i].name)) continue;
        Slot slot = specials[i].slot + (has_axis ? end[-1] - 'x' : 0);
        *found = (Symbol){name, SYMBOL_REGISTER, .bits = specials[i].bits, .read_only = true};
        found->span = (Span){slot * sizeof(uint64_t), found->bits / 8};
        return true;
    }
    return false;
}

bool find_symbol(const Parser *parser, Text name, Symbol *found) {
    for (size_t i = parser->symbols.count; i--;) {
        const Symbol *symbol = &parser->symbols.items[i];
        long index = symbol->range ? index_in_range(symbol, name) : same_text(symbol->name, name) ? 0 : -1;
        if (index < 0) continue;
        *found = *symbol;
        found->name = name;
        found->span.offset += index * sizeof(uint64_t);
        return true;
    }
    return find_special_register(name, found);
}

Symbol take_symbol(Parser *parser) {
    Text name = take_name(parser);
    Symbol symbol;
    if (!find_symbol(parser, name, &symbol)) INVALID(parser, "Unknown symbol '%.*s'", SHOW(name));
    return symbol;
}

static Slot local_address_slot(Parser *parser, Span span, int64_t offset) {
    Function *function = parser->function;
    /* Entering the function adds the frame's own address. */
    APPEND(function->frame, span.offset + offset);
    return APPEND(function->addressed, (Addressed){span, function->frame.count - 1})->slot;
}

Slot address_slot(Parser *parser, Symbol symbol, int64_t offset) {
    switch (symbol.kind) {
    case SYMBOL_PARAM:
    case SYMBOL_LOCAL: return local_address_slot(parser, symbol.span, offset);
    case SYMBOL_GLOBAL: return constant_slot(parser, symbol.value + offset);
    case SYMBOL_SHARED:
        APPEND(parser->function->shared_used, symbol.value);
        return constant_slot(parser, (symbol.value + 1) * SHARED_STRIDE + offset);
    default: INVALID(parser, "The double cannot take the address of '%.*s'", SHOW(symbol.name));
    }
}

static const Label *label_in_scope(const Parser *parser, Text name, uint32_t scope) {
    EACH(label, parser->labels)
        if (label->scope == scope && same_text(label->name, name)) return label;
    return NULL;
}

static Label here(const Parser *parser, Text name) {
    return (Label){name, parser->scope, parser->function->code.count, parser->previous_line};
}

void define_label(Parser *parser, Text name) {
    if (label_in_scope(parser, name, parser->scope)) INVALID(parser, "Duplicate label '%.*s'", SHOW(name));
    APPEND(parser->labels, here(parser, name));
}

/* For the instruction that is appended next. */
void take_branch_target(Parser *parser) { APPEND(parser->branches, here(parser, take_name(parser))); }

void resolve_branches(Parser *parser) {
    EACH(branch, parser->branches) {
        const Label *label = NULL;
        for (uint32_t scope = branch->scope; scope && !label; scope = parser->scope_parents.items[scope])
            label = label_in_scope(parser, branch->name, scope);
        Instruction *code = parser->function->code.items, *in = &code[branch->position];
        if (!label || (in->operation == OP_BRANCH_INDEXED && code[label->position].operation != OP_BRANCH)) {
            parser->previous_line = branch->line;
            INVALID(parser, "Unknown label '%.*s'", SHOW(branch->name));
        }
        in->offset = label->position;
    }
}
