/* A program as a whole: checking its calls, laying out each kernel's memory, look-up and unloading. */
#include "ptx_parser.h"

#define MAX_STATIC_SHARED_BYTES (48 * 1024)
#define MAX_LOCAL_BYTES (512 * 1024)

static bool same_sizes(Spans a, Spans b) {
    if (a.count != b.count) return false;
    for (size_t i = 0; i < a.count; i++)
        if (a.items[i].nbytes != b.items[i].nbytes) return false;
    return true;
}

static void check_call(Parser *parser, const Call *call) {
    const Function *callee = call->callee;
    parser->previous_line = call->line;
    bool is_printf = !strcmp(callee->name, "vprintf") && callee->parameters.count == 2;
    if (!callee->is_defined && !is_printf) INVALID(parser, "Unresolved extern function '%s'", callee->name);
    if (callee->is_kernel) INVALID(parser, "Call to the kernel '%s'", callee->name);
    if (!same_sizes(call->arguments, callee->parameters) || !same_sizes(call->results, callee->results))
        INVALID(parser, "Call does not match the parameters of '%s'", callee->name);
}

/* Marks the shared variables that `entry` can reach, and sums the local memory. */
static void survey(Function *entry, bool *shared_is_used) {
    LIST(const Function *) reached = {0};
    APPEND(reached, entry);
    for (size_t next = 0; next < reached.count; next++) {
        const Function *function = reached.items[next];
        entry->kernel.local_bytes += function->local_bytes;
        EACH(index, function->shared_used) shared_is_used[*index] = true;
        EACH(call, function->calls) {
            bool is_new = true;
            EACH(known, reached) is_new &= *known != call->callee;
            if (is_new) APPEND(reached, call->callee);
        }
    }
    free(reached.items);
}

static void lay_out_kernel(Parser *parser, Function *function) {
    const Program *program = parser->program;
    Kernel *kernel = &function->kernel;
    kernel->program = program;
    kernel->function = function;
    kernel->target = parser->target;

    bool *is_used = zeroed(program->shared.count);
    survey(function, is_used);
    function->shared_layout = zeroed(program->shared.count * sizeof(Span));
    uint64_t end = 0;
    for (size_t i = 0; i < program->shared.count; i++) {
        SharedVariable variable = program->shared.items[i];
        if (!is_used[i] || variable.is_dynamic) continue;
        end = round_up(end, variable.alignment);
        function->shared_layout[i] = (Span){end, variable.nbytes};
        end += variable.nbytes;
    }
    free(is_used);
    kernel->shared_bytes = end;

    if (end > MAX_STATIC_SHARED_BYTES)
        INVALID(parser, "Entry function '%s' uses too much shared data (%#lx bytes, 0xc000 max)",
                function->name, end);
    if (kernel->local_bytes > MAX_LOCAL_BYTES)
        INVALID(parser, "Entry function '%s' uses too much local data", function->name);
    uint32_t max_argument_bytes = parser->version >= 81 && parser->target >= 70 ? 32764 : 4352;
    if (kernel->argument_bytes > max_argument_bytes)
        INVALID(parser, "Entry function '%s' uses too much parameter space", function->name);
}

void link_program(Parser *parser) {
    EACH(function, parser->program->functions) {
        EACH(call, (*function)->calls) check_call(parser, call);
        if ((*function)->is_kernel && (*function)->is_defined) lay_out_kernel(parser, *function);
    }
}

const Kernel *ptx_kernel(const Program *program, const char *name) {
    EACH(function, program->functions)
        if ((*function)->kernel.function && !strcmp((*function)->name, name)) return &(*function)->kernel;
    return NULL;
}

const Region *ptx_variable(const Program *program, const char *name) {
    EACH(global, program->globals)
        if (!strcmp(global->name, name)) return region_at(global->address);
    return NULL;
}

static void free_function(Function *function) {
    EACH(call, function->calls) {
        free(call->arguments.items);
        free(call->results.items);
    }
    free(function->name);
    free(function->code.items);
    free(function->frame.items);
    free(function->parameters.items);
    free(function->results.items);
    free(function->addressed.items);
    free(function->calls.items);
    free(function->shared_used.items);
    free(function->kernel.parameters.items);
    free(function->shared_layout);
    free(function);
}

void ptx_unload(Program *program) {
    EACH(function, program->functions) free_function(*function);
    EACH(global, program->globals) {
        region_destroy(region_at(global->address));
        free(global->name);
    }
    free(program->functions.items);
    free(program->globals.items);
    free(program->shared.items);
    free(program);
}
