// Linked into small.cu with -rdc.
extern "C" int printf(const char *, ...);

__device__ int extra = 1;

__device__ int step() {
    printf("stepping\n");
    return STEP + extra++;
}
