"""What keeps a contraction from a variant. Each obstacle completes "the variant needs"."""

import numpy as np

from gpukit.dtypes import F32, F64, I32, DType
from gpukit.ops.contract.frontend.loop_nest import LoopNest
from gpukit.ops.contract.frontend.semirings import SUM_PROD
from gpukit.ops.contract.heuristics.config import ContractionTask
from gpukit.ops.contract.heuristics.operand_paths import WgmmaPaths
from gpukit.ptx.tensor_cores import OPERAND_TYPES, can_multiply
from gpukit.sizes import ceil_div, larger
from gpukit.targets import Feature
from gpukit.tiles.indexing import index_bits
from gpukit.tiles.mma import WGMMA_M, multiplied_types


def simt_obstacle(task: ContractionTask) -> str | None:
    return "scales that do not change along k" if task.nest.has_block_scales else None


def mma_obstacle(task: ContractionTask) -> str | None:
    contraction = task.contraction
    a, b = multiplied_types(*(operand.dtype for operand in task.nest.sources))
    if not can_multiply(a, b) or (a is F32 and not contraction.tf32):
        return "f16 or bf16, 8-bit types, f64, or f32 with precision tf32, in both operands"
    _, sums, feature = OPERAND_TYPES[a]
    if contraction.semiring is not SUM_PROD or (contraction.working is F64) != (sums is F64):
        return "a sum of products, into at most f32 unless the operands are f64"
    if sums is I32 and contraction.working is F32 and not task.nest.has_block_scales:
        most = 2**31 // (_largest(a) * _largest(b))
        if task.nest.count(task.nest.depth) >= most:
            return f"fewer than {most} terms, or their sum could pass the range of i32"
    return f"{feature.targets.split()[0]} for {a}" if feature and not task.target.has(feature) else None


def _largest(dtype: DType) -> int:
    limits = np.iinfo(dtype.numpy)
    return max(-limits.min, limits.max)


def _wgmma_reach(nest: LoopNest) -> int:
    """It numbers its tiles, spare ones included, and not its results."""
    rows, columns = nest.count(nest.rows), nest.count(nest.columns)
    smallest_tiles = nest.count(nest.batch) * ceil_div(rows, WGMMA_M) * ceil_div(columns, WGMMA_M)
    return larger(larger(rows, columns), larger(2 * smallest_tiles, nest.reach_of_a_sum()))


def wgmma_obstacle(task: ContractionTask) -> str | None:
    nest = task.nest
    if not task.target.has(Feature.WGMMA):
        return Feature.WGMMA.targets
    a, b = (operand.dtype for operand in nest.sources)
    if not can_multiply(a, b) or a is F64 or (a is F32 and not task.contraction.tf32):
        return "f16 or bf16, 8-bit types, or f32 with precision tf32, the same in both operands"
    if need := mma_obstacle(task):
        return need
    if not (nest.rows and nest.columns and nest.count(nest.depth) > 1):
        return "rows, columns and a depth"
    if index_bits(_wgmma_reach(nest)) > 32:
        return "fewer than 2^31 rows and columns, and 2^30 terms and tiles"
    if any(address.offset for address in task.addresses.values()):
        return "operands that start their buffers"
    return WgmmaPaths.of(task).obstacle
