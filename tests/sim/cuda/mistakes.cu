// Mistakes that people make, as nvcc compiles them. Each kernel is built twice: with its mistake, and mended.
#include <mma.h>

#define TWINS(name)                                                                                          \
    template <bool mended> __device__ void name(const float* x, float* y, unsigned* count);                  \
    extern "C" __global__ void name##_wrong(const float* x, float* y, unsigned* n) { name<false>(x, y, n); } \
    extern "C" __global__ void name##_right(const float* x, float* y, unsigned* n) { name<true>(x, y, n); }  \
    template <bool mended> __device__ void name(const float* x, float* y, unsigned* count)

TWINS(sum_is_unset_in_the_tail) {
    float sum;
    if constexpr (mended) sum = 0;
    if (threadIdx.x < 50) sum = x[threadIdx.x];
    for (int step = 16; step; step /= 2) sum += __shfl_xor_sync(~0u, sum, step);
    y[threadIdx.x] = sum;
}

TWINS(local_array_half_filled) {
    float window[8];
    for (unsigned i = 0; i < *count + (mended ? 8 : 4); ++i) window[i] = x[i];
    y[threadIdx.x] = window[threadIdx.x % 8];
}

struct __align__(16) Particle {
    double mass;
    short kind;
};

TWINS(field_left_out_of_a_padded_struct) {
    __shared__ Particle staged[64];
    if (mended || threadIdx.x != 9) staged[threadIdx.x].mass = x[threadIdx.x];
    staged[threadIdx.x].kind = 1;
    __syncthreads();
    Particle* out = reinterpret_cast<Particle*>(y);
    out[threadIdx.x] = staged[63 - threadIdx.x];
    __syncthreads();
    y[256 + threadIdx.x] = out[threadIdx.x ^ 1].mass * out[threadIdx.x ^ 1].kind;
}

TWINS(spare_load_is_kept) {
    __shared__ float cells[65];
    cells[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    float next = const_cast<volatile float*>(cells)[threadIdx.x + 1];
    y[threadIdx.x] = threadIdx.x < (mended ? 63 : 64) ? 2 * next : 0;
}

TWINS(shuffle_from_lanes_that_left) {
    unsigned lane = threadIdx.x % 32;
    if (lane >= 20) return;
    float value = x[threadIdx.x];
    for (int step = 16; step; step /= 2) {
        float other = __shfl_down_sync(0xfffff, value, step);
        if (!mended || lane + step < 20) value += other;
    }
    if (lane == 0) y[threadIdx.x] = value;
}

TWINS(scan_through_volatile_memory) {
    __shared__ float cells[64];
    volatile float* own = cells + threadIdx.x;
    *own = x[threadIdx.x];
    for (unsigned step = 1; step < 32; step *= 2) {
        if (mended) __syncwarp();
        float before = own[threadIdx.x % 32 >= step ? -int(step) : 0];
        if (mended) __syncwarp();
        *own = *own + before;
    }
    y[threadIdx.x] = *own;
}

TWINS(tile_read_straight_after_its_store) {
    using namespace nvcuda::wmma;
    __shared__ __align__(32) float tiles[2][256];
    float* tile = tiles[threadIdx.x / 32];
    fragment<accumulator, 16, 16, 16, float> sums;
    fill_fragment(sums, x[0]);
    store_matrix_sync(tile, sums, 16, mem_col_major);
    if (mended) __syncwarp();
    y[threadIdx.x] = tile[threadIdx.x];
}
