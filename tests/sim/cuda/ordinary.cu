// Ordinary CUDA, written with no thought for the simulator. test_nvcc.py runs each kernel.
#include <cassert>
#include <cstdio>

#define KERNEL extern "C" __global__ void

static __device__ int global_index() { return blockIdx.x * blockDim.x + threadIdx.x; }

__constant__ float weights[3][3] = {{1, 2, 1}, {2, -12, 2}, {1, 2, 1}};

KERNEL stencil(const float* __restrict__ x, float* __restrict__ y, int rows, int cols) {
    __shared__ float halo[10][18];
    for (int i = threadIdx.y * 16 + threadIdx.x; i < 180; i += 128) {
        int r = blockIdx.y * 8 + i / 18 - 1, c = blockIdx.x * 16 + i % 18 - 1;
        halo[i / 18][i % 18] = r >= 0 && r < rows && c >= 0 && c < cols ? x[r * cols + c] : 0.0f;
    }
    __syncthreads();
    int r = blockIdx.y * 8 + threadIdx.y, c = blockIdx.x * 16 + threadIdx.x;
    if (r >= rows || c >= cols) return;
    float sum = 0;
    for (int i = 0; i < 3; ++i)
        for (int j = 0; j < 3; ++j) sum += weights[i][j] * halo[threadIdx.y + i][threadIdx.x + j];
    y[r * cols + c] = sum;
}

KERNEL bitonic_sort(int* keys) {
    extern __shared__ int held[];
    unsigned t = threadIdx.x;
    held[t] = keys[global_index()];
    __syncthreads();
    for (unsigned run = 2; run <= blockDim.x; run *= 2)
        for (unsigned step = run / 2; step; step /= 2) {
            unsigned other = t ^ step;
            if (other > t && (held[t] > held[other]) == !(t & run)) {
                int kept = held[t];
                held[t] = held[other];
                held[other] = kept;
            }
            __syncthreads();
        }
    keys[global_index()] = held[t];
}

// Each block waits for the total of the one before it.
KERNEL chained_scan(const int* x, int* y, int* totals, volatile int* ready) {
    __shared__ int warp_sums[4], before;
    int lane = threadIdx.x % warpSize, warp = threadIdx.x / warpSize, sum = x[global_index()];
    for (int step = 1; step < 32; step *= 2) {
        int below = __shfl_up_sync(~0u, sum, step);
        if (lane >= step) sum += below;
    }
    if (lane == 31) warp_sums[warp] = sum;
    __syncthreads();
    for (int w = 0; w < warp; ++w) sum += warp_sums[w];
    if (threadIdx.x == blockDim.x - 1) {
        before = 0;
        if (blockIdx.x) {
            while (!ready[blockIdx.x - 1]) {}
            __threadfence();
            before = totals[blockIdx.x - 1];
        }
        totals[blockIdx.x] = before + sum;
        __threadfence();
        ready[blockIdx.x] = 1;
    }
    __syncthreads();
    y[global_index()] = before + sum;
}

KERNEL sparse_product(const int* starts, const short* columns, const double* values, const double* x, double* y,
                      int rows) {
    int row = global_index() / 8, part = threadIdx.x % 8;
    unsigned present = __ballot_sync(~0u, row < rows);
    if (row >= rows) return;
    double sum = 0;
    for (int at = starts[row] + part; at < starts[row + 1]; at += 8) sum += values[at] * __ldg(x + columns[at]);
    for (int step = 4; step; step /= 2) sum += __shfl_down_sync(present, sum, step, 8);
    if (!part) y[row] = sum;
}

KERNEL single_math(const float* x, float* y) {
    float v = x[global_index()], size = fabsf(v), *out = y + 10 * global_index();
    out[0] = expf(v);
    out[1] = sinf(v);
    out[2] = powf(size, 1.7f);
    out[3] = logf(size);
    out[4] = tanhf(v);
    out[5] = atan2f(v, 0.5f);
    out[6] = erff(v);
    out[7] = fmodf(v, 0.7f);
    out[8] = cbrtf(v);
    out[9] = roundf(v);
}

KERNEL double_math(const double* x, double* y) {
    double v = x[global_index()], size = fabs(v), *out = y + 6 * global_index();
    out[0] = exp(v);
    out[1] = cos(v);
    out[2] = pow(size, 1.7);
    out[3] = log1p(size);
    out[4] = atan(v);
    out[5] = rsqrt(size);
}

