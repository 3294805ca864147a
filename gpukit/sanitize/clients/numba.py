"""numba-cuda links a cubin that has no PTX."""

from typing import Any


def adapt(codegen: Any) -> None:
    from cuda.core import ObjectCode

    def get_ptx(library: Any, cc: Any = None) -> Any:
        return ObjectCode.from_ptx((library.get_lto_ptx(cc) if library._lto else library.get_asm_str(cc)).encode())

    codegen.CUDACodeLibrary.get_cubin = get_ptx
    codegen.config.CUDA_ENABLE_LINEINFO = True
