// Kernels that need more of a launch than a launch file can say, or that print.
#include <cooperative_groups.h>

#include <cstdio>

namespace cg = cooperative_groups;

#define KERNEL extern "C" __global__ void

__constant__ int weights[4] = {1, 2, 3, 4};
__managed__ int total = 100;
__device__ int scale = 1;
__device__ int* scale_pointer = &scale;

KERNEL add_weights() { atomicAdd(&total, *scale_pointer * weights[threadIdx.x]); }

KERNEL increment(int* x) { x[threadIdx.x] += 1; }

// Each round, every thread takes the value of its counterpart in the next block.
KERNEL rotate_grid(int* x, int rounds, int syncs) {
    cg::grid_group grid = cg::this_grid();
    for (int round = 0; round < rounds; ++round) {
        int next = x[(grid.thread_rank() + blockDim.x) % grid.size()];
        if (syncs) grid.sync();
        x[grid.thread_rank()] = next;
        grid.sync();
    }
}

// Each block takes the number of the next block of its cluster.
KERNEL rotate_cluster(int* x) {
    __shared__ int number;
    cg::cluster_group cluster = cg::this_cluster();
    number = blockIdx.y * gridDim.x + blockIdx.x;
    cluster.sync();
    x[number] = *cluster.map_shared_rank(&number, (cluster.block_rank() + 1) % cluster.num_blocks());
    cluster.sync();
}

KERNEL report(const char* name, int* counts) {
    int id = blockIdx.x * blockDim.x + threadIdx.x;
    char own[] = {char('a' + id), 0};
    const char* format = id % 2 ? "%d: %s %.2f %lld%%\n" : "[%3d] %s\n";
    counts[id] = printf(format, -id, id ? own : name, id / 4.0f, 1LL << 40);
}
