/* Handles are numbers that are never reused, so a stale or foreign one is refused rather than followed. */
#include "driver.h"

/* Wider than 32 bits, to catch a binding that passes a handle as an int. */
#define FIRST_HANDLE 0x100000000000ull

typedef struct {
    HandleKind kind;
    const Context *owner;
    void *object;
    void (*destroy)(void *);
} Handle;

static LIST(Handle) handles;

void *handle_open(HandleKind kind, void *object, void (*destroy)(void *)) {
    APPEND(handles, (Handle){kind, current_context(), object, destroy});
    return (void *)(FIRST_HANDLE + handles.count - 1);
}

void *handle_object(const void *handle, HandleKind kind, const Context *owner) {
    size_t index = (uintptr_t)handle - FIRST_HANDLE;
    if (index >= handles.count) return NULL;
    const Handle *entry = &handles.items[index];
    return entry->kind == kind && (!owner || entry->owner == owner) ? entry->object : NULL;
}

static void close_entry(Handle *entry) {
    if (entry->kind == HANDLE_CLOSED) return;
    entry->kind = HANDLE_CLOSED;
    if (entry->destroy) entry->destroy(entry->object);
}

void handle_close(const void *handle) { close_entry(&handles.items[(uintptr_t)handle - FIRST_HANDLE]); }

void close_handles_of(const Context *context) {
    EACH(entry, handles)
        if (entry->owner == context) close_entry(entry);
}
