"""Reads YAML into a tree of nodes, each of which knows its file and line.

Scalars stay as they were typed, and each key's reader decides what they mean. YAML 1.1 itself would read
`010` as 8, `3:4` as 184, `no` as false and `1e-3` as a string.
"""

import contextlib
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import yaml

from gpukit.errors import GpukitError, InputError, error_at, is_located, unknown
from gpukit.files.disk import read_text

MAX_DOCUMENT_BYTES = 256 * 2**10
MAX_DEPTH = 32
MAX_VALUES = 100_000  # with every alias expanded

_NULLS = ("", "~", "null", "Null", "NULL")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},0\d\d(\.\d+)?")
_STANDARD_TAGS = "tag:yaml.org,2002:"


def _error(path: Path, line: int, cause: object, kind: type[GpukitError] = InputError) -> GpukitError:
    return error_at(kind, f"{path}:{line}", " ".join(str(cause).splitlines()))


@dataclass(frozen=True)
class Node:
    """A scalar, a list or a mapping."""

    path: Path
    line: int  # for a key's value, the key's line
    content: "str | list[Node] | dict[str, Node]"
    is_null: bool = False
    key: str = ""  # the key whose value this is, for messages

    @property
    def is_list(self) -> bool:
        return isinstance(self.content, list)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.content, dict)

    def error(self, cause: str | GpukitError, kind: type[GpukitError] = InputError) -> GpukitError:
        """An error that names this node's file and line."""
        return _error(self.path, self.line, cause, kind)

    def expected(self, what: str) -> GpukitError:
        """The error for a value that is not `what`."""
        if isinstance(self.content, str):
            found = repr(self.content[:40]) if self.content else "nothing"
        else:
            found = "a list" if self.is_list else "a mapping"
        for_key = f" for {self.key}" if self.key else ""
        return self.error(f"expected {what}{for_key}, found {found}")

    @contextlib.contextmanager
    def located(self) -> Iterator[None]:
        """Puts this file and line before any InputError in the block that names none."""
        try:
            yield
        except InputError as error:
            if is_located(error):
                raise
            raise self.error(error) from None

    def text(self) -> str:
        if not isinstance(self.content, str) or not self.content:
            raise self.expected("one value")
        return self.content

    def items(self) -> "list[Node]":
        if not isinstance(self.content, list):
            raise self.expected("a list")
        return [replace(item, key=self.key) for item in self.content]

    def fields(self, allowed: Iterable[str] | None = None) -> "dict[str, Node]":
        """A mapping's values by key. With `allowed`, any other key is refused."""
        if not isinstance(self.content, dict):
            raise self.expected("'key: value' pairs")
        if allowed is not None:
            choices = list(allowed)
            for key, value in self.content.items():
                if key not in choices:
                    if ":" in key:
                        raise value.error(f"'{key}' needs a space after its colon")
                    hint = "; inside braces, quote a value that has commas" if value.content == "" else ""
                    raise value.error(f"{unknown('key', key, choices)}{hint}")
        return dict(self.content)


def read_document(path: Path, may_be_empty: bool = False) -> Node:
    """A file with nothing in it is refused, or if it `may_be_empty`, gives a null node."""
    text = read_text(path, MAX_DOCUMENT_BYTES)
    events = _refusing_thousands(path, text, _events(path, text))
    return _Composer(path, events).document(may_be_empty)


def _refusing_thousands(path: Path, text: str, events: Iterator[yaml.Event]) -> Iterator[yaml.Event]:
    """Passes the events on. Refuses `[1,024]`, which YAML reads as the two numbers 1 and 024."""
    previous = None
    for event in events:
        if isinstance(previous, yaml.ScalarEvent) and isinstance(event, yaml.ScalarEvent):
            assert previous.start_mark and event.end_mark
            typed = text[previous.start_mark.index : event.end_mark.index]
            if _THOUSANDS.fullmatch(typed):
                cause = f"inside brackets, {typed} is two numbers; write {typed.replace(',', '')} for one"
                raise _error(path, event.end_mark.line + 1, cause)
        previous = event
        yield event


