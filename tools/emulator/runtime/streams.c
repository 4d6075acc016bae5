/* Streams, events and graphs. */
#include "emulator.h"

#include <time.h>

int is_capturing;
static int capture_failed;
static cudaStream_t capturing;
static unsigned long long capture_id;
static __thread enum cudaStreamCaptureMode thread_mode;

cudaError_t wait_for_device(void) {
    if (is_capturing) return capture_failed = 1, fail(cudaErrorStreamCaptureUnsupported);
    __sync_add_and_fetch(&emulator_counters[WAITS], 1);
    return 0;
}

cudaError_t cudaStreamCreate(cudaStream_t *stream) {
    *stream = handle();
    return 0;
}
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { return *priority = 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
    *greatest = -5;
    return *least = 0;
}
cudaError_t cudaThreadExchangeStreamCaptureMode(enum cudaStreamCaptureMode *mode) {
    enum cudaStreamCaptureMode earlier = thread_mode;
    thread_mode = *mode, *mode = earlier;
    return 0;
}
/* In the relaxed mode a thread may wait for a stream that is not captured, as torch does for a graph's random state. */
cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    return is_capturing && stream != capturing && thread_mode == cudaStreamCaptureModeRelaxed ? 0 : wait_for_device();
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for_device(); }
cudaError_t cudaDeviceSynchronize(void) { return wait_for_device(); }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t call, void *data) {
    call(data);
    return 0;
}
cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = calloc(1, sizeof(double));
    return 0;
}
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) {
    free(event);
    return 0;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    *(double *)event = now.tv_sec * 1e3 + now.tv_nsec / 1e6;
    return 0;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}
cudaError_t cudaEventElapsedTime(float *ms, cudaEvent_t start, cudaEvent_t end) {
    *ms = *(double *)end - *(double *)start;
    return 0;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    capturing = stream, is_capturing = 1, capture_failed = 0, capture_id++;
    return 0;
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    is_capturing = 0, *graph = handle();
    return capture_failed ? fail(cudaErrorStreamCaptureInvalidated) : 0;
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = is_capturing && stream == capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return 0;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, unsigned long long *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **after, const cudaGraphEdgeData **edges,
                                     size_t *count) {
    if (id) *id = capture_id;
    if (graph) *graph = (cudaGraph_t)1;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) {
    *count = 1;
    return 0;
}
cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
    *ready = handle();
    return 0;
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long flags) {
    *ready = handle();
    return 0;
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    emulator_counters[GRAPH_LAUNCHES]++;
    return 0;
}
