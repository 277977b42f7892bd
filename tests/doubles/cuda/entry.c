/* What every entry point goes through: the lock, initialisation, call counts and injected faults. */
#include <pthread.h>
#include <unistd.h>

#include "driver.h"

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Tallies tallies;
static bool configured, initialised, forked;

void lock_driver(void) { pthread_mutex_lock(&lock); }

void unlock_driver(const CUresult *unused) {
    (void)unused;
    pthread_mutex_unlock(&lock);
}

void pause_unlocked(void) {
    pthread_mutex_unlock(&lock);
    usleep(1000);
    pthread_mutex_lock(&lock);
}

static void after_fork_in_child(void) {
    /* The thread that held the lock does not exist here. */
    pthread_mutex_init(&lock, NULL);
    forked = initialised;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, after_fork_in_child);
}

void add_fault(const char *function, int code, int nth) { arm(tally_in(&tallies, function), code, nth); }

CUresult enter(const char *function, Needs needs) {
    TRY(count_call(tally_in(&tallies, function)));
    if (needs == NEEDS_NOTHING) return CUDA_SUCCESS;
    if (!initialised || forked) return CUDA_ERROR_NOT_INITIALIZED;
    return needs == NEEDS_CONTEXT ? check_current_context() : CUDA_SUCCESS;
}

CUresult cuInit(unsigned flags) {
    LOCK();
    if (!configured) {
        read_config();
        create_contexts();
        configured = true;
    }
    TRY(enter(__func__, NEEDS_NOTHING));
    if (forked) return CUDA_ERROR_NOT_INITIALIZED;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    if (!config.devices.count) return CUDA_ERROR_NO_DEVICE;
    initialised = true;
    return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *version) {
    ENTER(NEEDS_NOTHING);
    if (!version) return CUDA_ERROR_INVALID_VALUE;
    *version = configured ? config.driver_version : read_driver_version();
    return CUDA_SUCCESS;
}

void cuda_double_set_fault(const char *function, int code, int nth) {
    LOCK();
    add_fault(function, code, nth);
}

void cuda_double_clear_faults(void) {
    LOCK();
    EACH(tally, tallies) tally->fault = 0;
}

int cuda_double_calls(const char *function) {
    LOCK();
    return tally_in(&tallies, function)->calls;
}
