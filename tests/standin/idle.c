/* For timing the driver's callers: while it is idle, every call succeeds at once and does nothing. */
#include "forward.h"

static int succeed(const char *name, int count, const uint64_t *arguments) {
    if (!strcmp(name, "cuCtxGetDevice")) *(int *)arguments[0] = 0; /* pycuda asks for each array that it makes */
    return 0;
}

void standin_toggle_idle(void) {
    static int (*other)(const char *, int, const uint64_t *) = succeed;
    __typeof__(other) current = gpukit_forward;
    gpukit_forward = other;
    other = current;
}