def _events(path: Path, text: str) -> Iterator[yaml.Event]:
    """PyYAML's events, with each of its failures as one line."""
    line = 1
    try:
        for event in yaml.parse(text, yaml.SafeLoader):
            line = event.end_mark.line + 1 if event.end_mark else line
            yield event
    except (ValueError, OverflowError):  # PyYAML hands an escape such as \U99999999 to chr unchecked
        raise _error(path, line, "a quoted string at or after this line has an escape that is no character") from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _error(path, line, f"character {text[error.position]!r} is not allowed in UTF-8 YAML") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, text, error) from None


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> GpukitError:
    mark = error.problem_mark
    opening = error.context_mark
    assert mark is not None
    if text[mark.index : mark.index + 1] == "\t":
        return _error(path, mark.line + 1, "YAML takes spaces here, not a tab")
    if pasted := re.search(r"^[^#\n]*\xa0", text[: mark.index + 1], re.MULTILINE):
        return _error(path, text.count("\n", 0, pasted.end()) + 1, "YAML takes plain spaces, not no-break spaces")
    # An unclosed bracket or quote is only noticed further down.
    context = f" ({error.context} from line {opening.line + 1})" if opening and opening.line != mark.line else ""
    return _error(path, mark.line + 1, f"not valid YAML: {error.problem}{context}")


class _Composer:
    """Builds the tree from the parser's events, and stops at once when the document passes a limit."""

    def __init__(self, path: Path, events: Iterator[yaml.Event]) -> None:
        self.path = path
        self.events = events
        self.anchors: dict[str | None, tuple[Node, int]] = {}  # each with the number of values in it
        self.values = 0

    def document(self, may_be_empty: bool) -> Node:
        roots = [self.node(next(self.events), 1) for event in self.events if isinstance(event, yaml.DocumentStartEvent)]
        roots = [root for root in roots if not root.is_null]
        if not roots and may_be_empty:
            return Node(self.path, 1, "", is_null=True)
        if not roots:
            raise _error(self.path, 1, "the file is empty")
        if len(roots) > 1:
            raise roots[1].error("a second YAML document starts here; a file holds only one")
        return roots[0]

    def node(self, event: yaml.Event, depth: int) -> Node:
        assert isinstance(event, yaml.NodeEvent) and event.start_mark is not None
        line = event.start_mark.line + 1
        values_before = self.values
        if depth > MAX_DEPTH:
            raise _error(self.path, line, f"nested deeper than the limit of {MAX_DEPTH}")
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self.anchors:
                raise _error(self.path, line, f"*{event.anchor} names no anchor that is complete above it")
            node, size = self.anchors[event.anchor]
            self.count(size, line)
            return node
        tag = getattr(event, "tag", None)
        if tag and not tag.startswith(_STANDARD_TAGS):
            raise _error(self.path, line, f"the tag {tag} is not supported")
        self.count(1, line)
        if isinstance(event, yaml.ScalarEvent):
            is_quoted = bool(event.style)
            node = Node(self.path, line, event.value, is_null=not is_quoted and event.value in _NULLS)
        else:
            children = []
            while not isinstance(child := next(self.events), yaml.CollectionEndEvent):
                children.append(self.node(child, depth + 1))
            content = _paired(children) if isinstance(event, yaml.MappingStartEvent) else children
            node = Node(self.path, line, content)
        if event.anchor:
            self.anchors[event.anchor] = node, self.values - values_before
        return node

    def count(self, values: int, line: int) -> None:
        self.values += values
        if self.values > MAX_VALUES:
            raise _error(self.path, line, f"more than the limit of {MAX_VALUES} values, with aliases expanded")


def _paired(children: list[Node]) -> dict[str, Node]:
    """The mapping whose keys and values alternate in `children`.

    Its own keys win over those that `<<` merges in, and earlier merges win over later ones.
    """
    own: dict[str, Node] = {}
    for key, value in zip(children[::2], children[1::2], strict=True):
        name = key.text()
        if name in own:
            raise key.error(f"key '{name}' is given twice, first on line {own[name].line}")
        own[name] = replace(value, line=key.line, key=name)
    merged: dict[str, Node] = {}
    if (merge := own.pop("<<", None)) is not None:
        for source in reversed(merge.items() if merge.is_list else [merge]):
            merged |= source.fields()
    return merged | own
