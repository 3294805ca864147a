"""The table of an op's variants: for each, what it needs, how it is configured and how it is planned."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

from gpukit.errors import UnsupportedError
from gpukit.ops.problem import ConfigT, require
from gpukit.plan import Plan

Task = TypeVar("Task")  # what an op's planner is given: its operands' layouts, its options and the target


@dataclass(frozen=True)
class Variant(Generic[Task, ConfigT]):
    configure: Callable[[Task], ConfigT]  # its default Config
    plan: Callable[[Task, ConfigT], Plan]
    # What it needs and the task lacks, in words that complete "the variant needs". None if it can run.
    obstacle: Callable[[Task], str | None] = lambda task: None


@dataclass(frozen=True)
class VariantTable(Generic[Task, ConfigT]):
    rows: Mapping[str, Variant[Task, ConfigT]]
    preferred: Callable[[Task], Iterable[str]]  # the names to try for the default, fastest first

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(self.rows)

    def configure(self, task: Task, name: str | None = None) -> ConfigT:
        """The default Config of this variant, or else of the first preferred one that can run."""
        if name is None:
            *better, last = self.preferred(task)
            name = next((each for each in better if not self.rows[each].obstacle(task)), last)
        if need := self.rows[name].obstacle(task):
            raise UnsupportedError(f"the {name} variant needs {need}")
        return self.rows[name].configure(task)

    def plan(self, task: Task, config: ConfigT) -> Plan:
        """Refuses a Config that the task rules out, such as one that was tuned for other operands."""
        variant = self.rows[config.variant]
        need = variant.obstacle(task)
        require(need is None, need or "")
        return variant.plan(task, config)
