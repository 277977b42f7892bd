/* The HSA 1.0 names, all of which GCC's plugin must find before it lists a device. */
#include "rocr.h"

void hsa_signal_store_relaxed(hsa_signal_t signal, hsa_signal_value_t value) {
    hsa_signal_store_screlease(signal, value);
}

void hsa_signal_store_release(hsa_signal_t signal, hsa_signal_value_t value) {
    hsa_signal_store_screlease(signal, value);
}

hsa_signal_value_t hsa_signal_load_acquire(hsa_signal_t signal) { return hsa_signal_load_scacquire(signal); }

hsa_signal_value_t hsa_signal_wait_acquire(hsa_signal_t signal, hsa_signal_condition_t condition,
                                           hsa_signal_value_t bound, uint64_t timeout, hsa_wait_state_t state) {
    return hsa_signal_wait_scacquire(signal, condition, bound, timeout, state);
}

uint64_t hsa_queue_add_write_index_release(const hsa_queue_t *queue, uint64_t count) {
    return hsa_queue_add_write_index_screlease(queue, count);
}

uint64_t hsa_queue_load_read_index_acquire(const hsa_queue_t *queue) {
    return hsa_queue_load_read_index_scacquire(queue);
}

/* The old loader is refused, as no code would run. */
#pragma GCC diagnostic ignored "-Wunused-parameter"
#define REFUSED { LOCK(); return complain(HSA_STATUS_ERROR, "%s is not modelled", __func__); }

hsa_status_t hsa_code_object_deserialize(void *bytes, size_t nbytes, const char *options,
                                         hsa_code_object_t *result) REFUSED
hsa_status_t hsa_executable_create(hsa_profile_t profile, hsa_executable_state_t state, const char *options,
                                   hsa_executable_t *result) REFUSED
hsa_status_t hsa_executable_load_code_object(hsa_executable_t executable, hsa_agent_t agent,
                                             hsa_code_object_t code, const char *options) REFUSED
hsa_status_t hsa_executable_global_variable_define(hsa_executable_t executable, const char *name,
                                                   void *address) REFUSED
hsa_status_t hsa_executable_get_symbol(hsa_executable_t executable, const char *module, const char *name,
                                       hsa_agent_t agent, int32_t convention,
                                       hsa_executable_symbol_t *result) REFUSED
hsa_status_t hsa_executable_iterate_symbols(
    hsa_executable_t executable, hsa_status_t (*callback)(hsa_executable_t, hsa_executable_symbol_t, void *),
    void *data) REFUSED
