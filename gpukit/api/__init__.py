"""The ops as functions. docs/library.md is their reference.

Each takes NumPy, PyTorch, CuPy or pycuda arrays of any strides, and returns its first array's kind. All share:

    out       an array of the result's shape and type to write into, which must not overlap an input
    backend   for host arrays: "auto" (the GPU if there is one), "cuda" or "sim"
    variant   a kernel by name, in place of the default
    arch      a target such as "sm_90", in place of the GPU's
"""
