"""Turns a YAML or JSON file into the values that kubectl would send, and the line of each field.

JSON is read as the YAML that it is, so one parser serves every file and standard input.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from lakestream.api.units import MIB
from lakestream_operator.resources.parsing import FieldPath

STDIN = Path("-")
MAX_FILE_BYTES = 64 * MIB
MAX_DEPTH = 100
MAX_EXPANSION = 100_000  # The values that aliases may add to a document, beyond its length.

_TOO_DEEP = f"is nested more than {MAX_DEPTH} deep"
_HINTS = {
    "\t": "indent with spaces, not tabs",
    "\N{NO-BREAK SPACE}": "replace the no-break space on or above this line with a plain one",
    "```": "remove the Markdown fence",
}
_TAG = "tag:yaml.org,2002:"
_NOT_TEXT = ("null", "bool", "int", "float")
# What kubectl takes and libyaml does not. No replacement moves anything to another line.
_RESPELLINGS = (
    (r"\r\n?", "\n"),
    # Files that were joined with `cat` have a byte order mark at the start of each.
    (r"(?m)^\ufeff+", ""),
    # JSON values that follow one another, as jq prints them, are documents of their own.
    (r"([}\]]\s*\n)(?=[{\[])", r"\1--- "),
    # JSON escapes an emoji as a surrogate pair. A noncharacter hides it until `_string`.
    (r"\\u([dD][89abAB][0-9a-fA-F]{2})\\u([dD][c-fC-F][0-9a-fA-F]{2})", r"\\uFDD0\1\2"),
)
# Text to JSON, but line breaks to libyaml, which would fold them. These are hidden likewise.
_BREAKS, _HIDDEN_BREAKS = "\x85\u2028\u2029", "\ufdd1\ufdd2\ufdd3"


class UnreadableFile(Exception):
    """A file is not YAML or JSON, or passes a limit. `line` says where."""

    def __init__(self, message: str, line: int = 1) -> None:
        super().__init__(message)
        self.line = line


class _Decoder(yaml.reader.Reader):
    """PyYAML's decoding of bytes: UTF-16 after its byte order mark, and otherwise UTF-8."""

    def check_printable(self, data: str) -> None:
        """Left to the parser, whose error gives a position in the text."""


class _Loader(yaml.CSafeLoader):
    """libyaml, which unlike the pure Python loader takes JSON that is indented with tabs."""


# JSON and kubectl read 1e3 as a number, short of an overflow. YAML 1.1 would want 1.0e+3.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d\d?$"), None)


def read_documents(file: Path) -> Iterator[tuple[Any, dict[FieldPath, int]]]:
    """Yields each document with its fields' lines, and raises at the first that is not YAML."""
    text = _text(file).translate(str.maketrans(_BREAKS, _HIDDEN_BREAKS))
    for pattern, replacement in _RESPELLINGS:
        text = re.sub(pattern, replacement, text)
    try:
        depth = 0
        for event in yaml.parse(text, _Loader):  # libyaml's composer recurses without a limit.
            depth += isinstance(event, yaml.CollectionStartEvent)
            depth -= isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH:
                raise UnreadableFile(_TOO_DEEP, getattr(event.start_mark, "line", 0) + 1)
        for node in yaml.compose_all(text, _Loader):
            document = _Document(node)
            yield document.value(node, ()), document.lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        line = min(mark.line, text.rstrip().count("\n")) if mark else 0
        near = "\n".join(text.split("\n")[max(line - 1, 0) : line + 1])
        hint = next((f"; {hint}" for sign, hint in _HINTS.items() if sign in near), "")
        raise UnreadableFile(f"invalid YAML: {error.problem}{hint}", line + 1) from None
    except yaml.reader.ReaderError as error:
        line = text.encode().count(b"\n", 0, error.position) + 1
        raise UnreadableFile("invalid YAML: it holds a control character", line) from None


