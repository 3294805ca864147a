"""The fields of a Config that a user may set, and the values that a variant's kernels can take.

The heuristics only make sound Configs, so the kernels check little. A user's or a stored one must pass these rules.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any, TypeVar, cast

from gpukit.errors import InputError
from gpukit.ops.options import FLAG, LIST_SEPARATOR, as_text
from gpukit.ptx.pointers import CACHE_HINTS

INDEX_BITS = (32, 64)
SWITCH = (False, True)
LIST_KEYS = ("tile", "order")  # the keys whose one value is a list

_Record = TypeVar("_Record")


def powers_of_two(least: int, most: int) -> tuple[int, ...]:
    return tuple(1 << power for power in range(most.bit_length()) if 1 << power >= least)


def value_text(value: object) -> str:
    """A field's value as one types it."""
    if value in (None, "", ()):
        return "none"
    return str(value).lower() if isinstance(value, bool) else as_text(value)


def choices_text(values: Sequence[object]) -> str:
    """Such as "16, 32 or 64"."""
    if isinstance(values, range) and len(values) > 3:
        span = f"{values[0]} to {values[-1]}"
        return span if values.step == 1 else f"{span} in steps of {values.step}"
    *others, last = map(value_text, values)
    return f"{', '.join(others)} or {last}" if others else last


@dataclass(frozen=True)
class Knob:
    """One field of a Config."""

    path: str  # such as "tile.rows"
    values: Sequence[object]
    length: int = 0  # if the field is a list of those values
    implied: object = None  # the value that it takes if it is not named, where the other fields allow no other

    def value_in(self, config: object) -> Any:
        return reduce(getattr, self.path.split("."), config)

    def turned(self, config: _Record, value: object) -> _Record:
        """A copy of the Config, with this value."""
        return cast(_Record, _replaced(config, self.path.split("."), value))

    def parse(self, key: str, text: str) -> object:
        try:
            if not self.length:
                return self._item(text)
            items = text.strip("[]() ")
            words = LIST_SEPARATOR.split(items) if isinstance(self.values, range) else items.split(",")
            if len(words) == self.length:
                return tuple(self._item(word.strip()) for word in words)
        except ValueError:
            pass
        each = f"a list of {self.length}, each " if self.length else ""
        raise InputError(f"{key} must be {each}{choices_text(self.values)}, not '{text}'")

    def _item(self, text: str) -> object:
        if self.values is SWITCH:
            return FLAG.parse(text)
        if text.lstrip("+").isdecimal():
            text = str(int(text))
        for spelling in (text, text.lower()):
            for value in self.values:
                if value_text(value) == spelling:
                    return value
        raise ValueError(text)


CACHE_HINT = Knob("cache_hint", tuple(CACHE_HINTS))


def _replaced(record: Any, path: Sequence[str], value: object) -> Any:
    name, *inner = path
    return replace(record, **{name: _replaced(getattr(record, name), inner, value) if inner else value})


@dataclass(frozen=True)
class Knobs:
    """What can be set in one Config, and whether its fields suit one another."""

    by_key: Mapping[str, Knob] = field(default_factory=dict)
    needs: Mapping[str, bool] = field(default_factory=dict)  # each completes "this configuration needs"

    @classmethod
    def of(cls, *knobs: Knob, needs: Mapping[str, bool] = {}) -> "Knobs":
        """A knob's key is the last part of its path."""
        return cls({knob.path.rpartition(".")[2]: knob for knob in knobs}, needs)

    def __or__(self, other: "Knobs") -> "Knobs":
        return Knobs({**self.by_key, **other.by_key}, {**self.needs, **other.needs})

    def within(self, path: str) -> "Knobs":
        """The same knobs, for a Config that lies at `path` in another. Their keys start with its last part."""
        name = path.rpartition(".")[2]
        by_key = {f"{name}.{key}": replace(knob, path=f"{path}.{knob.path}") for key, knob in self.by_key.items()}
        return Knobs(by_key, {f"{need}, in {name}": is_met for need, is_met in self.needs.items()})
