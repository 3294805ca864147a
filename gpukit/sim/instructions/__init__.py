"""What each instruction does, with a module for each family. Importing one adds its rows to `decode.FORMS`.

A family's docstring is its section of docs/instructions.md: a title, and then any notes.
"""

from gpukit.sim.instructions import (
    async_copy,
    atomics,
    barriers,
    bulk_copy,
    clusters,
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
    register_pool,
    system_calls,
    tensor_maps,
    warp,
    warpgroup,
    wmma,
)

# In the order of docs/instructions.md.
FAMILIES = (
    *(integer, logic, floating, comparison, conversion, moves, load_store, atomics),
    *(async_copy, bulk_copy, tensor_maps, matrix, wmma, warpgroup, warp, control, barriers, mbarriers, clusters),
    *(register_pool, system_calls),
)
