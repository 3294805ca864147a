"""The names that people wrote, from the symbols that C++ makes of them."""

import re


def plain_name(symbol: str) -> str:
    """`ns::scale` for the kernel `_ZN2ns5scaleILi4EEEvPf`, and `tile` for its variable `_ZZ5scalePfE4tile`."""
    if symbol.startswith("_ZZ"):
        for length in re.finditer(r"E(\d{1,4})", symbol):
            end = length.end() + int(length[1])
            if end <= len(symbol) and re.fullmatch(r"[_\d]*", symbol[end:]):  # namesakes are numbered
                return symbol[length.end() : end]
    if not (prefix := re.match(r"_Z(N?)", symbol)):
        return symbol
    names: list[str] = []
    rest = symbol[prefix.end() :]
    while (part := re.match(r"L?(\d{1,4})", rest)) and (prefix[1] or not names):
        end = part.end() + int(part[1])
        names.append(rest[part.end() : end])
        rest = rest[end:]
    return "::".join(name for name in names if not name.startswith("_GLOBAL__N")) or symbol
