/* State shared by the stages of loading: tokens, symbols, instructions and declarations. */
#pragma once

#include <setjmp.h>

#include "ptx_program.h"

typedef struct {
    const char *start;
    int length; /* 0 at the end of the input */
} Text;

/* For "%.*s". */
#define SHOW(text) (text).length, (text).start

typedef enum {
    SYMBOL_REGISTER,
    SYMBOL_PARAM,
    SYMBOL_LOCAL,
    SYMBOL_SHARED,
    SYMBOL_GLOBAL,
    SYMBOL_FUNCTION
} SymbolKind;

typedef struct {
    Text name;
    SymbolKind kind;
    uint32_t range; /* N for the registers name<N> */
    uint8_t bits;   /* of a register */
    bool read_only;
    Span span;      /* in the frame */
    uint64_t value; /* a global's address, or the index of a shared variable or a function */
} Symbol;

/* A label's definition, or a branch that names it. */
typedef struct {
    Text name;
    uint32_t scope, position, line;
} Label;

typedef struct {
    Loading *loading;
    Program *program;
    jmp_buf on_error;
    CUresult status;

    const char *rest;
    Text token;
    uint32_t line, token_line, previous_line;

    int version, target;
    LIST(Symbol) symbols; /* innermost last */
    LIST(uint8_t) initial_bytes;

    Function *function;
    LIST(Slot) constants;
    LIST(Label) labels, branches;
    LIST(uint32_t) scope_parents;
    uint32_t scope;
} Parser;

/* ptx_lex.c. Errors leave through `on_error`. */
_Noreturn void refuse(Parser *parser, CUresult status, const char *format, ...) PRINTF_LIKE(3);
#define INVALID(parser, ...) refuse(parser, CUDA_ERROR_INVALID_PTX, __VA_ARGS__)

bool text_is(Text text, const char *word);
bool same_text(Text a, Text b);
Text take(Parser *parser);
Text take_name(Parser *parser);
bool accept(Parser *parser, const char *word);
void expect(Parser *parser, const char *word);
void skip_line(Parser *parser);
bool at_number(const Parser *parser);
uint64_t take_number(Parser *parser, Type type);
int64_t take_offset(Parser *parser);

/* Of a name without its dot. The kind is 0 if it names no type. */
Type type_named(Text name);

/* ptx_symbol.c */
Span reserve(Parser *parser, uint64_t nbytes, uint32_t alignment);
Slot constant_slot(Parser *parser, uint64_t value);
void declare(Parser *parser, Symbol symbol, size_t scope_start);
bool find_symbol(const Parser *parser, Text name, Symbol *found);
Symbol take_symbol(Parser *parser);
Slot address_slot(Parser *parser, Symbol symbol, int64_t offset);
void define_label(Parser *parser, Text name);
void take_branch_target(Parser *parser);
void resolve_branches(Parser *parser);

static inline Slot slot_of(Symbol symbol) { return symbol.span.offset / sizeof(uint64_t); }

/* ptx_mnemonic.c. Fills in what the name alone says. */
const Form *decode_mnemonic(Parser *parser, Text mnemonic, Instruction *in);

/* ptx_operand.c */
Instruction plain_instruction(const Parser *parser, Operation operation);
void parse_instruction(Parser *parser, Text first);

/* ptx_variable.c. Both start after the directive `space`. The first reads one parameter, the second a
 * statement. */
Symbol *parse_parameter(Parser *parser, Text space, size_t scope_start, uint32_t *alignment);
void parse_variables(Parser *parser, Text space, bool is_extern, size_t scope_start);

/* ptx_link.c */
void link_program(Parser *parser);
