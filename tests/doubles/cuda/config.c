/* Reads the environment variables that cuda_double.h describes. */
#include "driver.h"

Config config;

static _Noreturn void reject(const char *variable, const char *item) {
    fprintf(stderr, "cuda double: cannot understand '%s' in %s\n", item, variable);
    exit(2);
}

static uint64_t quantity(const char *variable, const char *text) {
    uint64_t value;
    if (!parse_quantity(text, &value)) reject(variable, text);
    return value;
}

static void apply_setting(Device *device, char *value) {
    const char *variable = "CUDA_DOUBLE_DEVICES", *key = strsep(&value, "=");
    if (!value) reject(variable, key);
    else if (!strcmp(key, "name")) snprintf(device->name, sizeof device->name, "%s", value);
    else if (!strcmp(key, "memory")) device->memory_bytes = quantity(variable, value);
    else if (!strcmp(key, "sms")) device->multiprocessors = quantity(variable, value);
    else if (!strcmp(key, "regs")) device->registers = quantity(variable, value);
    else if (!strcmp(key, "pageable")) device->pageable = quantity(variable, value);
    else if (!strcmp(key, "integrated")) device->integrated = quantity(variable, value);
    else reject(variable, key);
    if (device->multiprocessors < 1 || device->registers < 1 || device->registers > 255)
        reject(variable, key);
}

static bool take_device(char *item) {
    const char *isa = strsep(&item, ":");
    if (strncmp(isa, "sm_", 3)) reject("CUDA_DOUBLE_DEVICES", isa);
    Device device = {
        .index = config.devices.count,
        .capability = quantity("CUDA_DOUBLE_DEVICES", isa + 3),
        .multiprocessors = 4,
        .registers = 32,
        .memory_bytes = 1 << 30,
    };
    snprintf(device.name, sizeof device.name, "CUDA double sm_%d", device.capability);
    for (int i = 0; i < 16; i++) device.uuid.bytes[i] = i ? 0x11 * i + device.index : 0xD0 + device.index;
    while (item) apply_setting(&device, strsep(&item, ":"));
    APPEND(config.devices, device);
    return true;
}

static bool take_fault(char *item) {
    const char *variable = "CUDA_DOUBLE_FAIL", *function = strsep(&item, "=");
    if (!item || strncmp(function, "cu", 2)) reject(variable, function);
    int code = quantity(variable, strsep(&item, "@"));
    add_fault(function, code, item ? quantity(variable, item) : 0);
    return true;
}

static bool is_named_by(const Device *device, const char *item) {
    char text[48], *end = text;
    if (strncmp(item, "GPU-", 4)) {
        long index = strtol(item, &end, 10);
        return end != item && index == device->index;
    }
    for (int i = 0; i < 16; i++) {
        bool dash = i == 4 || i == 6 || i == 8 || i == 10;
        end += sprintf(end, "%s%02x", dash ? "-" : "", (uint8_t)device->uuid.bytes[i]);
    }
    return !strncmp(text, item + 4, strlen(item + 4));
}

static size_t visible_count;

/* Visible devices gather at the front of the list. */
static bool take_visible(char *item) {
    Device *match = NULL, *next = config.devices.items + visible_count;
    EACH(device, config.devices) {
        if (!is_named_by(device, item)) continue;
        if (match) return false;
        match = device;
    }
    if (!match || match < next) return false;
    Device displaced = *next;
    *next = *match;
    *match = displaced;
    visible_count++;
    return true;
}

int read_driver_version(void) {
    return quantity("CUDA_DOUBLE_DRIVER", variable_or("CUDA_DOUBLE_DRIVER", "12090"));
}

void read_config(void) {
    config.driver_version = read_driver_version();
    const char *timeout = variable_or("CUDA_DOUBLE_TIMEOUT", "60");
    config.timeout_s = atof(timeout);
    if (!(config.timeout_s > 0)) reject("CUDA_DOUBLE_TIMEOUT", timeout);
    for_each_item(variable_or("CUDA_DOUBLE_DEVICES", "sm_90"), take_device);
    for_each_item(variable_or("CUDA_DOUBLE_FAIL", ""), take_fault);
    const char *visible = getenv("CUDA_VISIBLE_DEVICES");
    if (visible) {
        for_each_item(visible, take_visible);
        config.devices.count = visible_count;
    }
}
