"""The ops. Each has a Problem, which holds its contract and reference, and a planner over its kernels."""

from gpukit.errors import unknown
from gpukit.ops.attention.problem import Attention
from gpukit.ops.attention_backward.problem import AttentionBackward
from gpukit.ops.contract.problems.conv2d import Conv2d
from gpukit.ops.contract.problems.einsum import Contract
from gpukit.ops.contract.problems.matmul import Matmul
from gpukit.ops.ger.problem import Ger
from gpukit.ops.permute.problem import BatchedTranspose, Permute, Transpose
from gpukit.ops.problem import AnyProblem
from gpukit.ops.softmax.problem import Softmax

_PROBLEMS: tuple[type[AnyProblem], ...] = (
    Transpose,
    BatchedTranspose,
    Permute,
    Ger,
    Softmax,
    Attention,
    AttentionBackward,
    Matmul,
    Contract,
    Conv2d,
)
OPS = {problem.op: problem for problem in _PROBLEMS}


def op_named(name: str) -> type[AnyProblem]:
    if (problem := OPS.get(name.strip().lower().replace("_", "-"))) is None:
        raise unknown("op", name, OPS)
    return problem
