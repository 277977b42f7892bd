/* Streams and events. Work runs as late as the ordering rules allow: when something waits for it. */
#include "driver.h"

/* What an H100 adds to the time between two events: for the second of them, and for a kernel that finds no
 * other ahead of it, and so waits for the host. */
#define RECORD_MS 0.0012
#define LATE_LAUNCH_MS 0.005

/* All work of all streams is numbered in the order of its submission. */
typedef uint64_t Ticket;

typedef struct Work {
    Ticket ticket;
    Job *job;
    void *argument;
    struct Work *next;
} Work;

/* Never freed: events may name a stream, and its work may be pending, after its handle is gone. */
struct Stream {
    Context *context;
    bool blocking; /* ordered against the legacy stream */
    Work *first, *last;
    Ticket polled, last_kernel;
    double clock_ms; /* when the work so far will have ended */
};

typedef struct {
    Stream *stream;
    Ticket ticket;
} Mark;

typedef struct {
    Mark mark;
    bool timed;
    double reached_ms;
} Event;

static LIST(Stream *) streams;
static Ticket newest_ticket;
static bool stalled;

Stream *stream_create(Context *context, bool blocking) {
    Stream *stream = zeroed(sizeof *stream);
    *stream = (Stream){.context = context, .blocking = blocking};
    APPEND(streams, stream);
    return stream;
}

const Context *context_of(const Stream *stream) { return stream->context; }

static Stream *per_thread_stream(Context *context) {
    static _Thread_local LIST(Stream *) own;
    EACH(stream, own)
        if ((*stream)->context == context) return *stream;
    return *APPEND(own, stream_create(context, true));
}

CUresult find_stream(CUstream handle, Stream **stream) {
    Context *context = current_context();
    if (!handle || handle == CU_STREAM_LEGACY) *stream = context->legacy_stream;
    else if (handle == CU_STREAM_PER_THREAD) *stream = per_thread_stream(context);
    else *stream = handle_object(handle, HANDLE_STREAM, context);
    return *stream ? check_implicit_join(*stream) : CUDA_ERROR_INVALID_HANDLE;
}

void enqueue(Stream *stream, Job *job, void *argument) {
    if (is_capturing(stream)) return free(argument);
    Work *work = zeroed(sizeof *work);
    *work = (Work){++newest_ticket, job, argument, NULL};
    if (stream->first) stream->last->next = work;
    else stream->first = work;
    stream->last = work;
}

static bool is_pending(Mark mark) {
    return mark.stream && mark.stream->first && mark.stream->first->ticket <= mark.ticket;
}

static bool has_kernel(const Stream *stream) { return stream->first && stream->first->ticket <= stream->last_kernel; }

void enqueue_kernel(Stream *stream, Job *job, void *argument, double milliseconds) {
    stream->clock_ms += milliseconds + (has_kernel(stream) ? 0 : LATE_LAUNCH_MS);
    enqueue(stream, job, argument);
    if (!is_capturing(stream)) stream->last_kernel = newest_ticket;
}

bool waits_for(const Stream *stream, const Stream *other) {
    const Stream *legacy = stream->context->legacy_stream;
    return stream != other && stream->context == other->context && stream->blocking && other->blocking &&
           (stream == legacy || other == legacy);
}

/* `stream` is as for outwait_stall. */
static bool is_stalled(const Stream *stream) {
    EACH(other, streams) {
        bool is_ahead = stream ? *other == stream || waits_for(stream, *other) : (*other)->context == current_context();
        if (stalled && is_ahead && has_kernel(*other)) return true;
    }
    return false;
}

void outwait_stall(const Stream *stream) {
    while (is_stalled(stream)) pause_unlocked();
}

void cuda_double_stall(int on) {
    LOCK();
    stalled = on;
}

static CUresult advance_to(Mark mark) {
    Stream *stream = mark.stream;
    while (is_pending(mark)) {
        Work *work = stream->first;
        if (stream->blocking)
            EACH(other, streams)
                if (waits_for(stream, *other)) advance_to((Mark){*other, work->ticket});
        stream->first = work->next;
        if (!stream->context->fault) {
            CUresult status = work->job(work->argument);
            if (status) stream->context->fault = status;
        }
        free(work->argument);
        free(work);
    }
    return stream ? stream->context->fault : CUDA_SUCCESS;
}

static CUresult run_wait(void *mark) {
    advance_to(*(Mark *)mark);
    return CUDA_SUCCESS;
}

static void enqueue_wait(Stream *stream, Mark mark) {
    enqueue(stream, run_wait, memcpy(zeroed(sizeof mark), &mark, sizeof mark));
}

CUresult finish_stream(Stream *stream) {
    /* Even an empty legacy stream waits for the blocking ones. */
    if (stream == stream->context->legacy_stream) enqueue_wait(stream, (Mark){0});
    return advance_to((Mark){stream, newest_ticket});
}

/* Newest stream first, as nothing promises that streams finish in the order of their work. */
CUresult finish_context(Context *context) {
    for (size_t i = streams.count; i--;)
        if (streams.items[i]->context == context) finish_stream(streams.items[i]);
    return context->fault;
}

void finish_everything(void) {
    for (size_t i = streams.count; i--;) finish_stream(streams.items[i]);
}

