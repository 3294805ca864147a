import numpy as np
import pycuda.autoinit  # noqa: F401
from pycuda import driver
from pycuda.compiler import SourceModule

SOURCE = """__device__ double scale;
__global__ void stretch(char shift, double *x) {
    x[threadIdx.x + shift] *= scale;
}"""
module = SourceModule(SOURCE, cache_dir=False)
driver.memcpy_htod(module.get_global("scale")[0], np.float64([3]))
x = np.arange(4.0)
module.get_function("stretch")(np.int8(1), driver.InOut(x), block=(3, 1, 1))
print(x.tolist())
module.get_function("stretch")(np.int8(2), driver.InOut(x), block=(3, 1, 1))
