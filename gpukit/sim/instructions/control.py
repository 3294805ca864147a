"""Control flow

`call` is inlined when a kernel is linked, so it needs a function defined in the module, and no recursion.
It may go through a pointer. `griddepcontrol` does nothing, since launches run in turn.
"""

import numpy as np

from gpukit.sim.engine.batch import Batch, Step
from gpukit.sim.engine.threads import Threads
from gpukit.sim.instructions.decode import Decoder, form


@form("bra", "", "uni", flow=True)
def branch(ins: Decoder) -> Step:
    [label] = ins.operands(1)
    target = ins.jump(label)
    return lambda batch, threads: batch.scheduler.branch(batch.pc, target, threads.mask)


@form("brx.idx", "", "uni", flow=True)
def branch_by_table(ins: Decoder) -> Step:
    index, table = ins.operands(2)
    read_index = ins.source(index, "u32")
    targets = [ins.jump(label) for label in ins.label(table).table]

    def step(batch: Batch, threads: Threads) -> None:
        choices = read_index(batch.registers)
        outside = threads.where(choices >= len(targets))
        if outside.count:
            batch.fault("out-of-bounds", f"branch past a table of {len(targets)} targets", "branch", outside.index)
        for choice in np.unique(threads.pick(choices)):
            batch.scheduler.branch(batch.pc, targets[choice], threads.mask & (choices == choice))

    return step


@form("ret exit", "", "uni", flow=True)
def exit_threads(ins: Decoder) -> Step:
    ins.operands(0)

    def step(batch: Batch, threads: Threads) -> None:
        batch.scheduler.retire(threads.mask)
        batch.observer.on_exit(threads, batch.scheduler.live_lanes)

    return step


@form("trap")
def trap(ins: Decoder) -> Step:
    def step(batch: Batch, threads: Threads) -> None:
        message = "the kernel trapped"
        if "%envreg1" in batch.program.specials and not batch.geometry.cooperative:
            message += "; its grid.sync() needs a cooperative launch"
        batch.fault("trap", message, "trap", threads.index)

    return step


@form("griddepcontrol", "", "wait launch_dependents")
def order_grids(ins: Decoder) -> Step:
    ins.operands(0)
    ins.choice(("wait", "launch_dependents"))
    return lambda batch, threads: None


@form("nanosleep", "u32")
def sleep(ins: Decoder) -> Step:
    def step(batch: Batch, threads: Threads) -> None:
        batch.scheduler.has_polled = True

    return step
