// Each block turns a map of one matrix into a map of a narrower one, as a grouped GEMM does, and loads a box by it.
#include <cuda.h>
#include <cuda/ptx>
namespace ptx = cuda::ptx;

constexpr int ROWS = 4, COLUMNS = 16;

extern "C" __global__ void __launch_bounds__(256)
    retarget(const __grid_constant__ CUtensorMap model, const int *other, CUtensorMap *maps, int *dst) {
    __shared__ alignas(128) CUtensorMap edited;
    __shared__ alignas(128) int box[ROWS * COLUMNS];
    __shared__ uint64_t full;
    CUtensorMap *map = maps + blockIdx.x;
    // With no least number of blocks in the launch bounds, ptxas may ignore this.
    if (threadIdx.x >= 128) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 24;");
        return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    if (threadIdx.x >= 32) return;

    if (threadIdx.x == 0) {
        int width = 4 * (blockIdx.x + 1);
        edited = model;
        ptx::tensormap_replace_global_address(ptx::space_shared, &edited, other);
        ptx::tensormap_replace_global_dim(ptx::space_shared, &edited, ptx::n32_t<0>(), width);
        ptx::tensormap_replace_global_stride(ptx::space_shared, &edited, ptx::n32_t<0>(), width * sizeof(int));
        ptx::mbarrier_init(&full, 1);
    }
    __syncwarp();
    ptx::tensormap_cp_fenceproxy(ptx::sem_release, ptx::scope_gpu, map, &edited, ptx::n32_t<128>());
    if (threadIdx.x == 0) {
        int corner[] = {0, 1};
        ptx::fence_proxy_tensormap_generic(ptx::sem_acquire, ptx::scope_gpu, map, ptx::n32_t<128>());
        ptx::fence_proxy_async(ptx::space_shared);
        ptx::mbarrier_arrive_expect_tx(ptx::sem_release, ptx::scope_cta, ptx::space_shared, &full, sizeof box);
        ptx::cp_async_bulk_tensor(ptx::space_cluster, ptx::space_global, box, map, corner, &full);
    }
    while (!ptx::mbarrier_try_wait_parity(&full, 0)) {}
    for (int at = threadIdx.x; at < ROWS * COLUMNS; at += 32) dst[blockIdx.x * ROWS * COLUMNS + at] = box[at];
}
