"""Refuses the launches that the driver would refuse."""

import math
from collections.abc import Sequence

from gpukit.errors import InputError
from gpukit.plan import Dim3
from gpukit.sim.engine.program import Program
from gpukit.sim.engine.threads import WARPGROUP, Geometry
from gpukit.sim.instructions.register_pool import registers_at_entry
from gpukit.sim.units.tensor_map_encoding import decode
from gpukit.sizes import round_up
from gpukit.targets import SM_REGISTERS, TARGETS
from gpukit.tensor_maps import MAP_ALIGN, MAP_BYTES

MAX_CLUSTER = 8  # blocks; more needs an attribute that is not portable
_MAX_COOPERATIVE_THREADS = 2**19  # more than any GPU holds at once


def _dim3(extents: Sequence[int]) -> Dim3:
    """The extents of a directive, which may leave out trailing 1s."""
    x, y, z = (*extents, 1, 1, 1)[:3]
    return x, y, z


def cluster_shape(program: Program, geometry: Geometry, max_cluster: int = MAX_CLUSTER) -> Dim3:
    """The shape that the launch or the kernel gives its clusters, which must divide the grid."""
    name = program.function.name
    directives = program.function.directives
    grid = geometry.grid
    shape = _dim3(directives.get("reqnctapercluster", geometry.cluster))
    if geometry.explicit_cluster and shape != geometry.cluster:
        raise InputError(f"kernel {name} needs clusters of {list(shape)}, not {list(geometry.cluster)}")
    if "explicitcluster" in directives and "reqnctapercluster" not in directives and not geometry.explicit_cluster:
        raise InputError(f"kernel {name} must run in clusters, and has no .reqnctapercluster to give their shape")
    size = math.prod(shape)
    most = min((max_cluster, *directives.get("maxclusterrank", ())))
    if not 1 <= size <= most:
        raise InputError(f"kernel {name} has clusters of {size} blocks, and a launch allows 1 to {most}")
    if any(blocks % each for blocks, each in zip(grid, shape, strict=True)):
        raise InputError(f"kernel {name} has clusters of {list(shape)}, and grid {list(grid)} is no multiple of that")
    return shape


def check_launch(program: Program, geometry: Geometry, arguments: Sequence[bytes]) -> None:
    function = program.function
    name = function.name
    if [len(argument) for argument in arguments] != [parameter.size for parameter in function.parameters]:
        raise InputError(f"the arguments do not match the parameters of kernel {name}")
    for argument, parameter in zip(arguments, function.parameters, strict=True):
        if len(argument) == MAP_BYTES and decode(argument) and (parameter.align or 1) % MAP_ALIGN:
            raise InputError(f"kernel {name} must declare its tensor map {parameter.name} .align {MAP_ALIGN}")

    required = function.directives.get("reqntid")
    if required and _dim3(required) != tuple(geometry.block):
        raise InputError(f"kernel {name} needs block {list(_dim3(required))}, not {list(geometry.block)}")
    largest = function.directives.get("maxntid")
    if largest and math.prod(geometry.block) > math.prod(largest):
        raise InputError(f"kernel {name} allows at most {math.prod(largest)} threads in a block")
    threads = math.prod(geometry.grid) * geometry.padded_threads
    if geometry.cooperative and threads > _MAX_COOPERATIVE_THREADS:
        raise InputError(f"a cooperative launch of {threads} threads is more than any GPU holds at once")
    registers = registers_at_entry(program) * round_up(geometry.padded_threads, WARPGROUP)
    if registers > SM_REGISTERS:
        raise InputError(f"kernel {name} starts with {registers} registers, and an SM has {SM_REGISTERS}")

    # PTX also runs on later GPUs, and the module's other kernels may own some of its shared variables.
    limit = max(target.block_shared_bytes for target in TARGETS.values())
    if geometry.dynamic_shared_bytes > limit:
        raise InputError(f"{geometry.dynamic_shared_bytes} bytes of shared memory is more than any GPU gives ({limit})")
