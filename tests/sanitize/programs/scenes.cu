// Small programs, right and wrong, in one file because nvcc is slow. The first argument chooses one.
#include <cassert>
#include <cooperative_groups.h>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <ctime>
#include <map>
#include <set>
#include <string>

namespace cg = cooperative_groups;

#define EXPECT(condition) \
    if (!(condition)) printf("line %d: %s\n", __LINE__, #condition), exit(9)
#define OK(call) EXPECT((call) == cudaSuccess)

struct View {
    char tag;
    int *data;
    int size;
};

__constant__ int steps[2] = {1, 2};
__device__ int total = 100;
__managed__ int visits = 5;

__global__ void add(View view, int which) {
    if (threadIdx.x < view.size) view.data[threadIdx.x] += steps[which];
}

__global__ void count() {
    atomicAdd(&total, 1);
    atomicAdd(&visits, 1);
}

__global__ void greet(int n) { printf("device %d of %d\n", threadIdx.x, n); }

template <int N> __global__ void reverse(int *data) {
    __shared__ int tile[N];
    tile[threadIdx.x] = threadIdx.x;                // the write
    data[threadIdx.x] = tile[N - 1 - threadIdx.x];  // the read
}

__global__ void fill(int *data, int value) { data[threadIdx.x] = value; }  // the fill

__global__ void follow(int *data, const int *index) { data[index[threadIdx.x] & 1] = 1; }  // the follow

__global__ void twice(int *data, const int *source) { data[threadIdx.x] = 2 * source[threadIdx.x]; }

__global__ void rotate(int *data) {
    data[blockIdx.x] = blockIdx.x;
    cg::this_grid().sync();
    data[gridDim.x + blockIdx.x] = data[(blockIdx.x + 1) % gridDim.x];
}

__global__ void rank_in_cluster(int *data) { data[blockIdx.x] = cg::this_cluster().block_rank(); }

__global__ void insist(int n) { assert(n > 0); }

__global__ void sample(float *out, cudaTextureObject_t texture) { *out = tex1Dfetch<float>(texture, 0); }

__global__ void nothing(int *) {}

int *ints(int n) {
    int *data;
    OK(cudaMalloc(&data, n * sizeof(int)));
    return data;
}

int at(const int *pointer) {
    int value;
    OK(cudaMemcpy(&value, pointer, sizeof value, cudaMemcpyDefault));
    return value;
}

void memory() {
    int host[6] = {10, 20, 30, 40, 50, 60}, *data = ints(6), *managed, *pinned, *empty;
    OK(cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice));
    add<<<1, 32>>>({'a', data + 1, 2}, 1);
    OK(cudaMemcpyToSymbol(steps, &host[5], sizeof(int), sizeof(int)));
    add<<<1, 32>>>({'b', data + 2, 1}, 1);
    EXPECT(at(data) == 10 && at(data + 1) == 22 && at(data + 2) == 92 && at(data + 3) == 40);
    OK(cudaMemset2D(data, 12, 0, 4, 2));
    OK(cudaMemcpy2D(host, 8, data, 12, 8, 2, cudaMemcpyDeviceToHost));
    EXPECT(host[0] == 0 && host[1] == 22 && host[2] == 0 && host[3] == 50);

    visits += 1;
    count<<<1, 2>>>();
    count<<<1, 1>>>();
    OK(cudaMemcpyFromSymbol(host, total, sizeof(int)));
    EXPECT(host[0] == 103 && visits == 9);

    OK(cudaMallocManaged(&managed, 4));
    OK(cudaMallocHost(&pinned, 4));
    *pinned = 21;
    twice<<<1, 1>>>(managed, pinned);
    OK(cudaDeviceSynchronize());
    EXPECT(*managed == 42);
    std::map<void *, cudaMemoryType> types = {{host, cudaMemoryTypeUnregistered}, {pinned, cudaMemoryTypeHost},
                                              {data + 1, cudaMemoryTypeDevice}, {managed, cudaMemoryTypeManaged}};
    for (auto [pointer, type] : types) {
        cudaPointerAttributes attributes;
        OK(cudaPointerGetAttributes(&attributes, pointer));
        EXPECT(attributes.type == type);
    }
    OK(cudaMalloc(&empty, 0));
    EXPECT(cudaMalloc(&empty, 1ull << 50) == cudaErrorMemoryAllocation);
    EXPECT(!strcmp(cudaGetErrorName(cudaGetLastError()), "cudaErrorMemoryAllocation"));
    OK(cudaGetLastError());
    OK(cudaFree(managed));
    OK(cudaFreeHost(pinned));

    OK(cudaDeviceReset());
    count<<<1, 1>>>();
    OK(cudaMemcpyFromSymbol(host, total, sizeof(int)));
    EXPECT(host[0] == 101);
}

