/* One instruction: its guard and its operands. */
#include "ptx_parser.h"

static const Type PREDICATE = {'p', 1}, WORD = {'u', 32}, DOUBLE_WORD = {'u', 64};

typedef enum { EXACT, OR_WIDER } Fit;

typedef struct {
    Parser *parser;
    Instruction in;
    int sources;
} Decoder;

Instruction plain_instruction(const Parser *parser, Operation operation) {
    return (Instruction){
        .operation = operation,
        .guard = SLOT_ZERO,
        .skip_if = 1,
        .to = {SLOT_SINK, SLOT_SINK, SLOT_SINK, SLOT_SINK},
        .count = 1,
        .line = parser->previous_line,
    };
}

static void check_register(Parser *parser, Symbol symbol, Type type, Fit fit) {
    if (symbol.kind != SYMBOL_REGISTER) INVALID(parser, "'%.*s' is no register", SHOW(symbol.name));
    if (symbol.bits != type.bits && (fit == EXACT || symbol.bits < type.bits))
        INVALID(parser, "Arguments mismatch: '%.*s' has %d bits, not %d", SHOW(symbol.name), symbol.bits,
                type.bits);
}

static Slot take_result(Decoder *decoder, Type type, Fit fit) {
    Parser *parser = decoder->parser;
    if (accept(parser, "_")) {
        if (!decoder->in.result_mask) decoder->in.result_mask = mask_of(type.bits);
        return SLOT_SINK;
    }
    Symbol symbol = take_symbol(parser);
    check_register(parser, symbol, type, fit);
    if (symbol.read_only) INVALID(parser, "'%.*s' cannot be written", SHOW(symbol.name));
    decoder->in.result_mask = mask_of(symbol.bits);
    return slot_of(symbol);
}

/* Computes the negation into a spare slot first. */
static Slot negation_of(Parser *parser, Slot predicate) {
    Instruction in = plain_instruction(parser, OP_COMPUTE);
    decode_mnemonic(parser, (Text){"not.pred", 8}, &in);
    in.from[0] = predicate;
    in.to[0] = reserve(parser, sizeof(uint64_t), 1).offset / sizeof(uint64_t);
    in.result_mask = 1;
    return APPEND(parser->function->code, in)->to[0];
}

static Slot take_source(Parser *parser, Type type, Fit fit) {
    if (at_number(parser)) return constant_slot(parser, take_number(parser, type));
    if (accept(parser, "WARP_SZ")) return constant_slot(parser, WARP_SIZE);
    if (type.kind == 'p' && accept(parser, "!")) return negation_of(parser, take_source(parser, type, fit));
    Symbol symbol = take_symbol(parser);
    if (symbol.kind != SYMBOL_REGISTER) return address_slot(parser, symbol, take_offset(parser));
    check_register(parser, symbol, type, symbol.read_only ? OR_WIDER : fit);
    return slot_of(symbol);
}

static void add_source(Decoder *decoder, Type type, Fit fit) {
    decoder->in.from[decoder->sources++] = take_source(decoder->parser, type, fit);
}

static void take_vector(Decoder *decoder, bool is_result, Type type, Fit fit) {
    bool braced = accept(decoder->parser, "{");
    for (int i = 0; i < decoder->in.count; i++) {
        if (i) expect(decoder->parser, ",");
        if (is_result) decoder->in.to[i] = take_result(decoder, type, fit);
        else add_source(decoder, type, fit);
    }
    if (braced || decoder->in.count > 1) expect(decoder->parser, "}");
}

/* mov with a vector on one side. */
static void take_pieces(Decoder *decoder, bool is_result) {
    Parser *parser = decoder->parser;
    Instruction *in = &decoder->in;
    for (const char *at = parser->rest; *at && *at != '}' && in->count < 8; at++) in->count += *at == ',';
    if (in->type.kind != 'b' || in->operation != OP_COMPUTE || (in->count != 2 && in->count != 4))
        INVALID(parser, "Illegal vector operand of 'mov'");
    in->operation = is_result ? OP_UNPACK : OP_PACK;
    in->source = (Type){'b', in->type.bits / in->count};
    take_vector(decoder, is_result, in->source, EXACT);
}

static void address_parameter(Decoder *decoder, Symbol symbol) {
    Instruction *in = &decoder->in;
    int64_t nbytes = in->count * in->type.bits / 8;
    if (in->offset < 0 || in->offset > symbol.span.nbytes - nbytes || in->offset % nbytes)
        INVALID(decoder->parser, "Access outside '%.*s', or misaligned", SHOW(symbol.name));
    if (in->operation != OP_LOAD && (symbol.read_only || in->operation != OP_STORE))
        INVALID(decoder->parser, "'%.*s' cannot be written", SHOW(symbol.name));
    in->offset += symbol.span.offset;
}

