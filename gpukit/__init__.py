"""gpukit: generate, compile, launch and verify PTX kernels, with or without a GPU.

The public surface is the command line, the names below, `gpukit.kernel`, `gpukit.torch` and `gpukit.transformers`.
Every other module is internal.
"""

import importlib
from typing import TYPE_CHECKING

from gpukit.errors import (
    BuildError,
    DeviceError,
    GpukitError,
    InputError,
    MissingError,
    SimulatorWarning,
    TooLargeError,
    UnsupportedError,
)

__all__ = [
    "BuildError",
    "DeviceError",
    "GpukitError",
    "InputError",
    "MissingError",
    "SimulatorWarning",
    "TooLargeError",
    "UnsupportedError",
    "attention",
    "attention_backward",
    "contract",
    "conv2d",
    "einsum",
    "ger",
    "matmul",
    "permute",
    "softmax",
    "transpose",
]

_MODULES = {
    "attention": "gpukit.api.attention",
    "attention_backward": "gpukit.api.attention_backward",
    **dict.fromkeys(("ger", "permute", "softmax", "transpose"), "gpukit.api.basic"),
    **dict.fromkeys(("contract", "conv2d", "einsum", "matmul"), "gpukit.api.contractions"),
}

if TYPE_CHECKING:
    from gpukit.api.attention import attention
    from gpukit.api.attention_backward import attention_backward
    from gpukit.api.basic import ger, permute, softmax, transpose
    from gpukit.api.contractions import contract, conv2d, einsum, matmul
else:

    def __getattr__(name: str) -> object:
        """The functions bring in NumPy and every op, so they are imported at first use."""
        if name not in _MODULES:
            raise AttributeError(f"module 'gpukit' has no attribute '{name}'")
        globals()[name] = function = getattr(importlib.import_module(_MODULES[name]), name)
        return function

    def __dir__() -> list[str]:
        return __all__