static CUresult poll_mark(Mark mark) {
    if (is_pending(mark) && is_stalled(mark.stream)) return CUDA_ERROR_NOT_READY;
    if (is_pending(mark) && mark.stream->polled < mark.ticket) {
        mark.stream->polled = mark.ticket;
        return CUDA_ERROR_NOT_READY;
    }
    return advance_to(mark);
}

CUresult cuStreamCreate(CUstream *handle, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    if (!handle || flags & ~CU_STREAM_NON_BLOCKING) return CUDA_ERROR_INVALID_VALUE;
    *handle = handle_open(HANDLE_STREAM, stream_create(current_context(), !flags), NULL);
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy_v2(CUstream handle) {
    ENTER(NEEDS_CONTEXT);
    if (!handle_object(handle, HANDLE_STREAM, current_context())) return CUDA_ERROR_INVALID_HANDLE;
    handle_close(handle);
    return CUDA_SUCCESS;
}

CUresult cuStreamSynchronize(CUstream handle) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(check_wait(stream));
    outwait_stall(stream);
    return finish_stream(stream);
}

CUresult cuStreamQuery(CUstream handle) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    TRY(check_wait(stream));
    EACH(other, streams)
        if (stream == stream->context->legacy_stream && !stream->first && waits_for(stream, *other) && (*other)->first)
            enqueue_wait(stream, (Mark){0});
    return poll_mark((Mark){stream, stream->first ? stream->last->ticket : 0});
}

CUresult cuStreamWaitEvent(CUstream handle, CUevent event_handle, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(handle, &stream));
    const Event *event = handle_object(event_handle, HANDLE_EVENT, NULL);
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    if (flags) return CUDA_ERROR_INVALID_VALUE;
    enqueue_wait(stream, event->mark);
    return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent *handle, unsigned flags) {
    ENTER(NEEDS_CONTEXT);
    if (!handle || flags & ~(CU_EVENT_BLOCKING_SYNC | CU_EVENT_DISABLE_TIMING))
        return CUDA_ERROR_INVALID_VALUE;
    Event *event = zeroed(sizeof *event);
    event->timed = !(flags & CU_EVENT_DISABLE_TIMING);
    *handle = handle_open(HANDLE_EVENT, event, free);
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy_v2(CUevent handle) {
    ENTER(NEEDS_CONTEXT);
    if (!handle_object(handle, HANDLE_EVENT, NULL)) return CUDA_ERROR_INVALID_HANDLE;
    handle_close(handle);
    return CUDA_SUCCESS;
}

static void record(Event *event, Stream *stream) {
    enqueue_wait(stream, (Mark){0});
    event->mark = (Mark){stream, newest_ticket};
    event->reached_ms = stream->clock_ms += RECORD_MS;
}

CUresult cuEventRecord(CUevent handle, CUstream stream_handle) {
    ENTER(NEEDS_CONTEXT);
    Stream *stream;
    TRY(find_stream(stream_handle, &stream));
    Event *event = handle_object(handle, HANDLE_EVENT, current_context());
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    record(event, stream);
    return CUDA_SUCCESS;
}

CUresult cuCtxRecordEvent(CUcontext context, CUevent handle) {
    ENTER(NEEDS_CONTEXT);
    Event *event = handle_object(handle, HANDLE_EVENT, (Context *)context);
    if (!event || (Context *)context != current_context()) return CUDA_ERROR_INVALID_HANDLE;
    TRY(check_wait(NULL));
    Stream *all = current_context()->join_stream;
    for (size_t i = streams.count; i--;) {
        Stream *other = streams.items[i];
        if (other == all || other->context != all->context || !other->first) continue;
        enqueue_wait(all, (Mark){other, other->last->ticket});
        if (has_kernel(other)) all->last_kernel = newest_ticket;
    }
    record(event, all);
    return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent handle) {
    ENTER(NEEDS_INIT);
    const Event *event = handle_object(handle, HANDLE_EVENT, NULL);
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    TRY(check_unsafe_call());
    Mark mark = event->mark;
    if (is_pending(mark)) outwait_stall(mark.stream);
    return advance_to(mark);
}

CUresult cuEventQuery(CUevent handle) {
    ENTER(NEEDS_INIT);
    const Event *event = handle_object(handle, HANDLE_EVENT, NULL);
    if (!event) return CUDA_ERROR_INVALID_HANDLE;
    TRY(check_unsafe_call());
    return poll_mark(event->mark);
}

CUresult cuEventElapsedTime(float *milliseconds, CUevent start_handle, CUevent end_handle) {
    ENTER(NEEDS_CONTEXT);
    if (!milliseconds) return CUDA_ERROR_INVALID_VALUE;
    const Event *start = handle_object(start_handle, HANDLE_EVENT, current_context());
    const Event *end = handle_object(end_handle, HANDLE_EVENT, current_context());
    if (!start || !end || !start->timed || !end->timed || !start->mark.stream || !end->mark.stream)
        return CUDA_ERROR_INVALID_HANDLE;
    if (is_pending(start->mark) || is_pending(end->mark)) return CUDA_ERROR_NOT_READY;
    *milliseconds = end->reached_ms - start->reached_ms;
    return CUDA_SUCCESS;
}
