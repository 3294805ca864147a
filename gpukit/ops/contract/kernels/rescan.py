"""Winning indices in two passes. Keeping the index beside each term takes a comparison and a selection.

So the main loop notes only which run of terms held the winner, and that run is read again afterwards.
"""

from collections.abc import Sequence

from gpukit.dtypes import I32
from gpukit.ops.contract.kernels.accumulation import State
from gpukit.ops.contract.kernels.base import ContractionKernel, Position
from gpukit.ops.contract.kernels.operand_view import OperandView
from gpukit.ops.contract.kernels.spec import OperandSpec, Steps
from gpukit.ptx.values import Value, maximum, select


def with_exact_index(
    kernel: ContractionKernel, result: State, run: int, positions: Sequence[Position], steps: Steps
) -> State:
    """`result` is finished, and lies at `steps` from the `positions`. Its index is the first of the winning run."""
    spec = kernel.spec
    value, first = result
    start = maximum(first, 0).to(kernel.index)
    places = kernel.along("depth", start, kernel.k.constant(0, kernel.index), range(run - 1))
    shares_a_line = len({position for position, _ in places}) == 1

    def elements(operand: OperandSpec) -> list[Value]:
        width = run if shares_a_line and spec.is_k_major(operand) else 1
        views = {position: OperandView(kernel, operand, [*positions, position], run=width) for position, _ in places}
        return [views[position].element({**steps, **along}) for position, along in places]

    terms = list(map(kernel.sums.term, elements(spec.left), elements(spec.right)))
    within = kernel.k.constant(run - 1, I32)
    for at in reversed(range(run - 1)):  # so that the lowest wins a tie
        within = select(terms[at] == value, at, within)
    return value, select(first < 0, first, first + within)
