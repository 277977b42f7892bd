#include "region.h"

/* Linux maps nothing here unless asked to, so the host faults on a device address. */
#define DEVICE_FIRST 0x200000000000ull
#define DEVICE_END 0x500000000000ull

/* Keeps an overrun from landing in the next allocation. */
#define GUARD_BYTES (1 << 20)

Regions regions;
static uint64_t next_address = DEVICE_FIRST;

bool is_device_address(uint64_t address) { return address >= DEVICE_FIRST && address < DEVICE_END; }

static size_t count_up_to(uint64_t address) {
    size_t low = 0, high = regions.count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (regions.items[middle].address <= address) low = middle + 1;
        else high = middle;
    }
    return low;
}

Region *region_before(uint64_t address) {
    size_t count = count_up_to(address);
    return count ? &regions.items[count - 1] : NULL;
}

Region *region_at(uint64_t address) {
    Region *region = region_before(address);
    return region && region_holds(region, address, 1) ? region : NULL;
}

Region *region_create(Context *owner, RegionKind kind, uint64_t nbytes, uint64_t alignment) {
    void *bytes;
    if (posix_memalign(&bytes, 256, nbytes)) return NULL;
    poison(bytes, nbytes);

    Region region = {(uintptr_t)bytes, nbytes, bytes, kind, owner};
    if (kind != REGION_PINNED) {
        /* An odd multiple, so that nothing can come to rely on more alignment than was promised. */
        region.address = round_up(next_address + GUARD_BYTES, 2 * alignment) + alignment;
        next_address = region.address + nbytes;
    }
    size_t place = count_up_to(region.address);
    APPEND(regions, region);
    memmove(&regions.items[place + 1], &regions.items[place], (regions.count - 1 - place) * sizeof region);
    regions.items[place] = region;
    return &regions.items[place];
}

void region_destroy(Region *region) {
    free(region->bytes);
    regions.count--;
    memmove(region, region + 1, (regions.items + regions.count - region) * sizeof *region);
}
