// Kernels built on CUDA's own C++ libraries. Each maps 128 integers to 128 integers, in one block.
#include <cooperative_groups.h>
#include <cooperative_groups/reduce.h>
#include <cooperative_groups/scan.h>
#include <cuda/barrier>

#define KERNEL extern "C" __global__ void
namespace cg = cooperative_groups;

KERNEL sum_by_two_warps(const int* x, int* y) {
    auto tile = cg::tiled_partition<64>(cg::this_thread_block());
    y[threadIdx.x] = cg::reduce(tile, x[threadIdx.x], cg::plus<int>());
}

KERNEL scan_odd_values(const int* x, int* y) {
    int value = x[threadIdx.x];
    y[threadIdx.x] = value % 2 ? cg::inclusive_scan(cg::coalesced_threads(), value) : 0;
}

KERNEL reverse_through_barrier(const int* x, int* y) {
    __shared__ int staged[128];
#pragma nv_diag_suppress static_var_with_dynamic_init
    __shared__ cuda::barrier<cuda::thread_scope_block> copied;
    if (threadIdx.x == 0) init(&copied, 128);
    __syncthreads();
    cuda::memcpy_async(staged + threadIdx.x, x + threadIdx.x, cuda::aligned_size_t<4>(4), copied);
    copied.arrive_and_wait();
    y[threadIdx.x] = staged[127 - threadIdx.x];
}

struct Shape {
    __device__ virtual int area(int side) const { return side * side; }
};

struct Triangle : Shape {
    __device__ int area(int side) const override { return side * side / 2; }
};

KERNEL virtual_areas(const int* x, int* y) {
    Shape square;
    Triangle triangle;
    const Shape* shape = threadIdx.x % 2 ? &triangle : &square;
    y[threadIdx.x] = shape->area(x[threadIdx.x]);
}
