"""Instruction semantics, a module for each family. Importing one adds its rows to `decode.FORMS`."""

from gpukit.sim.instructions import (
    async_copy,
    atomics,
    barriers,
    comparison,
    control,
    conversion,
    floating,
    integer,
    load_store,
    logic,
    matrix,
    mbarriers,
    moves,
    warp,
)

FAMILIES = (
    *(integer, logic, floating, comparison, conversion, moves, load_store, atomics),
    *(async_copy, matrix, warp, control, barriers, mbarriers),
)