def _text(file: Path) -> str:
    try:
        with open(sys.stdin.fileno() if file == STDIN else file, "rb", closefd=file != STDIN) as f:
            data = f.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UnreadableFile(f"cannot be read: {error.strerror}") from None
    if len(data) > MAX_FILE_BYTES:
        raise UnreadableFile(f"is larger than {MAX_FILE_BYTES // MIB} MiB; split it")
    try:
        return str(_Decoder(data).prefix(len(data))).removesuffix("\0")
    except yaml.reader.ReaderError as error:
        line = data.count(b"\n", 0, error.position) + 1
        raise UnreadableFile("is not UTF-8 or UTF-16 text; save it as UTF-8", line) from None


def _line(node: yaml.Node) -> int:
    return int(node.start_mark.line) + 1


def _string(node: yaml.Node) -> str:
    """A scalar's text, with what was hidden from libyaml put back."""
    text = node.value.translate(str.maketrans(_HIDDEN_BREAKS, _BREAKS))
    text = re.sub(r"\\uFDD0(\w{4})(\w{4})", r"\\u\1\\u\2", text)  # Here they were no escapes.
    return re.sub(
        r"\ufdd0([0-9a-fA-F]{8})",
        lambda m: bytes.fromhex(m[1]).decode("utf-16-be", "replace"),
        text,
    )


class _Document:
    """Turns YAML nodes into the JSON values that kubectl would send."""

    def __init__(self, root: yaml.Node) -> None:
        self.lines: dict[FieldPath, int] = {(): _line(root)}
        self._values_left = root.end_mark.index - root.start_mark.index + MAX_EXPANSION
        self._scalars = yaml.constructor.SafeConstructor()

    def value(self, node: yaml.Node, path: FieldPath) -> Any:
        self._count(node, len(path))
        if isinstance(node, yaml.MappingNode):
            mapping = {}
            for name, (key, item) in self._entries(node, len(path)).items():
                self.lines[*path, name] = _line(key)
                mapping[name] = self.value(item, (*path, name))
            return mapping
        if isinstance(node, yaml.SequenceNode):
            for index, item in enumerate(node.value):
                self.lines[*path, index] = _line(item)
            return [self.value(item, (*path, index)) for index, item in enumerate(node.value)]
        # Dates and base-60 numbers are plain strings to Kubernetes.
        if node.tag.removeprefix(_TAG) in _NOT_TEXT and ":" not in node.value:
            try:
                return self._scalars.construct_object(node)
            except (ValueError, KeyError, IndexError):
                raise UnreadableFile("invalid YAML: a value does not fit", _line(node)) from None
        return _string(node)

    def _entries(self, node: yaml.Node, depth: int) -> dict[str, tuple[yaml.Node, yaml.Node]]:
        self._count(node, depth)
        if not isinstance(node, yaml.MappingNode):
            raise UnreadableFile("invalid YAML: << merges mappings only", _line(node))
        merged: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        own: dict[str, tuple[yaml.Node, yaml.Node]] = {}
        for key, item in node.value:
            if key.tag == f"{_TAG}merge":
                for other in item.value if isinstance(item, yaml.SequenceNode) else [item]:
                    merged = self._entries(other, depth + 1) | merged
            elif not isinstance(key, yaml.ScalarNode):
                message = "invalid YAML: a key must be text; is this an unrendered template?"
                raise UnreadableFile(message, _line(key))
            elif (name := _string(key)) in own:
                raise UnreadableFile(f"{name} is given twice; is a --- missing?", _line(key))
            else:
                own[name] = key, item
        return merged | own

    def _count(self, node: yaml.Node, depth: int) -> None:
        self._values_left -= 1
        if depth > MAX_DEPTH:
            raise UnreadableFile(_TOO_DEEP, _line(node))
        if self._values_left < 0:
            message = f"its aliases add more than {MAX_EXPANSION:,} values"
            raise UnreadableFile(message, self.lines[()])
