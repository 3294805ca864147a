extern "C" int printf(const char *, ...);

#ifdef __CUDACC_RDC__
extern __device__ int extra;
__device__ int step();
#else
__device__ int step() { return STEP; }
#endif

__global__ void bump(int *counter) {
    atomicAdd(counter + threadIdx.x, step());  // the bump
#ifdef __CUDACC_RDC__
    printf("extra is %d\n", extra);
#endif
}

int main(int count, char **) {
    int *counter, value = 0;
    cudaMalloc(&counter, sizeof value);
    cudaMemset(counter, 0, sizeof value);
    bump<<<1, count>>>(counter);
    cudaMemcpy(&value, counter, sizeof value, cudaMemcpyDeviceToHost);
    cudaDeviceProp gpu = {};
    cudaGetDeviceProperties(&gpu, 0);
    printf("%d on sm_%d%d\n", value, gpu.major, gpu.minor);
}
