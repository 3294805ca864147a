// Values travel round a 2 x 2 cluster, by st.async and by bulk copy in turn, and each block adds its own index.
// A block tells the one behind it that its inbox is free by arriving on an mbarrier there.
#include <cooperative_groups.h>
#include <cuda/ptx>
namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

constexpr int THREADS = 64, BYTES = 4 * THREADS;

extern "C" __global__ void __cluster_dims__(2, 2) cluster_relay(const int *src, int *out, int rounds) {
    __shared__ alignas(16) int inbox[THREADS], outbox[THREADS];
    __shared__ uint64_t full, is_free;
    cg::cluster_group cluster = cg::this_cluster();
    int ranks = cluster.num_blocks(), ahead = (cluster.block_rank() + 1) % ranks, behind = (ahead + ranks - 2) % ranks;
    int block = blockIdx.y * gridDim.x + blockIdx.x, value = src[block * THREADS + threadIdx.x];
    if (threadIdx.x == 0) {
        ptx::mbarrier_init(&full, 1);
        ptx::mbarrier_init(&is_free, THREADS);
        ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();

    int *next_inbox = cluster.map_shared_rank(inbox, ahead);
    uint64_t *next_full = cluster.map_shared_rank(&full, ahead);
#pragma unroll 1
    for (int round = 0; round < rounds; round++) {
        if (threadIdx.x == 0)
            ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cluster, ptx::space_shared, &full, BYTES);
        if (round % 2 == 0) {
            ptx::st_async(next_inbox + threadIdx.x, value, next_full);
        } else {
            outbox[threadIdx.x] = value;
            ptx::fence_proxy_async(ptx::space_shared);
            __syncthreads();
            if (threadIdx.x == 0) ptx::cp_async_bulk(ptx::space_cluster, ptx::space_shared, next_inbox, outbox, BYTES, next_full);
        }
        while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &full, round % 2)) {}
        value = inbox[THREADS - 1 - threadIdx.x] + block;
        ptx::mbarrier_arrive(ptx::sem_release, ptx::scope_cluster, ptx::space_cluster, cluster.map_shared_rank(&is_free, behind));
        while (!ptx::mbarrier_try_wait_parity(ptx::sem_acquire, ptx::scope_cluster, &is_free, round % 2)) {}
    }
    out[block * THREADS + threadIdx.x] = value;
}
