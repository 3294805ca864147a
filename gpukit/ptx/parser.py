"""Parses PTX text into a module. It knows only the grammar: the simulator gives instructions their meaning."""

import functools
import math
import re
from collections.abc import Callable
from typing import NamedTuple, NoReturn, TypeVar

from gpukit.errors import GpukitError, InputError, error_at
from gpukit.ptx import ir

MAX_PTX_BYTES = 16 * 2**20
MAX_NESTING = 64

_T = TypeVar("_T")
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?(?:\*/|\Z)|("[^"\n]*")', re.DOTALL)
_TOKEN = re.compile(
    r"""[A-Za-z_$%](?:[\w$.]|::)* | 0[xXfFdDbB][0-9A-Fa-f]+U? | (?:\d+\.?\d*|\.\d+(?![a-df-z]))(?:[eE][-+]?\d+)?U?
      | \.\w+ | "[^"]*" | \S""",
    re.VERBOSE | re.ASCII,
)
_NAME = re.compile(r"[A-Za-z_$%]")
_NUMBER = re.compile(r"-|\.?\d")
_SPACES = {".reg", ".param", ".local", ".shared", ".const", ".global"}
_LINKAGES = {".visible", ".extern", ".weak", ".common"}
_VECTORS = {".v2": 2, ".v4": 4}
_EXACT_FLOAT_BITS = {("0f", 10): 32, ("0d", 18): 64}  # by a literal's prefix and length


def ptx_error(path: str, line: int | None, cause: str, kind: type[GpukitError] = InputError) -> GpukitError:
    """An error about one line of a module, or with no line, about the whole of it."""
    name = path or "PTX"
    return error_at(kind, name if line is None else f"{name}:{line}", cause)


@functools.lru_cache(maxsize=16)
def parse_module(text: str, path: str = "") -> ir.Module:
    """The module that the text holds. `path` is only for messages."""
    if len(text) > MAX_PTX_BYTES:
        raise ptx_error(path, None, f"larger than the limit of {MAX_PTX_BYTES >> 20} MB")
    return _Parser(text, path).module()


class _Attributes(NamedTuple):
    """What a declaration says before its names."""

    space: str
    type: str
    align: int | None
    vector: int  # elements


def _without_comments(text: str) -> str:
    """Each comment becomes a space and its own line breaks, so that lines keep their numbers."""

    def replacement(match: re.Match[str]) -> str:
        string = match[1]
        return string or " " + "\n" * match[0].count("\n")

    return _COMMENT_OR_STRING.sub(replacement, text)


