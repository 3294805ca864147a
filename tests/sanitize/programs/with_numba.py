import numpy as np
from numba import cuda, float32


@cuda.jit
def reverse(x, waits):
    tile = cuda.shared.array(64, float32)
    at = cuda.threadIdx.x
    tile[at] = x[at]  # the write
    if waits:
        cuda.syncthreads()
    x[at] = tile[63 - at]  # the read


x = np.arange(64, dtype=np.float32)
reverse[1, 64](x, True)
print(x[:2].tolist())
reverse[1, 64](x, False)
