// c = a b^T in f16. Persistent clusters of two blocks share b by multicast. In each block one thread feeds a ring
// of stages, and two warpgroups take turns to multiply. What cuda::ptx lacks, such as wgmma, is inline PTX.
#include <cooperative_groups.h>
#include <cuda.h>
#include <cuda/ptx>
#include <cuda_fp16.h>
namespace cg = cooperative_groups;
namespace ptx = cuda::ptx;

constexpr int BM = 128, BN = 64, BK = 64, STAGES = 3, CONSUMER_WARPS = 8;

struct Shared {
    __half a[STAGES][BM * BK], b[STAGES][BN * BK], c[BM * BN];
    uint64_t full[STAGES], empty[STAGES];
};

__device__ uint32_t address(const void *p) { return __cvta_generic_to_shared(p); }

__device__ uint64_t descriptor(const __half *p) { return (address(p) & 0x3FFFF) >> 4 | 64ull << 32 | 1ull << 62; }

__device__ void wait(uint64_t *barrier, int parity) {
    while (!ptx::mbarrier_try_wait_parity(barrier, parity)) {}
}

__device__ bool elect() {
    int chosen;
    asm volatile("{ .reg .pred one; elect.sync _|one, -1; selp.u32 %0, 1, 0, one; }" : "=r"(chosen));
    return chosen;
}

#define EIGHT(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])

__device__ void multiply(float (&d)[32], uint64_t a, uint64_t b, int keep) {
    asm volatile(
        "{ .reg .pred keep; setp.ne.b32 keep, %34, 0;\n\t"
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,"
        "%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31}, %32, %33, keep, 1, 1, 0, 0; }"
        : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24)
        : "l"(a), "l"(b), "r"(keep));
}

extern "C" __global__ void __cluster_dims__(2) __launch_bounds__(384, 1)
cluster_matmul(const __grid_constant__ CUtensorMap a, const __grid_constant__ CUtensorMap b,
               const __grid_constant__ CUtensorMap c, int tiles_m, int tiles_n, int steps) {
    extern __shared__ __align__(1024) unsigned char memory[];
    Shared &s = *reinterpret_cast<Shared *>(memory);
    cg::cluster_group cluster = cg::this_cluster();
    int rank = cluster.block_rank(), group = threadIdx.x / 128, warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 32;
    if (threadIdx.x == 0) {
        for (int i = 0; i < STAGES; i++) ptx::mbarrier_init(&s.full[i], 1), ptx::mbarrier_init(&s.empty[i], 2 * CONSUMER_WARPS);
        ptx::fence_mbarrier_init(ptx::sem_release, ptx::scope_cluster);
    }
    ptx::barrier_cluster_arrive(ptx::sem_relaxed);
    ptx::barrier_cluster_wait();

    unsigned turn = 0;
    if (group == 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (warp == 0 && elect())
#pragma unroll 1
            for (int tile = blockIdx.x; tile < tiles_m * tiles_n; tile += gridDim.x)
#pragma unroll 1
                for (int step = 0; step < steps; step++, turn++) {
                    int i = turn % STAGES;
                    wait(&s.empty[i], turn / STAGES % 2 ^ 1);
                    ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &s.full[i], 2 * (BM + BN) * BK);
                    int at_a[] = {step * BK, tile % tiles_m * BM}, at_b[] = {step * BK, tile / tiles_m * BN + rank * BN / 2};
                    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, s.a[i], &a, at_a, &s.full[i]);
                    ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, s.b[i] + rank * BN / 2 * BK, &b, at_b, &s.full[i], uint16_t(3));
                }
    } else {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
        auto release = [&](unsigned used) {
            if (lane < 2)
                ptx::mbarrier_arrive(ptx::sem_release, ptx::scope_cluster, ptx::space_cluster, cluster.map_shared_rank(&s.empty[used % STAGES], lane));
        };
        __half *staging = s.c + (group - 1) * 64 * BN;
        float d[32];
        if (group == 2) asm volatile("bar.arrive 1, 256;");
#pragma unroll 1
        for (int tile = blockIdx.x; tile < tiles_m * tiles_n; tile += gridDim.x) {
#pragma unroll 1
            for (int step = 0; step < steps; step++, turn++) {
                int i = turn % STAGES;
                wait(&s.full[i], turn / STAGES % 2);
                asm volatile("bar.sync %0, 256;" ::"r"(group));
                asm volatile("wgmma.fence.sync.aligned;");
                for (int k = 0; k < BK; k += 16)
                    multiply(d, descriptor(s.a[i] + (group - 1) * 64 * BK + k), descriptor(s.b[i] + k), step + k);
                asm volatile("wgmma.commit_group.sync.aligned;");
                asm volatile("bar.arrive %0, 256;" ::"r"(3 - group));
                asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
                if (step) release(turn - 1);
            }
            asm volatile("wgmma.wait_group.sync.aligned 0;" : EIGHT(0), EIGHT(8), EIGHT(16), EIGHT(24) :: "memory");
            release(turn - 1);

            ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
            asm volatile("bar.sync %0, 128;" ::"r"(2 + group) : "memory");
            for (int j = 0; j < BN / 16; j++) {
                uint32_t r[4];
                for (int t = 0; t < 4; t++) reinterpret_cast<__half2 &>(r[t]) = __floats2half2_rn(d[8 * j + 2 * t], d[8 * j + 2 * t + 1]);
                int row = 16 * warp + lane % 16, chunk = (2 * j + lane / 16) ^ row % 8;
                asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
                             ::"r"(address(staging + row * BN + chunk * 8)), "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3]) : "memory");
            }
            ptx::fence_proxy_async(ptx::space_shared);
            asm volatile("bar.sync %0, 128;" ::"r"(2 + group) : "memory");
            int at_c[] = {tile / tiles_m * BN, tile % tiles_m * BM + (group - 1) * 64};
            if (threadIdx.x % 128 == 0) ptx::cp_async_bulk_tensor(ptx::space_global, ptx::space_shared, &c, at_c, staging);
            ptx::cp_async_bulk_commit_group();
        }
        ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
    cluster.sync();
}
