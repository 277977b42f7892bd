/* Reads the environment variables that hsa_double.h describes. */
#include <ctype.h>

#include "rocr.h"

Agents agents;
int release;

static Agents gpus;

static _Noreturn void reject(const char *variable, const char *item) {
    fprintf(stderr, "hsa double: cannot understand '%s' in %s\n", item, variable);
    exit(2);
}

static uint64_t quantity(const char *variable, const char *text) {
    uint64_t value;
    if (!parse_quantity(text, &value)) reject(variable, text);
    return value;
}

static Kernels behaviour(const char *variable, const char *text) {
    static const char *const names[] = {"end", "trap", "fault", "hang"};
    for (size_t i = 0; i < LENGTH(names); i++)
        if (!strcmp(text, names[i])) return i;
    reject(variable, text);
}

static void apply_setting(Agent *gpu, char *value) {
    const char *variable = "HSA_DOUBLE_DEVICES", *key = strsep(&value, "=");
    if (!value) reject(variable, key);
    else if (!strcmp(key, "name")) snprintf(gpu->name, sizeof gpu->name, "%s", value);
    else if (!strcmp(key, "memory")) gpu->memory_bytes = quantity(variable, value);
    else if (!strcmp(key, "cus")) gpu->compute_units = quantity(variable, value);
    else if (!strcmp(key, "xnack") && gpu->processor->xnack) gpu->xnack = quantity(variable, value);
    else if (!strcmp(key, "sramecc") && gpu->processor->sramecc) gpu->sramecc = quantity(variable, value);
    else if (!strcmp(key, "integrated")) gpu->integrated = quantity(variable, value);
    else if (!strcmp(key, "dispatch")) gpu->dispatch = quantity(variable, value);
    else if (!strcmp(key, "sdma")) gpu->sdma = quantity(variable, value);
    else if (!strcmp(key, "unreadable")) gpu->unreadable = quantity(variable, value);
    else if (!strcmp(key, "kernels")) gpu->kernels = behaviour(variable, value);
    else reject(variable, key);
}

static void add_cpu(void) {
    Agent cpu = {.isa = "HSA double CPU", .name = "HSA double CPU", .uuid = "CPU-XX", .compute_units = 2};
    cpu.memory_bytes = 4ull << 30;
    cpu.nearest_cpu = agents.count;
    APPEND(agents, cpu);
}

static bool take_device(char *item) {
    if (agents.count + gpus.count == 64) reject("HSA_DOUBLE_DEVICES", item);
    if (!strcmp(item, "cpu")) {
        add_cpu();
        return true;
    }
    const char *isa = strsep(&item, ":");
    if (strncmp(isa, "gfx", 3)) reject("HSA_DOUBLE_DEVICES", isa);
    Agent gpu = {.is_gpu = true, .dispatch = true, .sdma = true, .memory_bytes = 1 << 30, .compute_units = 4};
    gpu.processor = processor_named(isa);
    gpu.sramecc = gpu.processor->sramecc;
    gpu.xnack = gpu.processor->xnack && !strcmp(variable_or("HSA_XNACK", "0"), "1");
    gpu.nearest_cpu = agents.count - 1;
    snprintf(gpu.isa, sizeof gpu.isa, "%s", isa);
    snprintf(gpu.name, sizeof gpu.name, "HSA double %s", isa);
    snprintf(gpu.uuid, sizeof gpu.uuid, "GPU-%02xc0ffee00000000", (uint8_t)(0xA0 + gpus.count));
    while (item) apply_setting(&gpu, strsep(&item, ":"));
    APPEND(gpus, gpu);
    return true;
}

static bool take_fault(char *item) {
    const char *variable = "HSA_DOUBLE_FAIL", *function = strsep(&item, "=");
    if (!item || strncmp(function, "hsa_", 4)) reject(variable, function);
    int code = quantity(variable, strsep(&item, "@"));
    add_fault(function, code, item ? quantity(variable, item) : 0);
    return true;
}

static bool is_named_by(const Agent *gpu, const char *item) {
    if (!strncasecmp(item, "GPU-", 4)) return item[4] && !strncasecmp(gpu->uuid, item, strlen(item));
    char *end;
    return strtol(item, &end, 0) == gpu - gpus.items && end != item && !*end;
}

static void show(const Agent *gpu) {
    uint32_t ordinal = LAST(agents).is_gpu ? LAST(agents).ordinal + 1 : 0;
    APPEND(agents, *gpu)->ordinal = ordinal;
}

static bool take_visible(char *item) {
    while (isspace((unsigned char)*item)) item++;
    item[strcspn(item, " \t")] = 0;
    const Agent *match = NULL;
    EACH(gpu, gpus) {
        if (!is_named_by(gpu, item)) continue;
        if (match) return false;
        match = gpu;
    }
    if (!match) return false;
    EACH(agent, agents)
        if (!strcmp(agent->uuid, match->uuid)) return false;
    show(match);
    return true;
}

/* Returns whether there is a kernel driver. */
bool read_config(void) {
    const char *version = variable_or("HSA_DOUBLE_ROCM", "6.4");
    int major, minor;
    if (sscanf(version, "%d.%d", &major, &minor) != 2) reject("HSA_DOUBLE_ROCM", version);
    release = 100 * major + minor;

    const char *devices = variable_or("HSA_DOUBLE_DEVICES", "gfx90a"), *visible = getenv("ROCR_VISIBLE_DEVICES");
    add_cpu();
    for_each_item(devices, take_device);
    for_each_item(variable_or("HSA_DOUBLE_FAIL", ""), take_fault);
    if (visible) for_each_item(visible, take_visible);
    else EACH(gpu, gpus) show(gpu);
    return *devices;
}
