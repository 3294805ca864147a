"""Joins the PTX of a program's source files into one module, as nvlink joins their machine code under -rdc."""

import re
from collections.abc import Sequence

_HEADER = re.compile(r"^\.(?:version|target|address_size)\b.*", re.MULTILINE)
_FILE_NUMBER = re.compile(r"((?:\.file|\.loc|inlined_at)\s+)(\d+)")
_VARIABLE = r"\.(?:global|const|shared)\b[^;=\[]*?([\w$]+)\s*(?:\[|=|;)"
_PRIVATE = re.compile(rf"^{_VARIABLE}", re.MULTILINE)
_PUBLIC = re.compile(rf"^\.(?:visible|weak|common) {_VARIABLE}", re.MULTILINE)
_EXTERN = re.compile(rf"^\.extern {_VARIABLE}.*", re.MULTILINE)
_FILES_IN_A_UNIT = 10_000


def link_units(units: Sequence[str]) -> str:
    """nvcc gives static functions names of their own, but each unit has its own `$str` and the like."""
    public = {name for unit in units for name in _PUBLIC.findall(unit)}
    taken: set[str] = set()
    joined = []
    for number, unit in enumerate(units):
        private = set(_PRIVATE.findall(unit))
        text = _renamed(unit, private & taken, number)
        text = _EXTERN.sub(lambda declaration: "" if declaration[1] in public else declaration[0], text)
        joined.append(_HEADER.sub("", text) if number else text)
        taken |= private
    return "\n".join(joined)


def _renamed(unit: str, names: set[str], number: int) -> str:
    text = re.sub(r"[\w$]+", lambda word: f"{word[0]}$unit{number}" if word[0] in names else word[0], unit)
    return _FILE_NUMBER.sub(lambda found: f"{found[1]}{int(found[2]) + number * _FILES_IN_A_UNIT}", text)
