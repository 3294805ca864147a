// A program with a race: its kernel lacks a __syncthreads(). Try `gpukit sanitize examples/reverse.cu`.
#include <cstdio>

__global__ void reverse(int* x) {
  __shared__ int tile[64];
  tile[threadIdx.x] = x[threadIdx.x];
  x[threadIdx.x] = tile[63 - threadIdx.x];
}

int main() {
  int* x;
  cudaMallocManaged(&x, 64 * sizeof(int));
  for (int i = 0; i < 64; i++) x[i] = i;
  reverse<<<1, 64>>>(x);
  cudaDeviceSynchronize();
  printf("x[0] is %d\n", x[0]);
}
