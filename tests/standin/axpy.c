/* y = 2x + y through the driver API, from PTX text. Prints y. */
#include <cuda.h>
#include <stdio.h>

#define CHECK(call)                                       \
    do {                                                  \
        const char *name;                                 \
        CUresult status = call;                           \
        if (status) {                                     \
            cuGetErrorName(status, &name);                \
            fprintf(stderr, "%s: %s\n", #call, name);     \
            return 1;                                     \
        }                                                 \
    } while (0)

int main(void) {
    static char ptx[1 << 16];
    if (!fread(ptx, 1, sizeof ptx - 1, stdin)) return 2;

    float alpha = 2, x[] = {1, 2, 3}, y[] = {10, 20, 30};
    int n = 3;
    CUdevice device;
    CUcontext context;
    CUmodule module;
    CUfunction kernel;
    CUdeviceptr device_x, device_y;
    void *arguments[] = {&alpha, &device_x, &device_y, &n};

    CHECK(cuInit(0));
    CHECK(cuDeviceGet(&device, 0));
    CHECK(cuDevicePrimaryCtxRetain(&context, device));
    CHECK(cuCtxSetCurrent(context));
    CHECK(cuModuleLoadData(&module, ptx));
    CHECK(cuModuleGetFunction(&kernel, module, "axpy"));
    CHECK(cuMemAlloc(&device_x, sizeof x));
    CHECK(cuMemAlloc(&device_y, sizeof y));
    CHECK(cuMemcpyHtoD(device_x, x, sizeof x));
    CHECK(cuMemcpyHtoD(device_y, y, sizeof y));
    CHECK(cuLaunchKernel(kernel, 1, 1, 1, 32, 1, 1, 0, NULL, arguments, NULL));
    CHECK(cuMemcpyDtoH(y, device_y, sizeof y));
    CHECK(cuMemFree(device_x));
    CHECK(cuMemFree(device_y));
    CHECK(cuModuleUnload(module));
    CHECK(cuDevicePrimaryCtxRelease(device));
    printf("%g %g %g\n", y[0], y[1], y[2]);
    return 0;
}
