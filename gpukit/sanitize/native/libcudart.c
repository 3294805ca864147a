/* libcudart: hands each call to libcuda's Python. Structures are filled here, since their layouts vary by release. */
#include <cuda.h>

#include "forward.h"
#include "launch_hooks.h"

/* <<<...>>> pushes its configuration before its arguments are evaluated, and they may launch kernels too. */
#define MAX_NESTED_LAUNCHES 64
static __thread struct configuration {
    dim3 grid, block;
    size_t shared;
    cudaStream_t stream;
} pushed[MAX_NESTED_LAUNCHES];
static __thread unsigned depth;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, cudaStream_t stream) {
    pushed[depth++ % MAX_NESTED_LAUNCHES] = (struct configuration){grid, block, shared, stream};
    return 0;
}

cudaError_t __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, cudaStream_t *stream) {
    if (!depth) return gpukit_forward("cudaPopCallConfiguration", 0, NULL);
    struct configuration top = pushed[--depth % MAX_NESTED_LAUNCHES];
    *grid = top.grid;
    *block = top.block;
    *shared = top.shared;
    *stream = top.stream;
    return cudaSuccess;
}

void __cudaRegisterFatBinaryEnd(void **binary) {}

void __cudaUnregisterFatBinary(void **binary) {}

char __cudaInitModule(void **binary) { return 1; }

cudaError_t cudaRuntimeGetVersion(int *out) {
    if (!out) return cudaErrorInvalidValue;
    *out = CUDART_VERSION;
    return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **found, unsigned release, unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *result) {
    return (cudaError_t)cuGetProcAddress(name, found, release, 0, (CUdriverProcAddressQueryResult *)result);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **found, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, found, CUDART_VERSION, flags, result);
}

cudaError_t cudaGetDriverEntryPointByVersion_ptsz(const char *name, void **found, unsigned release,
                                                  unsigned long long flags,
                                                  enum cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPointByVersion(name, found, release, flags, result);
}

cudaError_t cudaGetDriverEntryPoint_ptsz(const char *name, void **found, unsigned long long flags,
                                         enum cudaDriverEntryPointQueryResult *result) {
    return cudaGetDriverEntryPoint(name, found, flags, result);
}

static int device_attribute(CUdevice_attribute attribute) {
    int value = 0;
    cuDeviceGetAttribute(&value, attribute, 0);
    return value;
}

