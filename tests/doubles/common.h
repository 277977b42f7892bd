/* What the doubles share: lists, poison, reading their variables, and counting and failing calls. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define POISON 0x7FFDA5A57FFDA5A5ull

#define LENGTH(array) (sizeof(array) / sizeof *(array))
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define MAX(a, b) ((a) > (b) ? (a) : (b))
#define UNUSED __attribute__((unused))
#define PRINTF_LIKE(position) __attribute__((format(printf, position, position + 1)))

#define LIST(type) struct { type *items; size_t count, capacity; }
#define EACH(item, list) \
    for (__auto_type item = (list).items; item < (list).items + (list).count; item++)
#define LAST(list) ((list).items[(list).count - 1])

/* Evaluates to the address of the new item, which holds until the next APPEND. */
#define APPEND(list, ...) ({                                                                       \
    __typeof__(*(list).items) appended = __VA_ARGS__;                                              \
    if ((list).count == (list).capacity) {                                                         \
        (list).capacity = 2 * (list).capacity + 4;                                                 \
        (list).items = must(realloc((list).items, (list).capacity * sizeof appended));             \
    }                                                                                              \
    (list).items[(list).count] = appended;                                                         \
    &(list).items[(list).count++];                                                                 \
})

/* Returns from the calling function unless `call` succeeds. */
#define TRY(call) do { __auto_type tried = (call); if (tried) return tried; } while (0)

static inline void *must(void *allocated) {
    if (!allocated) {
        fputs("driver double: out of host memory\n", stderr);
        abort();
    }
    return allocated;
}

static inline void *zeroed(size_t nbytes) { return must(calloc(1, nbytes ? nbytes : 1)); }

static inline uint64_t round_up(uint64_t value, uint64_t step) { return (value + step - 1) / step * step; }

static inline void poison(void *memory, size_t nbytes) {
    const uint64_t word = POISON;
    size_t whole = nbytes & ~(size_t)7;
    for (size_t at = 0; at < whole; at += 8) memcpy((char *)memory + at, &word, 8);
    memcpy((char *)memory + whole, &word, nbytes - whole);
}

static inline const char *variable_or(const char *variable, const char *fallback) {
    const char *value = getenv(variable);
    return value ? value : fallback;
}

/* Reads "12", "0x1008" or "64M". */
static inline bool parse_quantity(const char *text, uint64_t *value) {
    char *end;
    *value = strtoull(text, &end, strncmp(text, "0x", 2) ? 10 : 16);
    int shift = *end == 'K' ? 10 : *end == 'M' ? 20 : *end == 'G' ? 30 : 0;
    *value <<= shift;
    return *text >= '0' && *text <= '9' && !end[shift != 0];
}

/* Goes through a comma list until `take` returns false. */
static inline void for_each_item(const char *list, bool (*take)(char *item)) {
    char *copy = must(strdup(list)), *rest = *copy ? copy : NULL;
    while (rest && take(strsep(&rest, ","))) {}
    free(copy);
}

typedef struct {
    char name[64];
    int calls;
    int fault;
    int failing_call;
    bool lasts; /* so that the calls after it fail too */
} Tally;

typedef LIST(Tally) Tallies;

/* A suffix such as "_v2" is no part of a function's name. */
static inline Tally *tally_in(Tallies *tallies, const char *function) {
    Tally fresh = {0};
    size_t length = strlen(function);
    if (length > 3 && !strncmp(function + length - 3, "_v", 2)) length -= 3;
    memcpy(fresh.name, function, MIN(length, sizeof fresh.name - 1));
    EACH(tally, *tallies)
        if (!strcmp(tally->name, fresh.name)) return tally;
    return APPEND(*tallies, fresh);
}

static inline void arm(Tally *tally, int code, int nth) {
    tally->fault = code;
    tally->failing_call = tally->calls + abs(nth);
    tally->lasts = nth <= 0;
}

/* Returns the code that this call must fail with, or 0. */
static inline int count_call(Tally *tally) {
    tally->calls++;
    bool fails = tally->lasts ? tally->calls >= tally->failing_call : tally->calls == tally->failing_call;
    return fails ? tally->fault : 0;
}
