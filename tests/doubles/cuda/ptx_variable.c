/* Declarations of registers, parameters and variables. */
#include "ptx_parser.h"

#define MAX_VARIABLE_BYTES (1u << 30)

typedef struct {
    Text space;
    bool is_extern;
    Type type;
    uint32_t alignment;
} Declaration;

static uint32_t take_size(Parser *parser) {
    uint64_t size = take_number(parser, (Type){'u', 64});
    if (size > MAX_VARIABLE_BYTES) INVALID(parser, "Size %lu is too large", size);
    return size;
}

static Declaration take_declaration(Parser *parser, Text space, bool is_extern) {
    Declaration declaration = {space, is_extern, {0}, 1};
    bool is_pointer = false; /* what follows .ptr describes the pointee */
    while (*parser->token.start == '.') {
        Text word = take(parser);
        Type type = type_named((Text){word.start + 1, word.length - 1});
        if (type.kind) {
            declaration.type = type;
        } else if (text_is(word, ".align")) {
            uint32_t alignment = take_size(parser);
            if (__builtin_popcount(alignment) != 1) INVALID(parser, "Alignment must be a power of two");
            if (!is_pointer) declaration.alignment = alignment;
        } else if (text_is(word, ".ptr")) {
            is_pointer = true;
        } else if (!is_pointer) {
            INVALID(parser, "The double does not know '%.*s' in a declaration", SHOW(word));
        }
    }
    if (!declaration.type.kind) INVALID(parser, "A declaration lacks its type");
    declaration.alignment = MAX(declaration.alignment, declaration.type.bits / 8u);
    return declaration;
}

static Symbol take_registers(Parser *parser, Text name, Type type) {
    Symbol symbol = {name, SYMBOL_REGISTER, .bits = type.bits};
    if (accept(parser, "<")) {
        symbol.range = take_size(parser);
        expect(parser, ">");
    }
    uint32_t count = MAX(symbol.range, 1);
    symbol.span = (Span){reserve(parser, count * sizeof(uint64_t), 1).offset, (type.bits + 7) / 8};
    for (uint32_t i = 0; i < count; i++)
        parser->function->frame.items[slot_of(symbol) + i] &= mask_of(type.bits);
    return symbol;
}

/* An array declared with [] has size 0. */
static uint64_t take_extent(Parser *parser, Type type) {
    uint64_t nbytes = (type.bits + 7) / 8;
    while (accept(parser, "[")) {
        nbytes *= text_is(parser->token, "]") ? 0 : take_size(parser);
        if (nbytes > MAX_VARIABLE_BYTES) INVALID(parser, "An array is too large");
        expect(parser, "]");
    }
    return nbytes;
}

static uint64_t take_initial_address(Parser *parser) {
    bool wrapped = accept(parser, "generic");
    if (wrapped) expect(parser, "(");
    Symbol symbol = take_symbol(parser);
    if (symbol.kind != SYMBOL_GLOBAL)
        INVALID(parser, "'%.*s' cannot be in an initialiser", SHOW(symbol.name));
    if (wrapped) expect(parser, ")");
    return symbol.value + take_offset(parser);
}

static void take_initialiser(Parser *parser, Type type) {
    if (accept(parser, "{")) {
        do take_initialiser(parser, type);
        while (accept(parser, ","));
        expect(parser, "}");
        return;
    }
    uint64_t value = at_number(parser) ? take_number(parser, type) : take_initial_address(parser);
    for (int bit = 0; bit < type.bits; bit += 8) APPEND(parser->initial_bytes, value >> bit);
}

static uint64_t create_global(Parser *parser, Text name, Declaration declaration, uint64_t nbytes) {
    if (declaration.is_extern) INVALID(parser, "Unresolved extern variable '%.*s'", SHOW(name));
    parser->initial_bytes.count = 0;
    if (accept(parser, "=")) take_initialiser(parser, declaration.type);
    size_t given = parser->initial_bytes.count;
    if (!nbytes) nbytes = MAX(given, 1);
    if (given > nbytes) INVALID(parser, "Too many initial values for '%.*s'", SHOW(name));

    RegionKind kind = text_is(declaration.space, ".const") ? REGION_CONSTANT : REGION_VARIABLE;
    Region *region = region_create(parser->loading->context, kind, nbytes, declaration.alignment);
    if (!region) refuse(parser, CUDA_ERROR_OUT_OF_MEMORY, "No memory for '%.*s'", SHOW(name));
    memset(region->bytes, 0, nbytes);
    if (given) memcpy(region->bytes, parser->initial_bytes.items, given);
    APPEND(parser->program->globals,
           (GlobalVariable){must(strndup(name.start, name.length)), region->address});
    return region->address;
}

static Symbol take_variable(Parser *parser, Declaration declaration) {
    Text name = take_name(parser), space = declaration.space;
    bool in_frame = text_is(space, ".reg") || text_is(space, ".param") || text_is(space, ".local");
    if (in_frame && !parser->function) INVALID(parser, "'%.*s' is declared outside a function", SHOW(name));
    if (text_is(space, ".reg")) return take_registers(parser, name, declaration.type);

    uint64_t nbytes = take_extent(parser, declaration.type);
    if (in_frame) {
        bool is_local = text_is(space, ".local");
        if (is_local) parser->function->local_bytes += nbytes;
        Span span = reserve(parser, nbytes, declaration.alignment);
        return (Symbol){name, is_local ? SYMBOL_LOCAL : SYMBOL_PARAM, .span = span};
    }
    if (text_is(space, ".shared")) {
        APPEND(parser->program->shared,
               (SharedVariable){nbytes, declaration.alignment, declaration.is_extern});
        return (Symbol){name, SYMBOL_SHARED, .value = parser->program->shared.count - 1};
    }
    if (!text_is(space, ".global") && !text_is(space, ".const"))
        INVALID(parser, "Parsing error near '%.*s'", SHOW(space));
    return (Symbol){name, SYMBOL_GLOBAL, .value = create_global(parser, name, declaration, nbytes)};
}

Symbol *parse_parameter(Parser *parser, Text space, size_t scope_start, uint32_t *alignment) {
    if (!text_is(space, ".param") && !text_is(space, ".reg"))
        INVALID(parser, "Parsing error near '%.*s'", SHOW(space));
    Declaration declaration = take_declaration(parser, space, false);
    *alignment = declaration.alignment;
    declare(parser, take_variable(parser, declaration), scope_start);
    return &LAST(parser->symbols);
}

void parse_variables(Parser *parser, Text space, bool is_extern, size_t scope_start) {
    Declaration declaration = take_declaration(parser, space, is_extern);
    do declare(parser, take_variable(parser, declaration), scope_start);
    while (accept(parser, ","));
    expect(parser, ";");
}
