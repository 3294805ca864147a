/* The native half of the stand-in driver: hands each call to driver.py, in this process.
 *
 * A host that is not Python gets an interpreter on its first call. Python's functions are looked up by name,
 * so that a C program needs only -lcuda, and a Python host does not load a second interpreter.
 */
#define _GNU_SOURCE
#include <cuda.h>
#include <cudaProfiler.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <wchar.h>

#define PYTHON(result, name, ...) ((result(*)(__VA_ARGS__))dlsym(RTLD_DEFAULT, #name))

int (*standin_handler)(const char *name, int count, const uint64_t *arguments); /* set by driver.py */
int standin_idle; /* while set, every call succeeds at once and does nothing: for timing its callers */

static void start_python(void) {
    if (PYTHON(int, Py_IsInitialized, void)) return;
    if (!dlopen(LIBPYTHON, RTLD_NOW | RTLD_GLOBAL)) {
        fprintf(stderr, "stand-in driver: %s\n", dlerror());
        abort();
    }
    PYTHON(void, Py_SetProgramName, const wchar_t *)(L"" EXECUTABLE); /* which finds the virtual environment */
    PYTHON(void, Py_InitializeEx, int)(0);
    PYTHON(void *, PyEval_SaveThread, void)();
}

static CUresult forward(const char *name, int count, const uint64_t *arguments) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (standin_idle) {
        if (!strcmp(name, "cuCtxGetDevice")) *(int *)arguments[0] = 0; /* pycuda asks for each array that it makes */
        return CUDA_SUCCESS;
    }
    pthread_once(&once, start_python);
    if (!PYTHON(int, Py_IsInitialized, void)()) return CUDA_ERROR_DEINITIALIZED;

    /* A destructor may call the driver while an exception is on its way up. */
    void *type, *value, *traceback;
    int gil = PYTHON(int, PyGILState_Ensure, void)();
    PYTHON(void, PyErr_Fetch, void **, void **, void **)(&type, &value, &traceback);
    if (!standin_handler && PYTHON(int, PyRun_SimpleString, const char *)(BOOTSTRAP)) abort();
    int status = standin_handler(name, count, arguments);
    PYTHON(void, PyErr_Restore, void *, void *, void *)(type, value, traceback);
    PYTHON(void, PyGILState_Release, int)(gil);
    return (CUresult)status;
}

#include "entry_points.inc"
