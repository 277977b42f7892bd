/* Tells of faults from a thread of its own, as ROCr does. */
#include <pthread.h>

#include "rocr.h"

enum { HW_EXCEPTION_EVENT = 1 }; /* newer than Debian's headers */

typedef struct {
    hsa_amd_system_event_callback_t callback;
    void *data;
} Handler;

typedef struct {
    hsa_amd_event_t event;
    size_t count;
    Handler handlers[];
} EventReport;

typedef struct {
    void (*callback)(hsa_status_t, hsa_queue_t *, void *);
    hsa_status_t status;
    hsa_queue_t *queue;
    void *data;
} QueueReport;

static LIST(Handler) handlers;

static void detach(void *(*deliver)(void *), void *report) {
    pthread_t thread;
    if (pthread_create(&thread, NULL, deliver, report)) abort();
    pthread_detach(thread);
}

static void *deliver_event(void *argument) {
    EventReport *report = argument;
    bool handled = false;
    for (size_t i = 0; i < report->count; i++)
        handled |= report->handlers[i].callback(&report->event, report->handlers[i].data) == HSA_STATUS_SUCCESS;
    if (!handled) {
        fputs("hsa double: no handler took a GPU's fault, so the process aborts\n", stderr);
        abort();
    }
    free(report);
    return NULL;
}

static void report_event(int type, hsa_amd_gpu_memory_fault_info_t details) {
    EventReport *report = zeroed(sizeof *report + handlers.count * sizeof(Handler));
    report->event = (hsa_amd_event_t){.event_type = type, .memory_fault = details};
    EACH(handler, handlers) report->handlers[report->count++] = *handler;
    detach(deliver_event, report);
}

void memory_fault(Agent *gpu, uint64_t address) {
    static bool reported;
    hsa_amd_gpu_memory_fault_info_t details = {
        handle_of(gpu), address / GRANULE * GRANULE, HSA_AMD_MEMORY_FAULT_PAGE_NOT_PRESENT};
    if (!reported) report_event(HSA_AMD_GPU_MEMORY_FAULT_EVENT, details);
    gpu->stopped = reported = true;
}

void hsa_double_reset_gpu(int device) {
    LOCK();
    EACH(gpu, agents) {
        if (!gpu->is_gpu || gpu->ordinal != (uint32_t)device) continue;
        gpu->stopped = true;
        report_event(HW_EXCEPTION_EVENT, (hsa_amd_gpu_memory_fault_info_t){.agent = handle_of(gpu)});
    }
}

static void *deliver_queue_error(void *argument) {
    QueueReport *report = argument;
    report->callback(report->status, report->queue, report->data);
    free(report);
    return NULL;
}

void report_queue_error(void (*callback)(hsa_status_t, hsa_queue_t *, void *), hsa_status_t status,
                        hsa_queue_t *queue, void *data) {
    if (!callback) {
        fprintf(stderr, "hsa double: a queue with no callback had error %#x, so the process aborts\n", status);
        abort();
    }
    QueueReport *report = zeroed(sizeof *report);
    *report = (QueueReport){callback, status, queue, data};
    detach(deliver_queue_error, report);
}

hsa_status_t hsa_amd_register_system_event_handler(hsa_amd_system_event_callback_t callback, void *data) {
    ENTER();
    if (!callback) return HSA_STATUS_ERROR_INVALID_ARGUMENT;
    APPEND(handlers, (Handler){callback, data});
    return HSA_STATUS_SUCCESS;
}
