"""A call of each function on tensors, a way to see the custom ops that calls become, and a check of gradients."""

import contextlib

import gpukit

N = None  # in a shape, the size that changes between calls
_QKV = [((1, 2, 3, 16), "FLOAT16"), ((1, 1, N, 16), "FLOAT16"), ((1, 1, N, 8), "FLOAT16")]


def _packed_attention(q, k, v):
    offsets = (6 * (q.new_ones(4).cumsum(0).long() - 1)).clamp(max=q.shape[0])
    return gpukit.attention(q, k, v, cu_seqlens_q=offsets, cu_seqlens_kv=offsets, return_lse=True)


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
        _QKV,
    ),
    "attention with scores changed": (
        lambda q, k, v, bias, alibi, sinks: gpukit.attention(q, k, v, softcap=3, bias=bias, alibi=alibi, sinks=sinks),
        [*_QKV, ((3, N), "FLOAT32"), ((2,), "float32"), ((2,), "FLOAT32")],
    ),
    "packed attention": (_packed_attention, [((N, 2, 16), "FLOAT16")] * 3),
    "attention-backward": (
        lambda q, k, v, o, lse: gpukit.attention_backward(o, q, k, v, o, lse.abs() + 20, deterministic=True),
        [*[(shape, "float16") for shape, _ in _QKV], ((1, 2, 3, 8), "float16"), ((1, 2, 3), "float32")],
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


def leaves(torch, *shapes, dtype="float64"):
    generator = torch.Generator().manual_seed(0)
    return [torch.randn(shape, generator=generator).to(getattr(torch, dtype)).requires_grad_() for shape in shapes]


def results_and_gradients(torch, function, inputs):
    results = function(*inputs)
    results = results if isinstance(results, tuple) else (results,)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(each.shape, generator=generator).bfloat16().to(each) for each in results]
    return [*results, *torch.autograd.grad(results, inputs, weights)]


def check_gradients(torch, ours, theirs, inputs, tolerance=1e-12):
    """`theirs` runs in f64. The tolerance is relative to each result's largest finite element."""
    exact = results_and_gradients(torch, theirs, [each.detach().double().requires_grad_() for each in inputs])
    for got, wanted in zip(results_and_gradients(torch, ours, inputs), exact, strict=True):
        largest = max(wanted.abs().nan_to_num(posinf=0).flatten().tolist(), default=0)
        torch.testing.assert_close(got.double(), wanted, rtol=0, atol=tolerance * largest)
