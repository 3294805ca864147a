// One warp multiplies with wmma in each shape and type. The layouts in memory differ from one product to the next.
#include <cuda_bf16.h>
#include <mma.h>
using namespace nvcuda::wmma;

constexpr int SIDE = 32;  // of every matrix in memory; a product takes a corner of it

// D = A B + 2 C, over a depth of SIDE.
template <int M, int N, int K, class Operand, class ALayout, class BLayout, class Sum, class Stored, class Result>
__device__ void multiply(const Stored *a, const Stored *b, const Sum *c, Result *d, layout_t layout) {
    fragment<matrix_a, M, N, K, Operand, ALayout> left;
    fragment<matrix_b, M, N, K, Operand, BLayout> right;
    fragment<accumulator, M, N, K, Sum> first;
    fragment<accumulator, M, N, K, Result> sum;
    load_matrix_sync(first, c, SIDE, layout);
    for (auto &element : first.x) element += element;
    for (int k = 0; k < SIDE; k += K) {
        load_matrix_sync(left, a + (std::is_same_v<ALayout, row_major> ? k : k * SIDE), SIDE);
        load_matrix_sync(right, b + (std::is_same_v<BLayout, col_major> ? k : k * SIDE), SIDE);
        if (k == 0) mma_sync(sum, left, right, first);
        else mma_sync(sum, left, right, sum);
    }
    store_matrix_sync(d, sum, layout == mem_row_major ? N : M, layout);
}

template <class T>
__device__ T *staged(const int *from) {
    __shared__ alignas(32) T matrices[3 * SIDE * SIDE];
    for (int at = threadIdx.x; at < 3 * SIDE * SIDE; at += 32) matrices[at] = T(from[at]);
    __syncwarp();
    return matrices;
}

// x holds A, B and C. Each result has 256 elements, but the last has 64.
extern "C" __global__ void wmma_products(const int *x, float *singles, half *halves, int *integers, double *doubles) {
    constexpr int B = SIDE * SIDE, C = 2 * B;
    const half *h = staged<half>(x);
    const __nv_bfloat16 *bf = staged<__nv_bfloat16>(x);
    const float *f = staged<float>(x);
    const signed char *s = staged<signed char>(x);
    const unsigned char *u = (const unsigned char *)s;
    extern __shared__ double d[];
    for (int at = threadIdx.x; at < 3 * B; at += 32) d[at] = x[at];
    __syncwarp();

    multiply<16, 16, 16, half, row_major, col_major>(h, h + B, f + C, singles, mem_row_major);
    multiply<8, 32, 16, half, col_major, row_major>(h, h + B, h + C, singles + 256, mem_col_major);
    multiply<32, 8, 16, __nv_bfloat16, row_major, row_major>(bf, bf + B, f + C, singles + 512, mem_row_major);
    multiply<16, 16, 8, precision::tf32, col_major, col_major>(f, f + B, f + C, singles + 768, mem_col_major);
    multiply<32, 8, 16, half, col_major, col_major>(h, h + B, h + C, halves, mem_row_major);
    multiply<16, 16, 16, half, row_major, row_major>(h, h + B, f + C, halves + 256, mem_col_major);
    multiply<16, 16, 16, signed char, row_major, col_major>(s, s + B, x + C, integers, mem_row_major);
    multiply<8, 32, 16, unsigned char, col_major, row_major>(u, u + B, x + C, integers + 256, mem_col_major);
    multiply<8, 8, 4, double, row_major, row_major>(d, d + B, d + C, doubles, mem_row_major);
}
