import numpy as np
from cuda.core import Device, LaunchConfig, LegacyPinnedMemoryResource, Program, launch

SOURCE = """extern "C" __global__ void fill(int *x, int value) {
    x[threadIdx.x] = value;
}"""
device = Device()
device.set_current()
stream = device.create_stream()
fill = Program(SOURCE, "c++").compile("cubin").get_kernel("fill")
x = device.allocate(8, stream=stream)
copy = LegacyPinnedMemoryResource().allocate(8)
launch(stream, LaunchConfig(grid=1, block=2), fill, x, np.int32(7))
x.copy_to(copy, stream=stream)
stream.sync()
print(np.from_dlpack(copy).view(np.int32).tolist())
launch(stream, LaunchConfig(grid=1, block=3), fill, x, np.int32(7))
