/* A module: its header, its functions and their bodies. */
#include "ptx_parser.h"

static int oldest_ptx_for(int target) {
    static const struct { int target, ptx; } firsts[] = {
        {121, 88}, {120, 87}, {110, 90}, {103, 88}, {100, 86}, {89, 78},
        {87, 74},  {86, 71},  {80, 70},  {75, 63},  {72, 61},  {70, 60}, {60, 50},
    };
    for (size_t i = 0; i < LENGTH(firsts); i++)
        if (target >= firsts[i].target) return firsts[i].ptx;
    return 30;
}

static bool runs_on(int target, char suffix, int capability) {
    if (suffix == 'a') return target == capability;
    return target <= capability && (suffix != 'f' || target / 10 == capability / 10);
}

static void parse_header(Parser *parser) {
    const Loading *loading = parser->loading;
    expect(parser, ".version");
    int version = parser->version = 10 * atof(take(parser).start) + 0.5, newest = loading->newest_ptx;
    if (version > newest)
        refuse(parser, CUDA_ERROR_UNSUPPORTED_PTX_VERSION,
               "Unsupported .version %d.%d; current version is '%d.%d'", version / 10, version % 10,
               newest / 10, newest % 10);

    expect(parser, ".target");
    Text target = take_name(parser);
    char suffix = target.start[target.length - 1];
    if (sscanf(target.start, "sm_%3d", &parser->target) != 1)
        INVALID(parser, "Unknown target '%.*s'", SHOW(target));
    if (version < oldest_ptx_for(parser->target))
        INVALID(parser, "PTX .version %d.%d does not support .target %.*s", version / 10, version % 10,
                SHOW(target));
    if (!runs_on(parser->target, suffix, loading->capability))
        refuse(parser, CUDA_ERROR_NO_BINARY_FOR_GPU, ".target %.*s cannot be compiled for sm_%d",
               SHOW(target), loading->capability);
    while (accept(parser, ",")) take_name(parser);

    expect(parser, ".address_size");
    expect(parser, "64");
}

/* Directives that change no result. */
static bool skip_annotation(Parser *parser) {
    if (accept(parser, ".loc") || accept(parser, ".file")) skip_line(parser);
    else if (accept(parser, ".pragma")) while (!text_is(take(parser), ";")) {}
    else if (accept(parser, ".section")) while (!text_is(take(parser), "}")) {}
    else return false;
    return true;
}

/* The table becomes a jump over one branch for each target. brx.idx lands among those. */
static void parse_branch_table(Parser *parser) {
    Function *function = parser->function;
    size_t start = function->code.count;
    APPEND(function->code, plain_instruction(parser, OP_BRANCH));
    do {
        take_branch_target(parser);
        APPEND(function->code, plain_instruction(parser, OP_BRANCH));
    } while (accept(parser, ","));
    expect(parser, ";");
    function->code.items[start].offset = function->code.count;
}

/* After the opening brace. */
static void parse_scope(Parser *parser) {
    size_t scope_start = parser->symbols.count;
    APPEND(parser->scope_parents, parser->scope);
    parser->scope = parser->scope_parents.count - 1;
    while (!accept(parser, "}")) {
        if (skip_annotation(parser)) continue;
        Text first = take(parser);
        if (text_is(first, "{")) parse_scope(parser);
        else if (text_is(first, ".branchtargets")) parse_branch_table(parser);
        else if (*first.start == '.') parse_variables(parser, first, false, scope_start);
        else if (accept(parser, ":")) define_label(parser, first);
        else parse_instruction(parser, first);
    }
    parser->scope = parser->scope_parents.items[parser->scope];
    parser->symbols.count = scope_start;
}

/* ptxas converts the value of a float where a store should truncate its bits. */
static void refuse_narrow_stores_of_floats(Parser *parser) {
    const Function *function = parser->function;
    uint64_t *float_masks = zeroed(function->frame.count * sizeof *float_masks);
    const Instruction *found = NULL;
    EACH(in, function->code)
        if (is_float(in->type)) float_masks[in->to[0]] = in->result_mask;
    EACH(in, function->code)
        for (int i = 0; in->operation == OP_STORE && i < in->count; i++)
            if (float_masks[in->from[i]] > mask_of(in->type.bits)) found = in;
    free(float_masks);
    if (!found) return;
    parser->previous_line = found->line;
    INVALID(parser, "ptxas miscompiles a store of %d bits from a wider float", found->type.bits);
}

static void parse_body(Parser *parser) {
    parser->constants.count = parser->labels.count = parser->branches.count = parser->scope_parents.count = 0;
    APPEND(parser->scope_parents, 0); /* scope 0 is outside the function */
    expect(parser, "{");
    parse_scope(parser);
    APPEND(parser->function->code, plain_instruction(parser, OP_RETURN));
    resolve_branches(parser);
    refuse_narrow_stores_of_floats(parser);
    parser->function->is_defined = true;
}

