"""The ops as PyTorch's custom ops. Only this package, `gpukit.torch` and `gpukit.transformers` import PyTorch."""
