/* The unified address space: every allocation of every context. */
#pragma once

#include "support.h"

typedef struct Context Context;

typedef enum { REGION_DEVICE, REGION_PINNED, REGION_VARIABLE, REGION_CONSTANT } RegionKind;

typedef struct {
    uint64_t address, nbytes;
    uint8_t *bytes;
    RegionKind kind;
    Context *owner;
} Region;

typedef LIST(Region) Regions;

/* Sorted by address. Pointers into it hold until the next region is made or destroyed. */
extern Regions regions;

/* The new region is poisoned. NULL means that the host has no memory for it. */
Region *region_create(Context *owner, RegionKind kind, uint64_t nbytes, uint64_t alignment);
void region_destroy(Region *region);

/* The last region that starts at or before `address`, whether or not it reaches that far. */
Region *region_before(uint64_t address);
Region *region_at(uint64_t address);
bool is_device_address(uint64_t address);

static inline bool region_holds(const Region *region, uint64_t address, uint64_t nbytes) {
    uint64_t offset = address - region->address;
    return offset < region->nbytes && nbytes <= region->nbytes - offset;
}
