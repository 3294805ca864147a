"""A call of each function on tensors, and a way to see the custom ops that calls become."""

import contextlib

import gpukit

N = None  # in a shape, the size that changes between calls

# The call, and each argument's shape with its type. A type in capitals can have a gradient in that call.
_CALLS = {
    "transpose": (gpukit.transpose, [((N, 3), "FLOAT32")]),
    "batched-transpose": (gpukit.transpose, [((2, N, 3), "BFLOAT16")]),
    "permute": (lambda x: gpukit.permute(x, [-1, 0, 1]), [((2, N, 3), "FLOAT32")]),
    "ger": (lambda x, y, a: gpukit.ger(2, x, y, a), [((N,), "float32"), ((3,), "float32"), ((N, 3), "float32")]),
    "softmax": (
        lambda x, mask: gpukit.softmax(x, mask=mask, scale=0.5, causal=True, out_dtype="f32"),
        [((3, N), "FLOAT16"), ((N,), "bool")],
    ),
    "attention": (
        lambda q, k, v: gpukit.attention(q, k, v, causal=True, window=4, kv_len=[7], return_lse=True),
        [((1, 2, 3, 16), "float16"), ((1, 1, N, 16), "float16"), ((1, 1, N, 16), "float16")],
    ),
    "matmul": (
        lambda a, b, c, bias: gpukit.matmul(a, b, c=c, beta=2, trans_b=True, bias=bias, activation="silu"),
        [((2, N, 3), "FLOAT32"), ((4, 3), "FLOAT32"), ((N, 1), "FLOAT32"), ((4,), "FLOAT32")],
    ),
    "scaled matmul": (
        lambda a, b, scale: gpukit.matmul(a, b, scale_b=scale),
        [((N,), "int8"), ((N, 3), "int8"), ((3,), "float32")],
    ),
    "contract": (
        lambda a, b: gpukit.contract(
            "y[n,i] = a[n,i+r] * b[r]", a, b, sizes={"i": 2}, semiring="max-plus", return_indices=True
        ),
        [((N, 4), "int16"), ((3,), "int16")],
    ),
    "einsum": (lambda a, b: gpukit.einsum("...i,...i", a, b), [((N, 1, 3), "float16"), ((1, 2, 3), "float32")]),
    "conv2d": (
        lambda x, w: gpukit.conv2d(x, w, stride=(2, 1), padding=[0, 1, 2, 3], dilation=2),
        [((1, N, 4, 2), "float32"), ((3, 2, 2, 4), "float32")],
    ),
}
CALLS = {name: call for name, (call, _arguments) in _CALLS.items()}


def arguments_of(name, size=11, with_gradients=False, device="cpu"):
    import torch

    generator = torch.Generator().manual_seed(size)
    tensors = []
    for shape, dtype in _CALLS[name][1]:
        values = 2 * torch.randn([extent or size for extent in shape], generator=generator)
        tensor = (values > 0 if dtype == "bool" else values).to(device, getattr(torch, dtype.lower()))
        tensors.append(tensor.requires_grad_(with_gradients and dtype.isupper()))
    return tensors


@contextlib.contextmanager
def recorded_ops():
    """Yields a list that gets each call of one of gpukit's custom ops, with its positional and keyword arguments."""
    from torch.utils._python_dispatch import TorchDispatchMode

    calls = []

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, positional=(), keywords=None):
            if op.namespace == "gpukit":
                calls.append((op, positional, keywords))
            return op(*positional, **keywords)

    with Recorder():
        yield calls