class _Parser:
    """Recursive descent over a list of tokens. Most methods read the construct that they are named for."""

    def __init__(self, text: str, path: str) -> None:
        self.path = path
        self.tokens: list[str] = []
        self.lines: list[int] = []  # of each token
        code = _without_comments(text)
        for number, line in enumerate(code.split("\n"), 1):
            tokens = _TOKEN.findall(line)
            self.tokens += tokens
            self.lines += [number] * len(tokens)
        self.tokens.append("")  # the end of the file
        self.lines.append(self.lines[-1] if self.lines else 1)
        self.position = 0
        self.depth = 0
        self.padding = 0  # zeros added to initializers so far
        self.origin: str | None = None  # the source line that the latest `.loc` names
        # The place to report for each place in the source. A place is a file's number, a line and a column.
        self.shown_places: dict[tuple[str, ...], tuple[str, ...]] = {}
        # `.file` comes after the `.loc`s that refer to it.
        self.files = dict(re.findall(r'\.file\s+(\d+)\s+"([^"\n]*)"', code))

    @property
    def token(self) -> str:
        return self.tokens[self.position]

    @property
    def line(self) -> int:
        return self.lines[self.position]

    def fail(self, expected: str) -> NoReturn:
        found = repr(self.token[:40]) if self.token else "the end of the file"
        raise ptx_error(self.path, self.line, f"expected {expected}, found {found}")

    def take(self) -> str:
        token = self.tokens[self.position]
        if not token:
            self.fail("more")
        self.position += 1
        return token

    def accept(self, token: str) -> bool:
        """Takes the next token if it is this one, and says whether it was."""
        if self.tokens[self.position] != token:
            return False
        self.position += 1
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.fail(f"'{token}'")

    def name(self, what: str = "a name") -> str:
        return self.take() if _NAME.match(self.token) else self.fail(what)

    def integer(self) -> int:
        value = self.number()
        if not isinstance(value, int):
            self.position -= 1
            self.fail("an integer")
        return value

    def count(self) -> int:
        return self.integer() if self.token != "-" else self.fail("a count")

    def number(self) -> int | float | ir.FloatBits:
        sign = -1 if self.accept("-") else 1
        text = self.token.lower().removesuffix("u")
        prefix = text[:2]
        value: int | float | ir.FloatBits
        try:
            if width := _EXACT_FLOAT_BITS.get((prefix, len(text))):
                sign_bit = 1 << (width - 1) if sign < 0 else 0
                value = ir.FloatBits(int(text[2:], 16) ^ sign_bit, width)
            elif prefix in ("0x", "0b"):
                value = sign * int(text, 0)
            elif text.isdigit():
                value = sign * int(text, 8 if text.startswith("0") else 10)
            elif _NUMBER.match(text):  # Python alone would also take inf and nan
                value = sign * float(text)
            else:
                raise ValueError(text)
        except ValueError:
            self.fail("a number")
        if isinstance(value, int) and value.bit_length() > 64:
            self.fail("a number of at most 64 bits")
        self.position += 1
        return value

    def until(self, closer: str, item: Callable[[], _T], separated: bool = True) -> tuple[_T, ...]:
        """Reads items up to `closer`, and takes that too. With `separated`, commas stand between them."""
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise ptx_error(self.path, self.line, f"nested deeper than the limit of {MAX_NESTING}")
        items: list[_T] = []
        while (token := self.tokens[self.position]) != closer:
            if items and separated:
                if token != ",":
                    self.fail(f"',' or '{closer}'")
                self.position += 1
            items.append(item())
        self.position += 1
        self.depth -= 1
        return tuple(items)

    def skip_line(self) -> None:
        line = self.line
        while self.token and self.line == line:
            self.position += 1

    def skip_past(self, token: str) -> None:
        while self.take() != token:
            pass

    def module(self) -> ir.Module:
        self.expect(".version")
        version = re.fullmatch(r"(\d{1,2})\.(\d{1,2})", self.token)
        if not version:
            self.fail("a version such as 8.0")
        self.take()
        self.expect(".target")
        if not re.fullmatch(r"sm_\d{2,3}[af]?", self.token):
            self.fail("a target such as sm_80")
        target = self.take()
        while self.accept(","):
            self.name()
        variables: list[ir.Variable] = []
        functions: list[ir.Function] = []
        while self.token:
            extern = self.token == ".extern"
            if self.token in _LINKAGES:
                self.position += 1
            if self.token in (".entry", ".func"):
                functions.append(self.function())
            elif self.token in _SPACES:
                variables += self.declarations(extern)
            elif self.accept(".address_size"):
                self.expect("64")
            elif self.token == ".file":
                self.skip_line()
            elif self.token in (".section", ".pragma", ".alias"):
                self.skip_past("}" if self.token == ".section" else ";")
            else:
                self.fail("a kernel, function or variable")
        return ir.Module((int(version[1]), int(version[2])), target, tuple(variables), tuple(functions))

    def function(self) -> ir.Function:
        is_entry = self.take() == ".entry"
        results = self.until(")", self.parameter) if self.accept("(") else ()
        name = self.name("a function's name")
        parameters = self.until(")", self.parameter) if self.accept("(") else ()
        directives: dict[str, tuple[int, ...]] = {}
        while self.token.startswith("."):
            directive = self.take()[1:]
            if directive == "pragma":
                self.skip_past(";")
                continue
            values = [self.count()] if self.token[:1].isdigit() else []
            while self.accept(","):
                values.append(self.count())
            directives[directive] = tuple(values)
        self.origin = None
        body = None if self.accept(";") else self.block()
        return ir.Function(name, is_entry, parameters, body, results, directives)

    def parameter(self) -> ir.Variable:
        if self.token not in (".param", ".reg"):
            self.fail("'.param'")
        return self.variable(self.attributes(), extern=False)

    def declarations(self, extern: bool = False) -> tuple[ir.Variable, ...]:
        attributes = self.attributes()
        return self.until(";", lambda: self.variable(attributes, extern=extern))

    def attributes(self) -> _Attributes:
        space = self.take()[1:]
        type_name = None
        align = None
        vector = 1
        is_pointer = False
        while self.token.startswith("."):
            if self.accept(".align"):
                value = self.count()
                if not is_pointer:  # after .ptr, it is the alignment of what is pointed at
                    align = value
            elif self.token[1:] in ir.TYPE_BITS:
                type_name = self.take()[1:]
            elif self.token in _VECTORS:
                vector = _VECTORS[self.take()]
            elif self.token == ".ptr" or (is_pointer and self.token in _SPACES):
                self.take()
                is_pointer = True
            elif self.accept(".attribute"):
                self.skip_past(")")
            else:
                break
        if type_name is None:
            self.fail("a type")
        return _Attributes(space, type_name, align, vector)

    def variable(self, attributes: _Attributes, extern: bool) -> ir.Variable:
        space, type_name, align, vector = attributes
        line = self.line
        name = self.name()
        numbered = None
        if self.accept("<"):
            numbered = self.count()
            self.expect(">")
        count: int | None = vector
        extents: list[int] = []
        while self.accept("["):
            extent = None if self.token == "]" and not extents else self.count()  # only the first may be left out
            count = None if count is None or extent is None else count * extent
            extents.append(extent or 0)
            if len(extents) > MAX_NESTING:
                raise ptx_error(self.path, line, f"{name} has more than {MAX_NESTING} dimensions")
            if math.prod(filter(None, extents)) >> 64:
                raise ptx_error(self.path, line, f"{name} has more elements than there are addresses")
            self.expect("]")
        if vector > 1:  # an initializer treats the vector as one more dimension
            extents.append(vector)
        initial = self.initializer(tuple(extents[1:])) if self.accept("=") else ()
        return ir.Variable(space, type_name, name, count, align, numbered, initial, extern, line=line)

    def row(self, extents: tuple[int, ...]) -> tuple[ir.Operand, ...]:
        """One item of an initializer. A row in braces is padded with zeros to the shape `extents`."""
        braced = self.token == "{"
        values = self.initializer(extents[1:])
        missing = max(math.prod(extents) - len(values), 0) if braced else 0
        self.padding += missing
        if self.padding > MAX_PTX_BYTES:
            raise ptx_error(self.path, self.line, f"short rows leave more than {MAX_PTX_BYTES} values to fill")
        return values + (0,) * missing

    def initializer(self, row_shape: tuple[int, ...]) -> tuple[ir.Operand, ...]:
        """A variable's initial values, flattened."""
        if self.accept("{"):
            rows = self.until("}", lambda: self.row(row_shape))
            return tuple(value for row in rows for value in row)
        if self.accept("generic"):
            self.expect("(")
            name = self.name()
            self.expect(")")
            return (ir.Displaced(name, self.displacement()),)
        return (self.operand(),)

    def block(self) -> tuple[ir.Statement, ...]:
        self.expect("{")
        groups = self.until("}", self.statements, separated=False)
        return tuple(statement for group in groups for statement in group)

    def statements(self) -> tuple[ir.Statement, ...]:
        """Reads one statement. A declaration may give several, and a directive none."""
        token = self.token
        if token == "{":
            return (ir.NestedBlock(self.block()),)
        if token in _SPACES:
            return self.declarations()
        if token == ".loc":
            self.location()
            return ()
        if token in (".pragma", ";"):
            self.skip_past(";")
            return ()
        if token and self.tokens[self.position + 1] == ":":
            return (self.label(),)
        return (self.instruction(),)

    def location(self) -> None:
        """Reads a `.loc`. Code inlined from another file, such as a CUDA header, gets the line that called it."""
        start = self.position
        self.skip_line()
        words = self.tokens[start + 1 : self.position]
        place = shown = tuple(words[:3])
        if "inlined_at" in words:
            after = words.index("inlined_at") + 1
            caller = tuple(words[after : after + 3])
            caller = self.shown_places.get(caller, caller)
            is_same_file = caller[:1] == place[:1]
            shown = place if is_same_file else caller
        self.shown_places[place] = shown
        if len(shown) > 1:
            file, line = shown[:2]
            if file in self.files and line != "0":
                self.origin = f"{self.files[file]}:{line}"

    def label(self) -> ir.Label:
        name = self.name("a label")
        self.expect(":")
        if self.accept(".branchtargets"):
            return ir.Label(name, self.until(";", self.name))
        if self.token in (".callprototype", ".calltargets"):
            self.skip_past(";")
        return ir.Label(name)

    def instruction(self) -> ir.Instruction:
        line = self.line
        guard: str | ir.Not | None = None
        if self.accept("@"):
            guard = ir.Not(self.name()) if self.accept("!") else self.name()
        opcode = self.name("an instruction")
        while self.token.startswith("."):
            opcode += self.take()
        return ir.Instruction(opcode, self.until(";", self.operand), guard, line, self.origin)

    def displacement(self) -> int:
        return self.integer() if self.accept("+") or self.token == "-" else 0

    def operand(self) -> ir.Operand:
        token = self.tokens[self.position]
        if _NAME.match(token):
            self.position += 1
            if self.tokens[self.position] in (",", ";"):  # the usual case, tested first for speed
                return token
            if self.accept("|"):
                return ir.Pair(token, self.name())
            if self.accept("["):  # tinygrad takes an array's address as `name[0]`
                self.expect("0")
                self.expect("]")
            return ir.Displaced(token, self.displacement()) if self.token == "+" else token
        if self.accept("{"):
            return ir.Braces(self.until("}", self.operand))
        if self.accept("("):
            return ir.Parens(self.until(")", self.operand))
        if self.accept("!"):
            return ir.Not(self.name())
        if self.accept("["):
            base = self.take() if _NAME.match(self.token) else None
            offset = self.displacement() if base else self.integer()
            if self.accept(","):
                return ir.Address(base, offset, self.until("]", self.operand))
            self.expect("]")
            return ir.Address(base, offset)
        return self.number() if _NUMBER.match(token) else self.fail("an operand")
