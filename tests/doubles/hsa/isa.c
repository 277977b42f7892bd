/* Which code runs on which GPU. The table is kept apart from offloom's own, as a second opinion. */
#include "rocr.h"

enum { GENERIC_9 = 0x51, GENERIC_10_1, GENERIC_10_3, GENERIC_11, GENERIC_12 = 0x59, GENERIC_9_4 = 0x5F };

static const Processor processors[] = {
    {"gfx803", 0x2A, 0, 0, 0},             {"gfx900", 0x2C, GENERIC_9, 1, 0},
    {"gfx902", 0x2D, GENERIC_9, 1, 0},     {"gfx904", 0x2E, GENERIC_9, 1, 0},
    {"gfx906", 0x2F, GENERIC_9, 1, 1},     {"gfx908", 0x30, 0, 1, 1},
    {"gfx909", 0x31, GENERIC_9, 1, 0},     {"gfx90a", 0x3F, 0, 1, 1},
    {"gfx90c", 0x32, GENERIC_9, 1, 0},     {"gfx940", 0x40, 0, 1, 1},
    {"gfx942", 0x4C, GENERIC_9_4, 1, 1},   {"gfx950", 0x4F, GENERIC_9_4, 1, 1},
    {"gfx1010", 0x33, GENERIC_10_1, 1, 0}, {"gfx1011", 0x34, GENERIC_10_1, 1, 0},
    {"gfx1012", 0x35, GENERIC_10_1, 1, 0}, {"gfx1013", 0x42, GENERIC_10_1, 1, 0},
    {"gfx1030", 0x36, GENERIC_10_3, 0, 0}, {"gfx1031", 0x37, GENERIC_10_3, 0, 0},
    {"gfx1032", 0x38, GENERIC_10_3, 0, 0}, {"gfx1033", 0x39, GENERIC_10_3, 0, 0},
    {"gfx1034", 0x3E, GENERIC_10_3, 0, 0}, {"gfx1035", 0x3D, GENERIC_10_3, 0, 0},
    {"gfx1036", 0x45, GENERIC_10_3, 0, 0}, {"gfx1100", 0x41, GENERIC_11, 0, 0},
    {"gfx1101", 0x46, GENERIC_11, 0, 0},   {"gfx1102", 0x47, GENERIC_11, 0, 0},
    {"gfx1103", 0x44, GENERIC_11, 0, 0},   {"gfx1150", 0x43, GENERIC_11, 0, 0},
    {"gfx1151", 0x4A, GENERIC_11, 0, 0},   {"gfx1152", 0x55, GENERIC_11, 0, 0},
    {"gfx1153", 0x58, GENERIC_11, 0, 0},   {"gfx1200", 0x48, GENERIC_12, 0, 0},
    {"gfx1201", 0x4E, GENERIC_12, 0, 0},   {"gfx1250", 0x49, 0, 1, 1},
    {"gfx1251", 0x5A, 0, 1, 1},
};

const Processor *processor_named(const char *name) {
    static const Processor unknown = {"", 0, 0, 0, 0};
    for (size_t i = 0; i < LENGTH(processors); i++)
        if (!strcmp(processors[i].name, name)) return &processors[i];
    return &unknown;
}

static bool is_known(uint8_t code) {
    for (size_t i = 0; code && i < LENGTH(processors); i++)
        if (processors[i].code == code || (processors[i].generic == code && release >= 604)) return true;
    return false;
}

enum { UNSUPPORTED, ANY, OFF, ON };

static bool agrees(int setting, bool has, bool on) { return setting < OFF || (has && (setting == ON) == on); }

hsa_status_t check_target(const Agent *gpu, int version, uint32_t flags) {
    const Processor *ours = gpu->processor;
    uint8_t code = flags;
    int xnack = flags >> 8 & 3, sramecc = flags >> 10 & 3;
    if (version == 3) {
        xnack = flags & 0x100 ? ON : ours->xnack ? OFF : UNSUPPORTED;
        sramecc = flags & 0x200 ? ON : ours->sramecc ? OFF : UNSUPPORTED;
    }
    if (!is_known(code)) return HSA_STATUS_ERROR_INVALID_ISA_NAME;
    bool runs = code == ours->code || (code == ours->generic && version >= 6 && flags >> 24 >= 1);
    if (!runs || !agrees(xnack, ours->xnack, gpu->xnack) || !agrees(sramecc, ours->sramecc, gpu->sramecc))
        return HSA_STATUS_ERROR_INCOMPATIBLE_ARGUMENTS;
    return HSA_STATUS_SUCCESS;
}

hsa_status_t hsa_isa_get_info_alt(hsa_isa_t isa, hsa_isa_info_t attribute, void *value) {
    ENTER();
    const Agent *gpu = LOOK_UP(agents, ISA, isa);
    if (!gpu || !gpu->is_gpu) return HSA_STATUS_ERROR_INVALID_ISA;
    if (!value) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    char name[96];
    int length = sprintf(name, "amdgcn-amd-amdhsa--%s%s%s", gpu->isa,
                         !gpu->processor->sramecc ? "" : gpu->sramecc ? ":sramecc+" : ":sramecc-",
                         !gpu->processor->xnack ? "" : gpu->xnack ? ":xnack+" : ":xnack-");
    switch (attribute) {
    case HSA_ISA_INFO_NAME_LENGTH: ANSWER(uint32_t, length);
    case HSA_ISA_INFO_NAME: memcpy(value, name, length); return HSA_STATUS_SUCCESS; /* no NUL is promised */
    default: return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    }
}
