/* The device's vprintf. Its arguments lie in one buffer, each aligned to its own size. */
#include "ptx_float.h"
#include "ptx_machine.h"

typedef struct {
    Thread *thread;
    Instruction load;
    uint64_t next_argument;
} Reader;

static char *read_string(Reader *reader, uint64_t address) {
    size_t length = 0;
    while (*locate(reader->thread, &reader->load, address + length, 1)) length++;
    return must(strdup((char *)locate(reader->thread, &reader->load, address, 1)));
}

static uint64_t read_argument(Reader *reader, unsigned nbytes) {
    uint64_t address = round_up(reader->next_argument, nbytes), value = 0;
    reader->next_argument = address + nbytes;
    memcpy(&value, locate(reader->thread, &reader->load, address, nbytes), nbytes);
    return value;
}

static void print_argument(Reader *reader, const char *specification) {
    char conversion = specification[strlen(specification) - 1];
    if (conversion == 's') {
        char *text = read_string(reader, read_argument(reader, 8));
        printf(specification, text);
        free(text);
    } else if (strchr("aAeEfFgG", conversion)) {
        printf(specification, as_double(read_argument(reader, 8)));
    } else if (conversion == 'p' || strchr(specification, 'l')) {
        printf(specification, read_argument(reader, 8));
    } else {
        printf(specification, (unsigned)read_argument(reader, 4));
    }
}

int print_formatted(Thread *thread, const Instruction *call, uint64_t format_address, uint64_t arguments) {
    Reader reader = {thread, {.operation = OP_LOAD, .space = SPACE_GENERIC, .line = call->line}, arguments};
    char *format = read_string(&reader, format_address), specification[32];
    int count = 0;
    for (const char *at = format; *at;) {
        size_t length = *at == '%' ? 2 + strspn(at + 1, "#0123456789+-. hl") : 1;
        char last = at[length - 1];
        if (length > 1 && length < sizeof specification && last && strchr("cdiouxXpaAeEfFgGs", last)) {
            snprintf(specification, length + 1, "%s", at);
            print_argument(&reader, specification);
            count++;
            at += length;
        } else {
            putchar(*at);
            at += length == 2 && last == '%' ? 2 : 1;
        }
    }
    fflush(stdout);
    free(format);
    return count;
}