void launches() {
    cudaDeviceProp gpu;
    cudaFuncAttributes attributes;
    int blocks, *data = ints(8);
    OK(cudaGetDeviceProperties(&gpu, 0));
    OK(cudaFuncGetAttributes(&attributes, reverse<64>));
    OK(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, fill, 256, 0));
    EXPECT(gpu.major == 9 && gpu.sharedMemPerBlockOptin == 227 * 1024 && attributes.sharedSizeBytes == 256 && blocks == 8);

    void *arguments[] = {&data};
    OK(cudaLaunchCooperativeKernel((void *)rotate, 4, 1, arguments));
    EXPECT(at(data + 4) == 1 && at(data + 7) == 0);
    cudaLaunchAttribute cluster = {cudaLaunchAttributeClusterDimension};
    cluster.val.clusterDim = {2, 1, 1};
    cudaLaunchConfig_t config = {4, 1, 0, 0, &cluster, 1};
    OK(cudaLaunchKernelEx(&config, rank_in_cluster, data));
    EXPECT(at(data + 2) == 0 && at(data + 3) == 1);

    cudaStream_t stream;
    cudaEvent_t start, end;
    cudaGraph_t graph;
    cudaGraphExec_t executable;
    float milliseconds;
    OK(cudaStreamCreate(&stream));
    OK(cudaEventCreate(&start));
    OK(cudaEventCreate(&end));
    OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
    add<<<1, 1, 0, stream>>>({'c', data + 3, 1}, 1);
    OK(cudaStreamEndCapture(stream, &graph));
    EXPECT(at(data + 3) == 1);
    OK(cudaGraphInstantiate(&executable, graph));
    OK(cudaEventRecord(start, stream));
    for (int i = 0; i < 5; i++) OK(cudaGraphLaunch(executable, stream));
    OK(cudaEventRecord(end, stream));
    OK(cudaEventQuery(end));
    OK(cudaEventElapsedTime(&milliseconds, start, end));
    EXPECT(at(data + 3) == 11 && milliseconds > 0);

    // A repeated launch may be skipped only while its inputs and outputs stay as they are.
    for (int value : {1, 2}) {
        fill<<<1, 1>>>(data, value);
        for (int i = 0; i < 4; i++) twice<<<1, 1>>>(data + 1, data);
        EXPECT(at(data + 1) == 2 * value);
    }
    OK(cudaMemset(data, 0, sizeof(int)));
    twice<<<1, 1>>>(data + 1, data);
    EXPECT(at(data + 1) == 0);
    int *managed;
    OK(cudaMallocManaged(&managed, sizeof(int)));
    for (int value : {3, 3, 3, 4}) {
        *managed = value;
        twice<<<1, 1>>>(data, managed);
        EXPECT(at(data) == 2 * value);
    }

    printf("before\n");
    greet<<<1, 2>>>(2);
    OK(cudaDeviceSynchronize());
    printf("after\n");
}

// A graph that is built node by node fills a 2 x 2 x 2 block, adds to a row, and copies out the far corners.
void graph() {
    int *data = ints(8), host[2] = {}, calls = 0, which = 0;
    View view = {'d', data + 6, 2};
    void *arguments[] = {&view, &which};
    cudaMemsetParams clear = {data, 0, 300, sizeof(int), 8, 1};
    cudaKernelNodeParams kernel = {(void *)add, 1, 2, 0, arguments};
    cudaMemcpy3DParms copy = {};
    copy.srcPtr = {data, 8, 8, 2};
    copy.srcPos = {4, 1, 0};
    copy.dstPtr = {host, 4, 4, 1};
    copy.extent = {4, 1, 2};
    copy.kind = cudaMemcpyDeviceToHost;
    cudaHostNodeParams tally = {[](void *calls) { ++*(int *)calls; }, &calls};

    cudaGraph_t graph;
    cudaGraphNode_t nodes[4];
    cudaGraphExec_t first, second;
    size_t size;
    OK(cudaGraphCreate(&graph, 0));
    OK(cudaGraphAddMemsetNode(&nodes[0], graph, nullptr, 0, &clear));
    OK(cudaGraphAddKernelNode(&nodes[1], graph, &nodes[0], 1, &kernel));
    OK(cudaGraphAddMemcpyNode(&nodes[2], graph, &nodes[1], 1, &copy));
    OK(cudaGraphAddHostNode(&nodes[3], graph, &nodes[2], 1, &tally));
    OK(cudaGraphGetNodes(graph, nullptr, &size));
    OK(cudaGraphInstantiate(&first, graph));
    OK(cudaGraphInstantiate(&second, graph));
    which = 1;
    OK(cudaGraphExecKernelNodeSetParams(second, nodes[1], &kernel));
    EXPECT(size == 4 && calls == 0);
    OK(cudaGraphLaunch(first, 0));
    EXPECT(host[0] == 300 && host[1] == 301 && calls == 1);
    OK(cudaGraphLaunch(second, 0));
    EXPECT(host[1] == 302 && calls == 2);

    cudaGraphAddDependencies(graph, &nodes[3], &nodes[0], nullptr, 1);
}

