// Each block stages its rows in shared memory, and merges them into the totals by bulk reductions.
#include <cuda/ptx>
#include <cuda_fp16.h>
namespace ptx = cuda::ptx;

constexpr int THREADS = 64;

extern "C" __global__ void bulk_reduce(const int *src, float *sums, __half *half_sums, int *least, unsigned *parity) {
    __shared__ alignas(16) float singles[THREADS];
    __shared__ alignas(16) __half halves[THREADS];
    __shared__ alignas(16) int words[THREADS];
    int value = src[blockIdx.x * THREADS + threadIdx.x];
    singles[threadIdx.x] = value * 0.25f;
    halves[threadIdx.x] = __int2half_rn(value / 8);
    words[threadIdx.x] = value;
    ptx::fence_proxy_async(ptx::space_shared);
    __syncthreads();
    if (threadIdx.x == 0) {
        auto to = ptx::space_global;
        auto from = ptx::space_shared;
        ptx::cp_reduce_async_bulk(to, from, ptx::op_add, sums, singles, sizeof singles);
        ptx::cp_reduce_async_bulk(to, from, ptx::op_add, half_sums, halves, sizeof halves);
        ptx::cp_reduce_async_bulk(to, from, ptx::op_min, least, words, sizeof words);
        ptx::cp_reduce_async_bulk(to, from, ptx::op_xor_op, parity, (unsigned *)words, sizeof words);
        ptx::cp_async_bulk_commit_group();
        ptx::cp_async_bulk_wait_group_read(ptx::n32_t<0>());
    }
}
