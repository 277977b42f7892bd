/* Small helpers shared by the driver and the interpreter. */
#pragma once

#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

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
#define TRY(call) do { CUresult tried = (call); if (tried) return tried; } while (0)

static inline void *must(void *allocated) {
    if (!allocated) {
        fputs("cuda double: out of host memory\n", stderr);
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
