"""gpukit: generate, compile, launch and verify PTX kernels, with or without a GPU.

The command line is the public surface. The modules below this one are internal.
"""
