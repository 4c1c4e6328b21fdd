// A libamdhip64 for tests that forwards the calls of src/gpu/hip.rs to CUDA, so that this back end can time
// real kernels on an NVIDIA card. scripts/hip-over-cuda.sh builds and uses it.
#include <cuda_runtime_api.h>

extern "C" {

const char * hipGetErrorString(cudaError_t status) {
    return cudaGetErrorString(status);
}

cudaError_t hipGetDeviceCount(int * count) {
    return cudaGetDeviceCount(count);
}

cudaError_t hipRuntimeGetVersion(int * version) {
    return cudaRuntimeGetVersion(version);
}

cudaError_t hipSetDevice(int device) {
    return cudaSetDevice(device);
}

cudaError_t hipStreamSynchronize(cudaStream_t stream) {
    return cudaStreamSynchronize(stream);
}

// CUDA has no counterpart of the flag.
cudaError_t hipEventCreateWithFlags(cudaEvent_t * event, unsigned) {
    return cudaEventCreate(event);
}

cudaError_t hipEventRecord(cudaEvent_t event, cudaStream_t stream) {
    return cudaEventRecord(event, stream);
}

cudaError_t hipEventElapsedTime(float * ms, cudaEvent_t start, cudaEvent_t end) {
    return cudaEventElapsedTime(ms, start, end);
}

cudaError_t hipStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    return cudaStreamBeginCapture(stream, mode);
}

cudaError_t hipStreamEndCapture(cudaStream_t stream, cudaGraph_t * graph) {
    return cudaStreamEndCapture(stream, graph);
}

cudaError_t hipGraphInstantiate(cudaGraphExec_t * executable, cudaGraph_t graph, cudaGraphNode_t *, char *, size_t) {
    return cudaGraphInstantiate(executable, graph, 0);
}

cudaError_t hipGraphDestroy(cudaGraph_t graph) {
    return cudaGraphDestroy(graph);
}

cudaError_t hipGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
    return cudaGraphLaunch(executable, stream);
}

cudaError_t hipGraphExecDestroy(cudaGraphExec_t executable) {
    return cudaGraphExecDestroy(executable);
}
}
