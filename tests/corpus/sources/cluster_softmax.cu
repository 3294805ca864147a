// A cluster holds one row. Its blocks read each other's partial results from distributed shared memory.
#include <cooperative_groups.h>
namespace cg = cooperative_groups;

constexpr int BLOCKS = 8, THREADS = 64;

extern "C" __global__ void __cluster_dims__(BLOCKS) cluster_softmax(const float *src, float *out, int *positive, int cols) {
    __shared__ float2 partial[THREADS / 32];  // each warp's maximum and sum
    __shared__ int count;
    cg::cluster_group cluster = cg::this_cluster();
    int col = cluster.thread_rank(), at = blockIdx.y * cols + col;
    float x = col < cols ? src[at] : -1e30f, top = x;
    for (int step = 16; step; step /= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, step));
    float sum = __expf(x - top);
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    if (threadIdx.x % 32 == 0) partial[threadIdx.x / 32] = make_float2(top, sum);
    if (threadIdx.x == 0) count = 0;
    cluster.sync();

    if (x > 0) atomicAdd(cluster.map_shared_rank(&count, 0), 1);
    top = -1e30f, sum = 0;
    for (int rank = 0; rank < cluster.num_blocks(); rank++)
        for (int warp = 0; warp < THREADS / 32; warp++) {
            float2 part = cluster.map_shared_rank(partial, rank)[warp];
            float higher = fmaxf(top, part.x);
            sum = sum * __expf(top - higher) + part.y * __expf(part.x - higher);
            top = higher;
        }
    auto token = cluster.barrier_arrive();
    if (col < cols) out[at] = __expf(x - top) / sum;
    cluster.barrier_wait(static_cast<decltype(token) &&>(token));
    if (col == 0) positive[blockIdx.y] = count;
}
