"""What the names in a PTX function stand for."""

from dataclasses import dataclass, field
from typing import NamedTuple

_MAX_DIGITS = 9  # of the number in a register's name


class Register(NamedTuple):
    slot: int  # in the register file
    bits: int  # 1 for a predicate


@dataclass(frozen=True)
class PlacedVariable:
    """A variable, at its address in its state space."""

    name: str
    space: str
    address: int
    size: int | None  # None for dynamic shared memory, which each launch sizes
    initial: bytes = b""
    align: int = 1  # as it is declared


@dataclass(frozen=True)
class BranchTarget:
    """What a label stands for."""

    pc: int
    table: tuple[str, ...] = ()  # the labels of a `.branchtargets` list


Symbol = Register | PlacedVariable | BranchTarget


@dataclass
class SymbolTable:
    """The names of one lexical scope."""

    outer: "SymbolTable | None"
    registers: list[Register]  # every register of the program, by slot
    symbols: dict[str, Symbol] = field(default_factory=dict)
    numbered: dict[str, tuple[int, int]] = field(default_factory=dict)  # `.b32 %r<8>` is "%r": (8, 32)

    def inner(self) -> "SymbolTable":
        """A new scope inside this one."""
        return SymbolTable(self, self.registers)

    def add_register(self, name: str, bits: int) -> Register:
        register = Register(len(self.registers), bits)
        self.symbols[name] = register
        self.registers.append(register)
        return register

    def find(self, name: str) -> Symbol | None:
        if (symbol := self.symbols.get(name)) is not None:
            return symbol
        # Numbered registers get a slot at first use, since compilers declare far more than they need.
        # The declared prefix may itself end in digits, so every split of the trailing digits is tried.
        shortest_prefix = max(len(name.rstrip("0123456789")), len(name) - _MAX_DIGITS)
        for split in range(shortest_prefix, len(name)):
            count, bits = self.numbered.get(name[:split], (0, 0))
            if int(name[split:]) < count:
                return self.add_register(name, bits)
        return self.outer.find(name) if self.outer else None
