"""cuBLAS, cuDNN and einsum for sums of products, and Triton and torch.compile for the min and max semirings."""

import importlib.util
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from gpukit.bench.peers.libraries import CUPY, TORCH, Peer, PeerCall, Tensors, compiled
from gpukit.dtypes import BF16, F16, F32, FP8S, I32
from gpukit.errors import UnsupportedError
from gpukit.ops.contract.problems.common import Contracting
from gpukit.ops.contract.problems.conv2d import Conv2d
from gpukit.ops.contract.problems.einsum import Contract
from gpukit.ops.contract.problems.fused import FusedContracting
from gpukit.ops.contract.problems.matmul import Matmul


def _check_plain(problem: Contracting, tensors: Tensors) -> None:
    """Declines all but a sum of products in one float type."""
    if getattr(problem, "semiring", "sum-prod") != "sum-prod":
        raise UnsupportedError("it has only sums of products")
    if "scale_a" in tensors or "scale_b" in tensors or problem.dtype in FP8S:
        raise UnsupportedError("it takes scales only with fp8, and fp8 only in PyTorch")
    if not problem.dtype.is_float or len({tensor.dtype for tensor in tensors.values()}) > 1:
        raise UnsupportedError("it takes one float type throughout")


def _factors(problem: Matmul, tensors: Tensors) -> list[Any]:
    """a and b, transposed as the problem asks."""
    _check_plain(problem, tensors)
    flipped = {"a": problem.trans_a, "b": problem.trans_b}
    return [tensors[name].swapaxes(-1, -2) if flipped[name] else tensors[name] for name in "ab"]


def _torch_activation(torch: Any, problem: FusedContracting) -> Callable[[Any], Any]:
    functional = torch.nn.functional
    activations = {
        None: lambda y: y,
        "relu": functional.relu,
        "gelu": functional.gelu,
        "gelu-tanh": partial(functional.gelu, approximate="tanh"),
        "silu": functional.silu,
    }
    activation: Callable[[Any], Any] = activations[problem.activation]
    return activation


def _quantised(torch: Any, problem: Matmul, tensors: Tensors) -> PeerCall:
    """cuBLASLt's int8 and fp8 products. Operands are laid out for it once, as a model's weights would be."""
    if (problem.alpha, problem.beta) != (1, 0) or tensors["y"].ndim != 2 or tensors["b"].element_size() != 1:
        raise UnsupportedError("it takes two 8-bit matrices, with no alpha or beta")
    scales = [tensors.get(f"scale_{name}") for name in "ab"]
    a = tensors["a"].T if problem.trans_a else tensors["a"]
    b = tensors["b"].T if problem.trans_b else tensors["b"]
    a = a.contiguous()
    b = b.T.contiguous().T
    activation = _torch_activation(torch, problem)
    if problem.dtype not in FP8S:
        if {a.dtype, b.dtype} != {torch.int8} or tensors["y"].dtype != torch.int32 or problem.bias:
            raise UnsupportedError("it multiplies i8 only into i32, with no scale or bias")
        return lambda: {"y": activation(torch._int_mm(a, b))}

    def laid_out(scale: Any, is_transposed: bool) -> Any:
        if scale is None:
            return torch.ones((), device=a.device)
        scale = scale.T if is_transposed else scale
        return scale.T.contiguous().T if min(scale.shape) > 1 else scale.contiguous()

    scale_a, scale_b = map(laid_out, scales, (problem.trans_a, problem.trans_b))
    bias = tensors.get("bias")
    return lambda: {"y": activation(torch._scaled_mm(a, b, scale_a, scale_b, bias, out_dtype=tensors["y"].dtype))}


def _cublas(torch: Any, problem: Matmul, tensors: Tensors) -> PeerCall:
    if problem.dtype.size == 1:
        return _quantised(torch, problem, tensors)
    a, b = _factors(problem, tensors)
    alpha = problem.alpha
    beta = problem.beta
    TORCH.allow_tf32(problem.precision == "tf32")
    activation = _torch_activation(torch, problem)
    bias = tensors.get("bias")
    if (alpha, beta) == (1, 0) and bias is None:
        return lambda: {"y": activation(a @ b)}
    addmm = torch.addmm if a.ndim == 2 else torch.baddbmm
    if bias is not None and not beta:  # as nn.Linear does it, so that cuBLASLt adds the bias
        return lambda: {"y": activation(addmm(bias, a, b, alpha=alpha))}
    c = tensors.get("c", tensors["y"])  # not read if beta is 0

    def work() -> Tensors:
        y = addmm(c, a, b, alpha=alpha, beta=beta)
        return {"y": activation(y if bias is None else y + bias)}

    return work


def _cupy_matmul(cupy: Any, problem: Matmul, tensors: Tensors) -> PeerCall:
    a, b = _factors(problem, tensors)
    alpha = problem.alpha
    beta = problem.beta
    if problem.activation:
        raise UnsupportedError("it has no activations")

    def work() -> Tensors:
        y = a @ b if alpha == 1 else alpha * (a @ b)
        y = y + tensors["bias"] if problem.bias else y
        return {"y": y + beta * tensors["c"] if beta else y}

    return work