static void parse_parameters(Parser *parser, Spans *list, size_t scope_start) {
    Function *function = parser->function;
    Kernel *kernel = &function->kernel;
    if (!accept(parser, "(") || accept(parser, ")")) return;
    do {
        uint32_t alignment;
        Symbol *symbol = parse_parameter(parser, take(parser), scope_start, &alignment);
        APPEND(*list, symbol->span);
        if (!function->is_kernel) continue;
        symbol->read_only = true;
        Span argument = {round_up(kernel->argument_bytes, alignment), symbol->span.nbytes};
        APPEND(kernel->parameters, argument);
        kernel->argument_bytes = argument.offset + argument.nbytes;
    } while (accept(parser, ","));
    expect(parser, ")");
}

static uint32_t take_dimensions(Parser *parser, uint32_t sizes[3]) {
    for (int axis = 0; axis < 3; axis++)
        sizes[axis] = !axis || accept(parser, ",") ? take_number(parser, (Type){'u', 32}) : 1;
    return sizes[0] * sizes[1] * sizes[2];
}

static void parse_tuning(Parser *parser, Kernel *kernel) {
    for (uint32_t sizes[3];;) {
        if (accept(parser, ".maxntid")) kernel->max_threads = take_dimensions(parser, sizes);
        else if (accept(parser, ".reqntid")) take_dimensions(parser, kernel->required_block);
        else if (accept(parser, ".minnctapersm") || accept(parser, ".maxnreg")) take(parser);
        else if (!accept(parser, ".noreturn") && !skip_annotation(parser)) return;
    }
}

/* A symbol and the calls made so far name a function's first declaration, so its definition moves there. */
static void merge_with_declaration(Parser *parser, Symbol earlier) {
    Function *later = parser->function, *first = NULL;
    if (earlier.kind == SYMBOL_FUNCTION) first = parser->program->functions.items[earlier.value];
    if (!first || (first->is_defined && later->is_defined))
        INVALID(parser, "Duplicate definition of '%s'", later->name);
    if (!later->is_defined) return;
    Function declaration = *first;
    *first = *later;
    *later = declaration;
}

static void parse_function(Parser *parser, bool is_kernel) {
    Program *program = parser->program;
    Function *function = parser->function = *APPEND(program->functions, zeroed(sizeof *function));
    function->is_kernel = is_kernel;
    function->frame_alignment = 16;
    for (Slot slot = 0; slot < FIXED_SLOTS; slot++) APPEND(function->frame, 0);

    /* The function's own symbol goes below its results, which come before its name. */
    size_t own = parser->symbols.count;
    APPEND(parser->symbols, (Symbol){{"", 0}, SYMBOL_FUNCTION, .value = program->functions.count - 1});
    if (!is_kernel) parse_parameters(parser, &function->results, own + 1);
    Text name = take_name(parser);
    function->name = must(strndup(name.start, name.length));
    Symbol earlier;
    bool is_known = find_symbol(parser, name, &earlier);
    if (!is_known) parser->symbols.items[own].name = name;

    parse_parameters(parser, &function->parameters, own + 1);
    parse_tuning(parser, &function->kernel);
    if (!accept(parser, ";")) parse_body(parser);
    if (is_known) merge_with_declaration(parser, earlier);
    parser->symbols.count = own + !is_known;
    parser->function = NULL;
}

static void parse_module(Parser *parser) {
    take(parser);
    parse_header(parser);
    while (parser->token.length) {
        if (skip_annotation(parser)) continue;
        bool is_extern = accept(parser, ".extern");
        if (!is_extern && !accept(parser, ".visible") && !accept(parser, ".weak")) accept(parser, ".common");
        Text first = take(parser);
        if (text_is(first, ".entry") || text_is(first, ".func"))
            parse_function(parser, text_is(first, ".entry"));
        else if (*first.start == '.') parse_variables(parser, first, is_extern, 0);
        else INVALID(parser, "Parsing error near '%.*s'", SHOW(first));
    }
    link_program(parser);
}

static CUresult try_parsing(Parser *parser) {
    if (!setjmp(parser->on_error)) parse_module(parser);
    return parser->status;
}

CUresult ptx_load(const char *text, Loading *loading, Program **program) {
    Parser parser = {.loading = loading, .program = zeroed(sizeof **program), .rest = text, .line = 1};
    CUresult status = try_parsing(&parser);
    if (status) ptx_unload(parser.program);
    else *program = parser.program;
    free(parser.symbols.items);
    free(parser.initial_bytes.items);
    free(parser.constants.items);
    free(parser.labels.items);
    free(parser.branches.items);
    free(parser.scope_parents.items);
    return status;
}