void race() {
    for (int i = 0; i < 4; i++) reverse<64><<<1, 64>>>(ints(64));
    reverse<128><<<1, 128>>>(ints(128));
}

void overrun() {
    fill<<<1, 33>>>(ints(32), 0);
    OK(cudaGetLastError());
    EXPECT(cudaDeviceSynchronize() == cudaErrorIllegalAddress && cudaGetLastError() == cudaErrorIllegalAddress);
    EXPECT(cudaMemset(nullptr, 0, 0) == cudaErrorIllegalAddress);  // and that is no second finding
}

void use_after_free() {
    int *data = ints(32);
    OK(cudaFree(data));
    fill<<<1, 1>>>(data, 0);
}

void unwritten() {
    int *data = ints(2), *index = ints(2), *copy = ints(2);
    OK(cudaMemset(index, 0, sizeof(int)));
    OK(cudaMemcpy(copy, index, 2 * sizeof(int), cudaMemcpyDeviceToDevice));
    follow<<<1, 1>>>(data, copy);
    follow<<<1, 1>>>(data, copy + 1);
}

void bad_calls() {
    int host[9] = {}, *data = ints(8);
    fill<<<1, 2048>>>(data, 0);
    EXPECT(cudaGetLastError() == cudaErrorInvalidConfiguration);
    fill<<<1, 1, 50000>>>(data, 0);
    cudaMemcpy(data, host, sizeof host, cudaMemcpyHostToDevice);
    cudaMemcpy(host, data, 4, cudaMemcpyHostToDevice);
    cudaMemcpy2D(data, 4, host, 8, 8, 2, cudaMemcpyHostToDevice);
    cudaMemcpyToSymbol("steps", host, 8);
    cudaStream_t stream;
    OK(cudaStreamCreate(&stream));
    OK(cudaStreamDestroy(stream));
    fill<<<1, 1, 0, stream>>>(data, 0);
    cudaFree(data);
    cudaFree(data);
    (*(void (*)(int *))nothing)(data);
    EXPECT(cudaGetLastError() == cudaErrorMissingConfiguration);
}

void failed_assert() {
    insist<<<1, 1>>>(0);
    EXPECT(cudaDeviceSynchronize() == cudaErrorAssert);
}

void texture() {
    cudaArray_t array;
    cudaChannelFormatDesc format = {};
    EXPECT(cudaMallocArray(&array, &format, 1) == cudaErrorNotSupported);
    cudaMemcpy3DParms copy = {};
    copy.dstArray = (cudaArray_t)&format;
    EXPECT(cudaMemcpy3D(&copy) == cudaErrorNotSupported);
    fill<<<1, 1>>>(ints(1), 0);
    sample<<<1, 1>>>((float *)ints(1), 0);
}

// Prints the median microseconds of this thread's CPU time for an empty launch, among 1,000 allocations.
// Each launch has another argument, so none is skipped as a repeat.
void cost() {
    int *data[1000];
    for (int *&each : data) each = ints(1);
    std::multiset<double> times;
    for (int *each : data) {
        timespec before, after;
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &before);
        nothing<<<1, 1>>>(each);
        clock_gettime(CLOCK_THREAD_CPUTIME_ID, &after);
        times.insert((after.tv_sec - before.tv_sec) * 1e6 + (after.tv_nsec - before.tv_nsec) / 1e3);
    }
    printf("%.0f\n", *std::next(times.begin(), times.size() / 2));
}

int main(int, char **arguments) {
    std::map<std::string, void (*)()> scenes = {
        {"memory", memory},       {"launches", launches},   {"race", race},
        {"overrun", overrun},     {"freed", use_after_free}, {"unwritten", unwritten},
        {"bad-calls", bad_calls}, {"assert", failed_assert}, {"texture", texture},
        {"cost", cost},           {"graph", graph},
    };
    scenes.at(arguments[1])();
    return arguments[2] ? atoi(arguments[2]) : 0;
}