def _cudnn(torch: Any, problem: Conv2d, tensors: Tensors) -> PeerCall:
    """Channels stay last, as cuDNN likes them. Weights are laid out for it once, as a model's would be."""
    _check_plain(problem, tensors)
    TORCH.allow_tf32(problem.precision == "tf32")
    torch.backends.cudnn.benchmark = True
    x = tensors["x"].permute(0, 3, 1, 2)
    w = tensors["w"].permute(3, 2, 0, 1)
    w = w.contiguous(memory_format=torch.channels_last)
    stride, dilation = ((pair[0], pair[-1]) for pair in (problem.stride, problem.dilation))
    top, bottom = problem.sides(0)
    left, right = problem.sides(1)
    is_even = (top, left) == (bottom, right)
    padding = (top, left) if is_even else 0
    activation = _torch_activation(torch, problem)

    def work() -> Tensors:
        # cuDNN pads both sides alike, so PyTorch's users pay for a padded copy.
        images = x if is_even else torch.nn.functional.pad(x, (left, right, top, bottom))
        y = torch.nn.functional.conv2d(images, w, tensors.get("bias"), stride, padding, dilation, problem.groups)
        return {"y": activation(y).permute(0, 2, 3, 1)}

    return work


def _einsum(library: Any, problem: Contract, tensors: Tensors) -> PeerCall:
    """The result is left in whatever order of axes einsum finds fastest."""
    _check_plain(problem, tensors)
    if "[" in problem.spec:
        raise UnsupportedError("einsum has no index form")
    spec = problem.spec
    a = tensors["a"]
    b = tensors["b"]
    c = tensors.get("c")
    return lambda: {"y": library.einsum(spec, a, b) if c is None else c + library.einsum(spec, a, b)}


def _torch_einsum(torch: Any, problem: Contract, tensors: Tensors) -> PeerCall:
    TORCH.allow_tf32(problem.precision == "tf32")
    return _einsum(torch, problem, tensors)


def tropical_constants(problem: Contract) -> dict[str, float]:
    """The semiring, as the Triton kernel's constants."""
    contraction = problem.contraction()
    semiring = contraction.semiring
    if not semiring.beats:
        raise UnsupportedError("it has only the min and max semirings")
    zero = semiring.zero_of(contraction.working)
    return {"LOWEST": semiring.beats is operator.lt, "ADDS": semiring.times is operator.add, "ZERO": zero}


def _matrices(problem: Contract, tensors: Tensors) -> list[Any]:
    """a as [m, k], and b as [k, n]."""
    loops = problem.loops()
    if "c" in tensors or (len(loops.output), len(loops.contracted)) != (2, 1):
        raise UnsupportedError("it has only the plain product of two matrices")
    if problem.dtype not in (F16, BF16, F32, I32) or len({tensors[name].dtype for name in "aby"}) > 1:
        raise UnsupportedError("it takes one of f16, bf16, f32 and i32 throughout")
    if max(layout.count for layout in problem.layouts().values()) >= 2**31:
        raise UnsupportedError("its offsets have 32 bits")
    row, column = loops.output
    (depth,) = loops.contracted
    matrices = []
    for name, wanted in (("a", [row, depth]), ("b", [depth, column])):
        axes = [index.alone for index in loops.indices[name]]
        if axes not in (wanted, wanted[::-1]):
            raise UnsupportedError("it takes its rows from a and its columns from b")
        matrices.append(tensors[name] if axes == wanted else tensors[name].T)
    return matrices


def _broadcast(torch: Any, problem: Contract, tensors: Tensors) -> PeerCall:
    """A reduction of all the terms, which only torch.compile can run without storing them."""
    constants = tropical_constants(problem)
    a, b = _matrices(problem, tensors)
    if not problem.dtype.is_float:
        raise UnsupportedError("it has no infinity for integers")
    times = torch.add if constants["ADDS"] else torch.minimum
    best_of = torch.min if constants["LOWEST"] else torch.max

    def work() -> Tensors:
        best, indices = best_of(times(a.float()[:, :, None], b.float()), dim=1)
        outputs = {"y": best.to(a.dtype), "indices": torch.where(best == constants["ZERO"], -1, indices).int()}
        return {name: output for name, output in outputs.items() if name in tensors}

    return work


def _einsum_or_broadcast(torch: Any, problem: Contract, tensors: Tensors) -> PeerCall:
    prepare = _broadcast if problem.contraction().semiring.beats else _torch_einsum
    return prepare(torch, problem, tensors)


def _triton(torch: Any, problem: Contract, tensors: Tensors) -> PeerCall:
    constants = tropical_constants(problem)
    if problem.return_indices:
        raise UnsupportedError("it gives no indices")
    a, b = _matrices(problem, tensors)
    y = tensors["y"]
    if not importlib.util.find_spec("triton"):
        raise UnsupportedError("Triton is not installed")
    from gpukit.bench.peers import tropical

    def work() -> Tensors:
        tropical.launch(a, b, y, **constants)
        return {"y": y}

    return work


MATMUL = (
    Peer("cublas", TORCH, _cublas, "torch"),
    Peer("compile", TORCH, compiled(_cublas), "compile"),
    Peer("cupy", CUPY, _cupy_matmul, "cupy"),
)
CONV2D = (Peer("cudnn", TORCH, _cudnn, "torch"), Peer("compile", TORCH, compiled(_cudnn), "compile"))
CONTRACT = (
    Peer("torch", TORCH, _torch_einsum, "torch"),
    Peer("compile", TORCH, compiled(_einsum_or_broadcast), "compile"),
    Peer("cupy", CUPY, _einsum, "cupy"),
    Peer("triton", TORCH, _triton, "triton"),
)