#define DEVICE(name) device_attribute(CU_DEVICE_ATTRIBUTE_##name)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *out, int device) {
    int major;
    cudaError_t status = cudaDeviceGetAttribute(out ? &major : NULL, cudaDevAttrComputeCapabilityMajor, device);
    if (status) return status;
    *out = (struct cudaDeviceProp){
        .major = major,
        .minor = DEVICE(COMPUTE_CAPABILITY_MINOR),
        .multiProcessorCount = DEVICE(MULTIPROCESSOR_COUNT),
        .warpSize = DEVICE(WARP_SIZE),
        .maxThreadsPerBlock = DEVICE(MAX_THREADS_PER_BLOCK),
        .maxThreadsDim = {DEVICE(MAX_BLOCK_DIM_X), DEVICE(MAX_BLOCK_DIM_Y), DEVICE(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {DEVICE(MAX_GRID_DIM_X), DEVICE(MAX_GRID_DIM_Y), DEVICE(MAX_GRID_DIM_Z)},
        .maxThreadsPerMultiProcessor = DEVICE(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = DEVICE(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .regsPerBlock = DEVICE(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = DEVICE(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .sharedMemPerBlock = DEVICE(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = DEVICE(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = DEVICE(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .reservedSharedMemPerBlock = DEVICE(RESERVED_SHARED_MEMORY_PER_BLOCK),
        .totalConstMem = DEVICE(TOTAL_CONSTANT_MEMORY),
        .l2CacheSize = DEVICE(L2_CACHE_SIZE),
        .memoryBusWidth = DEVICE(GLOBAL_MEMORY_BUS_WIDTH),
        .memPitch = DEVICE(MAX_PITCH),
        .textureAlignment = DEVICE(TEXTURE_ALIGNMENT),
        .pciBusID = DEVICE(PCI_BUS_ID),
        .asyncEngineCount = DEVICE(ASYNC_ENGINE_COUNT),
        .concurrentKernels = DEVICE(CONCURRENT_KERNELS),
        .streamPrioritiesSupported = DEVICE(STREAM_PRIORITIES_SUPPORTED),
        .canMapHostMemory = DEVICE(CAN_MAP_HOST_MEMORY),
        .unifiedAddressing = DEVICE(UNIFIED_ADDRESSING),
        .managedMemory = DEVICE(MANAGED_MEMORY),
        .concurrentManagedAccess = DEVICE(CONCURRENT_MANAGED_ACCESS),
        .hostRegisterSupported = DEVICE(HOST_REGISTER_SUPPORTED),
        .canUseHostPointerForRegisteredMem = DEVICE(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM),
        .memoryPoolsSupported = DEVICE(MEMORY_POOLS_SUPPORTED),
        .cooperativeLaunch = DEVICE(COOPERATIVE_LAUNCH),
        .clusterLaunch = DEVICE(CLUSTER_LAUNCH),
#if CUDART_VERSION < 13000
        .clockRate = DEVICE(CLOCK_RATE),
        .memoryClockRate = DEVICE(MEMORY_CLOCK_RATE),
        .deviceOverlap = DEVICE(GPU_OVERLAP),
#endif
    };
    cuDeviceGetName(out->name, sizeof out->name, 0);
    cuDeviceGetUuid(&out->uuid, 0);
    return (cudaError_t)cuDeviceTotalMem(&out->totalGlobalMem, 0);
}

static int function_attribute(CUfunction function, CUfunction_attribute attribute) {
    int value = 0;
    cuFuncGetAttribute(&value, attribute, function);
    return value;
}

#define FUNCTION(name) function_attribute(function, CU_FUNC_ATTRIBUTE_##name)

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *out, const void *host) {
    CUfunction function;
    cudaError_t status = cudaGetFuncBySymbol(out ? &function : NULL, host);
    if (status) return status;
    *out = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = FUNCTION(MAX_THREADS_PER_BLOCK),
        .numRegs = FUNCTION(NUM_REGS),
        .sharedSizeBytes = FUNCTION(SHARED_SIZE_BYTES),
        .constSizeBytes = FUNCTION(CONST_SIZE_BYTES),
        .localSizeBytes = FUNCTION(LOCAL_SIZE_BYTES),
        .maxDynamicSharedSizeBytes = FUNCTION(MAX_DYNAMIC_SHARED_SIZE_BYTES),
        .preferredShmemCarveout = FUNCTION(PREFERRED_SHARED_MEMORY_CARVEOUT),
        .ptxVersion = FUNCTION(PTX_VERSION),
        .binaryVersion = FUNCTION(BINARY_VERSION),
    };
    return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *out, const void *pointer) {
    cudaError_t status = cudaGetDevice(out ? &out->device : NULL);
    if (status) return status;
    unsigned type = 0, managed = 0;
    CUpointer_attribute asked[] = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_IS_MANAGED,
                                   CU_POINTER_ATTRIBUTE_DEVICE_POINTER, CU_POINTER_ATTRIBUTE_HOST_POINTER};
    void *answers[] = {&type, &managed, &out->devicePointer, &out->hostPointer};
    status = (cudaError_t)cuPointerGetAttributes(sizeof asked / sizeof *asked, asked, answers, (CUdeviceptr)pointer);
    out->type = managed ? cudaMemoryTypeManaged : (enum cudaMemoryType)type;
    return status;
}

#include "libcudart.inc"
