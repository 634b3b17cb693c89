"""Checks the compatibility of JSON Schemas.

A new optional property counts as compatible, even where the earlier schema allowed any value under
that name. Without this exception, most schemas could never gain a field.
"""

from fractions import Fraction
from typing import Any

from lakestream.schemas import json_text
from lakestream.schemas.compatibility import CompatibilityCheck, at, subpath
from lakestream.schemas.errors import shorten
from lakestream.schemas.json import schema
from lakestream.schemas.json.schema import JsonSchema, Node, allowed_values, branches, size

# Keywords that are not interpreted: the reader may keep or drop them, but not add or change them.
_OPAQUE = ("pattern", "uniqueItems", "contains", "propertyNames", "not", "if", "then", "else")
_OPAQUE_BY_PROPERTY = ("dependencies", "dependentRequired", "dependentSchemas")
_TYPED_FORMATS = ("date", "time", "date-time")


class JsonCheck(CompatibilityCheck[Node]):
    """Checks that the reader's schema allows every value that the writer's does."""

    def __init__(self, reader: JsonSchema, writer: JsonSchema) -> None:
        super().__init__()
        self._reader, self._writer = reader, writer
        self._known_cases: dict[int, list[Node]] = {}

    def of_roots(self) -> list[str]:
        return self._of(self._reader.root, self._writer.root, "")

    def _of(self, reader: Any, writer: Any, path: str) -> list[str]:
        return self.problems(self._reader.flat(reader), self._writer.flat(writer), path)

    def compare(self, reader: Node, writer: Node, path: str) -> list[str]:
        self.spend(size(reader) + size(writer))
        if allowed_values(writer) == []:
            return []
        if len(cases := self._cases(self._writer, writer)) > 1 or branches(writer):
            return [problem for case in cases for problem in self.problems(reader, case, path)]
        if branches(reader):
            cases = self._cases(self._reader, reader)
            return min((self.problems(case, writer, path) for case in cases), key=len)
        kinds, admitted = (schema.types_of(node) or schema.TYPES for node in (writer, reader))
        readable = {*admitted, "integer"} if "number" in admitted else admitted
        if allowed_values(reader) == []:
            return [at(path, "it is no longer allowed")]
        if lost := [kind for kind in kinds if kind not in readable]:
            return [at(path, f"{' or '.join(lost)} cannot be read as {' or '.join(admitted)}")]
        found = [at(path, problem) for problem in _narrowed(reader, writer)]
        if "object" in kinds:
            found += self._objects(reader, writer, path)
        if "array" in kinds:
            found += self._arrays(reader, writer, path)
        return found

    def _cases(self, document: JsonSchema, node: Node) -> list[Node]:
        """A union's members, each merged with the keywords that stand beside the union."""
        if id(node) in self._known_cases:
            return self._known_cases[id(node)]
        if branches(node):
            common = {key: value for key, value in node.items() if key not in schema.UNIONS}
            made = [[common, document.flat(branch)] for branch in branches(node)]
        elif type(node.get("type")) is list:
            made = [[node, {"type": kind}] for kind in node["type"]]
        else:
            return [node]
        self.spend(sum(size(part) for parts in made for part in parts))
        # Compared pairs are cached by id(), so each case is built only once.
        cases = [parts[1] if not parts[0] else schema.merge(parts) for parts in made]
        return self._known_cases.setdefault(id(node), cases)

    def _objects(self, reader: Node, writer: Node, path: str) -> list[str]:
        wanted, written = reader.get("properties", {}), writer.get("properties", {})
        wanted_rest, written_rest = (n.get("additionalProperties", True) for n in (reader, writer))
        patterns = reader.get("patternProperties", {})
        found = [
            at(subpath(path, name), "it is required, and may not be written")
            for name in sorted(set(reader.get("required", ())) - set(writer.get("required", ())))
            if "default" not in self._reader.flat(wanted.get(name, True))
        ]
        for name, member in written.items():
            if name in wanted or not patterns:
                found += self._of(wanted.get(name, wanted_rest), member, subpath(path, name))
        if self._writer.flat(written_rest):
            for name in [name for name in wanted if name not in written]:
                found += self._of(wanted[name], written_rest, subpath(path, name))
        for pattern, member in writer.get("patternProperties", {}).items():
            found += self._of(patterns.get(pattern, wanted_rest), member, subpath(path, pattern))
        return found + self._of(wanted_rest, written_rest, subpath(path, "additionalProperties"))

    def _arrays(self, reader: Node, writer: Node, path: str) -> list[str]:
        (wanted, wanted_rest), (written, written_rest) = _items(reader), _items(writer)
        found = self._of(wanted_rest, written_rest, f"{path}[]")
        for index in range(max(len(wanted), len(written))):
            pair = (wanted[index:] or [wanted_rest])[0], (written[index:] or [written_rest])[0]
            found += self._of(*pair, f"{path}[{index}]")
        return found


def _items(node: Node) -> tuple[list[Any], Any]:
    """The schemas of an array's leading items, and the schema of the rest."""
    if type(node.get("items")) is list:
        return node["items"], node.get("additionalItems", True)
    return node.get("prefixItems", []), node.get("items", True)


def _narrowed(reader: Node, writer: Node) -> list[str]:
    found = []
    wanted, written = allowed_values(reader), allowed_values(writer)
    if wanted is not None and written is None:
        found.append("its values are limited by an enum or a const")
    elif wanted is not None and written is not None:
        lost = {*map(json_text.canonical, written)} - {*map(json_text.canonical, wanted)}
        if lost:
            found.append(f"the enum lacks {shorten(b', '.join(sorted(lost)).decode())}")
    for keyword, wanted_value in reader.items():
        value = writer.get(keyword)
        if keyword in schema.LOWER_BOUNDS:
            kept = value is not None and value >= wanted_value
        elif keyword in schema.UPPER_BOUNDS:
            kept = value is not None and value <= wanted_value
        elif keyword == "multipleOf":
            kept = value == wanted_value or _divides(wanted_value, value)
        elif keyword in _OPAQUE_BY_PROPERTY and type(wanted_value) is dict:
            rules = value if type(value) is dict else {}
            kept = all(rules.get(name) == rule for name, rule in wanted_value.items())
        else:
            typed = keyword == "format" and wanted_value in _TYPED_FORMATS
            kept = (keyword not in _OPAQUE and not typed) or value == wanted_value
        if not kept and wanted_value is not False:
            found.append(f"`{keyword}` is new or stricter")
    return found


def _divides(step: Any, number: Any) -> bool:
    if number is None or not all(1e-30 < abs(value) < 1e30 for value in (step, number)):
        return False
    return Fraction(str(float(number))) % Fraction(str(float(step))) == 0