static void take_address(Decoder *decoder) {
    Parser *parser = decoder->parser;
    Instruction *in = &decoder->in;
    expect(parser, "[");
    if (at_number(parser)) {
        in->base = take_source(parser, DOUBLE_WORD, EXACT);
    } else {
        Symbol symbol = take_symbol(parser);
        in->offset = take_offset(parser);
        if (symbol.kind == SYMBOL_REGISTER) {
            check_register(parser, symbol, in->space >= SPACE_SHARED ? WORD : DOUBLE_WORD, OR_WIDER);
            in->base = slot_of(symbol);
        } else if (symbol.kind == SYMBOL_PARAM && in->space == SPACE_PARAM) {
            address_parameter(decoder, symbol);
        } else {
            in->base = address_slot(parser, symbol, 0);
            if (in->space == SPACE_GENERIC && symbol.kind != SYMBOL_GLOBAL)
                in->space = symbol.kind == SYMBOL_SHARED ? SPACE_SHARED : SPACE_LOCAL;
        }
    }
    expect(parser, "]");
}

static void take_operand(Decoder *decoder, char letter, bool is_move) {
    Parser *parser = decoder->parser;
    Instruction *in = &decoder->in;
    Type doubled = {in->type.kind, 2 * in->type.bits};
    Type own = in->operation == OP_COMPUTE_HALVES ? (Type){'b', doubled.bits} : in->type;
    if (is_move && text_is(parser->token, "{")) {
        take_pieces(decoder, letter == 'd');
        return;
    }
    switch (letter) {
    case 'd': in->to[0] = take_result(decoder, own, EXACT); break;
    case 'D': in->to[0] = take_result(decoder, doubled, EXACT); break;
    case 'U': in->to[0] = take_result(decoder, WORD, EXACT); break;
    case 'P': in->to[0] = take_result(decoder, PREDICATE, EXACT); break;
    case 'r': take_vector(decoder, true, own, OR_WIDER); break;
    case 'v': take_vector(decoder, false, own, OR_WIDER); break;
    case 'a': add_source(decoder, own, EXACT); break;
    case 'A': add_source(decoder, doubled, EXACT); break;
    case 'b': add_source(decoder, in->source, EXACT); break;
    case 'c': add_source(decoder, in->source, OR_WIDER); break;
    case 'u': add_source(decoder, WORD, EXACT); break;
    case 'w': add_source(decoder, DOUBLE_WORD, EXACT); break;
    case 'p': add_source(decoder, PREDICATE, EXACT); break;
    case 'k': in->members = take_source(parser, WORD, EXACT); break;
    case 'm': take_address(decoder); break;
    case 'l': take_branch_target(parser); break;
    }
}

static void take_second_result(Decoder *decoder) {
    Instruction *in = &decoder->in;
    uint64_t first_mask = in->result_mask;
    in->to[1] = take_result(decoder, PREDICATE, EXACT);
    in->result_mask = first_mask;
    if (in->operation == OP_COMPUTE) in->operation = OP_COMPUTE_PAIR;
}

static void take_operands(Decoder *decoder, const Form *form) {
    Parser *parser = decoder->parser;
    for (const char *letter = form->operands; *letter; letter++) {
        if (*letter == '|') {
            if (accept(parser, "|")) take_second_result(decoder);
        } else if (*letter == '+') {
            decoder->in.from[3] = SLOT_CARRY;
        } else if (*letter == '?') {
            if (!text_is(parser->token, ",")) return;
        } else {
            if (letter != form->operands) expect(parser, ",");
            take_operand(decoder, *letter, !strcmp(form->name, "mov"));
        }
    }
}

/* After the opening parenthesis. */
static void take_call_list(Parser *parser, Spans *list) {
    if (accept(parser, ")")) return;
    do {
        Symbol symbol = take_symbol(parser);
        if (symbol.kind != SYMBOL_PARAM && symbol.kind != SYMBOL_REGISTER)
            INVALID(parser, "'%.*s' cannot be passed in a call", SHOW(symbol.name));
        APPEND(*list, symbol.span);
    } while (accept(parser, ","));
    expect(parser, ")");
}

static void take_call(Parser *parser, Instruction *in) {
    in->offset = parser->function->calls.count;
    Call *call = APPEND(parser->function->calls, (Call){.line = in->line});
    if (accept(parser, "(")) {
        take_call_list(parser, &call->results);
        expect(parser, ",");
    }
    Symbol callee = take_symbol(parser);
    if (callee.kind != SYMBOL_FUNCTION)
        INVALID(parser, "The double cannot call through '%.*s'", SHOW(callee.name));
    call->callee = parser->program->functions.items[callee.value];
    if (accept(parser, ",")) {
        expect(parser, "(");
        take_call_list(parser, &call->arguments);
    }
}

void parse_instruction(Parser *parser, Text first) {
    Decoder decoder = {parser, plain_instruction(parser, OP_NOTHING), 0};
    Instruction *in = &decoder.in;
    if (text_is(first, "@")) {
        in->skip_if = accept(parser, "!");
        in->guard = take_source(parser, PREDICATE, EXACT);
        first = take_name(parser);
    }
    const Form *form = decode_mnemonic(parser, first, in);
    if (form->operation == OP_CALL) take_call(parser, in);
    else take_operands(&decoder, form);
    expect(parser, ";");

    /* Parameters live in the frame, so a pointer to one is a local address. */
    bool names_parameter = (in->operation == OP_LOAD || in->operation == OP_STORE) && in->base == SLOT_ZERO;
    if (in->space == SPACE_PARAM && !names_parameter) in->space = SPACE_LOCAL;
    APPEND(parser->function->code, *in);
}
