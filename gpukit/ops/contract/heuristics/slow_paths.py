"""Names the reason where a contraction is known to run well below its floor."""

from gpukit.dtypes import F32
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractConfig, ContractionTask
from gpukit.ops.contract.heuristics.halo_tiles import image_as_read
from gpukit.ops.contract.heuristics.obstacles import mma_obstacle, wgmma_obstacle
from gpukit.ops.contract.heuristics.operand_paths import is_narrow, repacked_for_mma
from gpukit.targets import Feature

_LARGE_TERMS = 2**26  # a smaller problem takes little longer than its launch
_LEAST_SIDE = 64  # with fewer rows or columns, the memory is the limit and not the arithmetic


def contraction_slow_path(task: ContractionTask, config: ContractConfig) -> str | None:
    nest = repacked_for_mma(task) if config.repack else task.nest
    if config.variant in ("wgmma", "direct") or nest.products < _LARGE_TERMS:
        return None
    if config.variant == "halo":
        _, is_copy = image_as_read(task)
        return "x is copied first, since its rows are not contiguous and aligned" if is_copy else None
    for name in (nest.left, nest.right):
        if is_narrow(nest, name):
            return f"{name} is loaded one element at a time, since its rows are not contiguous and aligned"
    if min(map(nest.count, (nest.rows, nest.columns))) < _LEAST_SIDE or task.contraction.semiring is not SUM_PROD:
        return None
    is_f32 = all(source.dtype is F32 for source in nest.sources)  # for which the tensor cores must be asked for
    if config.variant != "mma":
        need = mma_obstacle(task)
        return f"it runs on the ordinary cores, since the tensor cores need {need}" if need and not is_f32 else None
    if task.target.has(Feature.WGMMA) and task.contraction.working.size == 4:
        need = wgmma_obstacle(task)
        return f"it runs on mma.sync, since wgmma needs {need}" if need else "it runs on mma.sync, and not on wgmma"
    return None
