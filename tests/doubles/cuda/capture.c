/* Stream capture, as far as it concerns a library that captures nothing itself: which calls it forbids. */
#include <pthread.h>

#include "driver.h"

typedef struct {
    Stream *stream;
    CUstreamCaptureMode mode;
    pthread_t thread;
    bool invalidated;
} Capture;

static LIST(Capture) captures;
static _Thread_local CUstreamCaptureMode thread_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;

static Capture *capture_of(const Stream *stream) {
    EACH(capture, captures)
        if (capture->stream == stream) return capture;
    return NULL;
}

bool is_capturing(const Stream *stream) { return capture_of(stream); }

/* Invalidates each capture that the call conflicts with, and gives `status` if there is one. */
static CUresult refuse(bool (*conflicts)(const Capture *, const Stream *), const Stream *stream, CUresult status) {
    bool refused = false;
    EACH(capture, captures)
        if (conflicts(capture, stream)) refused = capture->invalidated = true;
    return refused ? status : CUDA_SUCCESS;
}

static bool binds_this_thread(const Capture *capture, const Stream *stream UNUSED) {
    if (thread_mode == CU_STREAM_CAPTURE_MODE_RELAXED) return false;
    if (pthread_equal(capture->thread, pthread_self())) return capture->mode != CU_STREAM_CAPTURE_MODE_RELAXED;
    return capture->mode == CU_STREAM_CAPTURE_MODE_GLOBAL && thread_mode == CU_STREAM_CAPTURE_MODE_GLOBAL;
}

CUresult check_unsafe_call(void) { return refuse(binds_this_thread, NULL, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED); }

static bool is_waited_for(const Capture *capture, const Stream *stream) {
    return stream ? capture->stream == stream : context_of(capture->stream) == current_context();
}

CUresult check_wait(const Stream *stream) {
    TRY(refuse(is_waited_for, stream, CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED));
    return check_unsafe_call();
}

static bool is_implicitly_joined(const Capture *capture, const Stream *stream) {
    return waits_for(stream, capture->stream);
}

CUresult check_implicit_join(const Stream *stream) {
    return refuse(is_implicitly_joined, stream, CUDA_ERROR_STREAM_CAPTURE_IMPLICIT);
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode) {
    ENTER(NEEDS_INIT);
    if (!mode || *mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
    CUstreamCaptureMode previous = thread_mode;
    thread_mode = *mode;
    *mode = previous;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture_v2(CUstream handle, CUstreamCaptureMode mode) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    if (mode > CU_STREAM_CAPTURE_MODE_RELAXED) return CUDA_ERROR_INVALID_VALUE;
    if (stream == current_context()->legacy_stream) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
    if (capture_of(stream)) return CUDA_ERROR_ILLEGAL_STATE;
    APPEND(captures, (Capture){stream, mode, pthread_self(), false});
    return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream handle, CUgraph *graph) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    Capture *capture = capture_of(stream);
    if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
    bool invalidated = capture->invalidated;
    *capture = captures.items[--captures.count];
    if (graph) *graph = NULL;
    return invalidated ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED : CUDA_SUCCESS;
}
