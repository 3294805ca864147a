/* libcuda: hands each call to the driver in Python, in this process.
 *
 * A host that is not Python gets an interpreter on its first call. Python's functions are looked up by name,
 * so that a C program needs only -lcuda, and a Python host does not load a second interpreter.
 */
#define _GNU_SOURCE
#define __CUDA_API_VERSION_INTERNAL /* the header then declares each call's older versions too */
#include <cuda.h>
#include <dlfcn.h>
#include <fenv.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <wchar.h>

#include "forward.h"
#include "python.inc"

#define PYTHON(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

int (*gpukit_handler)(const char *name, int count, const uint64_t *arguments); /* BOOTSTRAP sets it */

static void give_up(const char *need, const char *cause) {
    fprintf(stderr, "gpukit: error: the simulated GPU needs %s: %s\n", need, cause);
    _Exit(2);
}

static void start_python(void) {
    if (PYTHON(int, Py_IsInitialized, void)) return;
    if (!dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL)) give_up("a Python built with --enable-shared", dlerror());
    PYTHON(void, Py_SetProgramName, const wchar_t *)(L"" EXECUTABLE); /* which finds the virtual environment */
    PYTHON(void, Py_InitializeEx, int)(0);
    PYTHON(void *, PyEval_SaveThread, void)();
}

static int call_python(const char *name, int count, const uint64_t *arguments) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_python);
    /* Destructors run after Python has ended, and some abort if a call fails. */
    if (!PYTHON(int, Py_IsInitialized, void)()) return CUDA_SUCCESS;

    /* A host built with -ffast-math flushes subnormals, and the simulator must not. */
    fenv_t host;
    fegetenv(&host);
    fesetenv(FE_DFL_ENV);

    /* A destructor may call the driver while an exception is on its way up. */
    void *type, *value, *traceback;
    int gil = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(void, PyErr_Fetch, void **, void **, void **)(&type, &value, &traceback);
    if (!gpukit_handler && PYTHON(int, PyRun_SimpleString, const char *)(BOOTSTRAP))
        give_up("a Python that can import gpukit", "install gpukit where the program runs");
    int status = gpukit_handler(name, count, arguments);
    PYTHON(void, PyErr_Restore, void *, void *, void *)(type, value, traceback);
    PYTHON(void, PyGILState_Release, int)(gil);

    fesetenv(&host);
    return status;
}

int (*gpukit_forward)(const char *, int, const uint64_t *) = call_python;

/* NVIDIA's own libraries ask for private interfaces here. There are none, and the report names who asked. */
CUresult cuGetExportTable(const void **table, const CUuuid *identifier) {
    Dl_info caller = {.dli_fname = ""};
    dladdr(__builtin_return_address(0), &caller);
    *table = NULL;
    return gpukit_forward("cuGetExportTable", 1, (uint64_t[]){WORD(caller.dli_fname)});
}

CUresult cuGetProcAddress_v2(const char *name, void **found, int release, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result);

CUresult cuGetProcAddress(const char *name, void **found, int release, cuuint64_t flags) {
    return cuGetProcAddress_v2(name, found, release, flags, NULL);
}

#include "libcuda.inc"

/* Each version of each call, and the CUDA release that brought it. A call's oldest comes first. */
static const struct {
    const char *name;
    int release;
    void *address;
} versions[] = {
#include "versions.inc"
};

CUresult cuGetProcAddress_v2(const char *name, void **found, int release, cuuint64_t flags,
                             CUdriverProcAddressQueryResult *result) {
    *found = NULL;
    for (size_t i = 0; i < sizeof versions / sizeof *versions; i++)
        if (versions[i].release <= release && !strcmp(versions[i].name, name)) *found = versions[i].address;
    if (result) *result = *found ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return CUDA_SUCCESS;
}
