"""Finds an access to a shared variable that is wider than the alignment that the variable is sure to have.

The simulator spaces variables out, so the access is aligned here. On a GPU that depends on how ptxas packs them.
"""

from collections.abc import Mapping, Sequence

from gpukit.dtypes import Array
from gpukit.sim.engine.events import Observer
from gpukit.sim.engine.finding_log import FindingLog
from gpukit.sim.engine.regions import Access


class AlignmentCheck(Observer):
    def __init__(self, alignments: Mapping[int, int], log: FindingLog) -> None:
        """`alignments` are those below 16 bytes, by the variable's address."""
        self.alignments = alignments
        self.log = log

    def on_load(self, accesses: Sequence[Access]) -> None:
        self._check(accesses, "read")

    def on_store(self, accesses: Sequence[Access], values: Array) -> None:
        self._check(accesses, "write")

    def on_atomic(self, accesses: Sequence[Access], returns: bool) -> None:
        self._check(accesses, "atomic")

    def on_cp_async_start(self, target: Access, values: Array) -> None:
        self._check([target], "write")

    def _check(self, accesses: Sequence[Access], action: str) -> None:
        for access in accesses:
            region = access.region
            if region.space == "shared" and access.size > (sure := self.alignments.get(region.base, access.size)):
                message = (
                    f"{action} of {access.size} bytes in a variable that may be aligned to only {sure}, "
                    f"among the others; declare it with __align__({access.size})"
                )
                witness = self.log.witness(action, access.threads[0], access.pc)
                offset = access.offset_of(0)
                self.log.add(
                    "misaligned", message, [witness], len(access.threads), region.name, offset, None, "warning"
                )