struct Interval {
    float ends[2];
    char tag;
    double weight;
};

__device__ __noinline__ float end_of(Interval interval, int which) { return interval.ends[which]; }

__device__ __noinline__ Interval widened(Interval interval, float by, int* calls) {
    ++*calls;
    if (by < 0) return interval;
    return {{end_of(interval, 0) - by, end_of(interval, 1) + by}, char(interval.tag - 3), interval.weight * 2};
}

KERNEL calls(const float* x, double* y, Interval start) {
    int i = global_index(), count = 0;
    Interval grown = widened(start, x[i], &count);
    if (i % 3 == 0) grown = widened(grown, 1.0f, &count);
    y[i] = end_of(grown, i % 2) * grown.weight + grown.tag + 100 * count + start.ends[i % 2];
}

KERNEL local_median(const unsigned char* x, unsigned char* y, int width) {
    unsigned char sorted[15];
    for (int n = 0; n < width; ++n) {
        unsigned char next = x[global_index() + n];
        int at = n;
        for (; at > 0 && sorted[at - 1] > next; --at) sorted[at] = sorted[at - 1];
        sorted[at] = next;
    }
    y[global_index()] = sorted[width / 2];
}

__device__ int squares[4] = {0, 1, 4, 9};
__constant__ int cubes[4] = {0, 1, 8, 27};
__device__ const int* tables[2] = {squares, squares + 2};
__device__ const char* greeting = "hello";

__device__ __noinline__ int sum_of_two(const int* pair) { return pair[0] + pair[1]; }

KERNEL generic_pointers(const int* x, int* y) {
    __shared__ int staged[65];
    int t = threadIdx.x, mine[2] = {t, 1000};
    for (int i = t; i < 65; i += blockDim.x) staged[i] = -x[i];
    __syncthreads();
    const int* choices[5] = {x + t, staged + t, mine, cubes + 2, tables[t % 2]};
    const int* chosen = choices[t % 5];
    y[t] = sum_of_two(chosen) + 10000 * __isShared(chosen) + greeting[t % 5];
}

__device__ unsigned tally[8];

KERNEL count_remainders(const int* x) { atomicAdd(&tally[x[global_index()] & 7], 1); }

KERNEL read_tally(unsigned* y) { y[threadIdx.x] = tally[threadIdx.x]; }

__device__ unsigned blocks_done;

KERNEL last_block_sums(const long long* x, long long* partial, long long* total) {
    __shared__ long long sums[64];
    __shared__ bool is_last;
    sums[threadIdx.x] = x[global_index()];
    for (int step = 32; step; step /= 2) {
        __syncthreads();
        if (threadIdx.x < step) sums[threadIdx.x] += sums[threadIdx.x + step];
    }
    if (threadIdx.x == 0) {
        partial[blockIdx.x] = sums[0];
        __threadfence();
        is_last = atomicInc(&blocks_done, gridDim.x) == gridDim.x - 1;
        __threadfence();
    }
    __syncthreads();
    if (is_last && threadIdx.x < gridDim.x) atomicAdd((unsigned long long*)total, partial[threadIdx.x]);
}

KERNEL hash_insert(const int* keys, int* table, int slots) {
    int key = keys[global_index()];
    for (unsigned at = key * 2654435761u % slots;; at = (at + 1) % slots) {
        int found = atomicCAS(table + at, -1, key);
        if (found == -1 || found == key) return;
    }
}

KERNEL interpreter(const unsigned char* program, int length, unsigned* y) {
    unsigned value = global_index();
    for (int at = 0; at < length; ++at) switch (program[(at + global_index()) % length]) {
        case 0: value += 77; break;
        case 1: value *= 2891336453u; break;
        case 2: value ^= value >> 7; break;
        case 3: value = __brev(value); break;
        case 4: value = __funnelshift_l(value, value, 5); break;
        case 5: value /= 3; break;
        case 6: value = __byte_perm(value, 0, 0x0123); break;
        default: value = ~value;
    }
    y[global_index()] = value;
}

KERNEL checked_copy(const int* x, int* y) {
    int value = x[global_index()];
    if (value == 3) printf("thread %d has %d\n", threadIdx.x, value);
    assert(value >= 0);  // asserts
    y[global_index()] = value;
}

KERNEL racy_reverse(int* x) {
    __shared__ int staged[64];
    staged[threadIdx.x] = x[threadIdx.x];  // writes
    x[threadIdx.x] = staged[63 - threadIdx.x];  // reads
}
