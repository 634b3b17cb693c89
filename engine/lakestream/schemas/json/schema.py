"""Parses and checks a JSON Schema. It fetches nothing, and runs no `pattern`, which could hang."""

from collections.abc import Iterator, Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import unquote, urljoin

from lakestream.schemas import json_text
from lakestream.schemas.errors import InvalidSchema, shorten

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
UNIONS = ("oneOf", "anyOf")
LOWER_BOUNDS = ("minimum", "exclusiveMinimum", "minLength", "minItems", "minProperties")
UPPER_BOUNDS = ("maximum", "exclusiveMaximum", "maxLength", "maxItems", "maxProperties")

_ONE_SCHEMA = (
    *("items", "additionalItems", "contains", "additionalProperties", "propertyNames"),
    *("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
_MANY_SCHEMAS = (*UNIONS, "allOf", "prefixItems")
_NAMED_SCHEMAS = ("properties", "patternProperties", "definitions", "$defs", "dependentSchemas")
_KEYWORD_KINDS: dict[str, tuple[type, ...]] = {
    **dict.fromkeys((*_MANY_SCHEMAS, "enum", "required"), (list,)),
    **dict.fromkeys(_NAMED_SCHEMAS, (dict,)),
    **dict.fromkeys(("$ref", "$id", "$anchor", "pattern", "format", "title"), (str,)),
    **dict.fromkeys((*LOWER_BOUNDS, *UPPER_BOUNDS, "multipleOf"), (int, Decimal, bool)),
}
_VALUE_TYPES = {bool: "boolean", int: "integer", str: "string", list: "array", dict: "object"}
_MAX_MERGED_KEYWORDS = 1_000_000
_MAX_CHAIN = 64

Node = dict[str, Any]
_ANYTHING: Node = {}
_NOTHING: Node = {"enum": []}


class JsonSchema:
    """A schema with every `$ref` resolved, within itself or among its references."""

    def __init__(self, definition: str, imports: Mapping[str, str]) -> None:
        self.root = json_text.parse_schema(definition)
        self._named: dict[str, Any] = {"": self.root}
        self._targets: dict[int, Any] = {}
        self._flat: dict[int, Node] = {}
        self._kept: list[Node] = []
        self._seen: set[int] = set()
        self._budget = _MAX_MERGED_KEYWORDS
        self._named |= {name: json_text.parse_schema(source) for name, source in imports.items()}
        documents = list(self._named.items())  # `_scan` adds to it.
        try:
            pending = [ref for uri, doc in documents for ref in self._scan(doc, uri)]
            while pending:
                node, base = pending.pop()
                self._targets[id(node)], uri = self._resolve(node["$ref"], base)
                pending += self._scan(self._targets[id(node)], uri)
        except ValueError as error:
            raise InvalidSchema(f"a URI in it is malformed: {shorten(error)}") from None
        self.flat(self.root)

    def flat(self, node: Any, chain: tuple[int, ...] = ()) -> Node:
        """Returns the node with its `$ref` and `allOf` merged in, as the same object each time."""
        if type(node) is bool:
            return _ANYTHING if node else _NOTHING
        if "$ref" not in node and "allOf" not in node:
            return node  # type: ignore[no-any-return]
        if id(node) in self._flat:
            return self._flat[id(node)]
        if id(node) in chain or len(chain) > _MAX_CHAIN:
            raise InvalidSchema("its $ref or allOf keywords go round in a circle, or too far")
        parts = ([self._targets[id(node)]] if "$ref" in node else []) + node.get("allOf", [])
        flats = [self.flat(part, (*chain, id(node))) for part in parts]
        own = {key: value for key, value in node.items() if key not in ("$ref", "allOf")}
        if own or len(flats) != 1:
            self._budget -= sum(map(size, flats))
            if self._budget < 0:
                raise InvalidSchema("its $ref and allOf keywords unfold into too much")
            flats = [merge([*flats, own])]
        self._kept.append(node)  # Kept alive, so that no other node gets its id().
        return self._flat.setdefault(id(node), flats[0])

    def _scan(self, node: Any, base: str) -> Iterator[tuple[Node, str]]:
        """Checks keywords, records each `$id` and `$anchor`, and yields nodes with a `$ref`."""
        if type(node) is bool or id(node) in self._seen:
            return
        if type(node) is not dict:
            raise InvalidSchema(f"expected a schema, found {_excerpt(node)}")
        self._seen.add(id(node))
        _check_keywords(node)
        if name := node.get("$id"):
            self._named.setdefault(_join(base, name).rstrip("#"), node)
            base = _join(base, name).partition("#")[0]
        if "$anchor" in node:
            self._named.setdefault(f"{base}#{node['$anchor']}", node)
        if "$ref" in node:
            yield node, base
        for keyword, value in node.items():
            if keyword in _NAMED_SCHEMAS:
                value = list(value.values())
            elif keyword in _ONE_SCHEMA and not (keyword == "items" and type(value) is list):
                value = [value]
            elif keyword not in (*_MANY_SCHEMAS, "items"):
                continue
            for child in value:
                yield from self._scan(child, base)

    def _resolve(self, ref: str, base: str) -> tuple[Any, str]:
        # A registry's reference is named by the text of the `$ref`, whatever the base is.
        for target in _join(base, ref), ref:
            uri, _, pointer = target.partition("#")
            if target in self._named:
                return self._named[target], uri
            if uri not in self._named or pointer[:1] not in ("", "/"):
                continue
            node = self._named[uri]
            try:
                for step in unquote(pointer).split("/")[1:]:
                    key = step.replace("~1", "/").replace("~0", "~")
                    node = node[int(key) if type(node) is list else key]
            except (LookupError, TypeError, ValueError):
                continue
            return node, uri
        raise InvalidSchema(
            f"$ref {shorten(ref)} is neither in the schema nor among its references"
        )


def _excerpt(value: Any) -> str:
    return shorten(json_text.canonical(value).decode())


def _join(base: str, ref: str) -> str:
    return base + ref if ref.startswith("#") else urljoin(base, ref)


def _check_keywords(node: Node) -> None:
    for keyword, value in node.items():
        if type(value) not in _KEYWORD_KINDS.get(keyword, (type(value),)):
            raise InvalidSchema(f"`{keyword}` cannot be {_excerpt(value)}")
    if any(type(name) is not str for name in node.get("required", ())):
        raise InvalidSchema("`required` must list names")
    declared = node.get("type", [])
    for name in declared if type(declared) is list else [declared]:
        if name not in TYPES:
            raise InvalidSchema(f"{shorten(name)} is not a type; use one of {', '.join(TYPES)}")


def merge(parts: list[Node]) -> Node:
    """Merges schemas. Properties and `required` add up; of any other keyword, the last counts."""
    merged: Node = {}
    properties: Node = {}
    required: list[str] = []
    for part in parts:
        merged |= part
        required += part.get("required", ())
        for name, member in part.get("properties", {}).items():
            both = name in properties
            properties[name] = {"allOf": [properties[name], member]} if both else member
    return merged | {k: v for k, v in [("properties", properties), ("required", required)] if v}


def size(node: Node) -> int:
    return len(node) + sum(len(value) for value in node.values() if type(value) in (list, dict))


def allowed_values(node: Node) -> list[Any] | None:
    return [node["const"]] if "const" in node else node.get("enum")


def types_of(node: Node) -> list[str] | None:
    """The types that a result of `flat` allows, or None if it does not say."""
    if "type" in node:
        return list(dict.fromkeys(node["type"])) if type(node["type"]) is list else [node["type"]]
    values = allowed_values(node)
    if values is None:
        return None
    kinds = ("null" if v is None else _VALUE_TYPES.get(type(v), "number") for v in values)
    return list(dict.fromkeys(kinds))


def branches(node: Node) -> list[Any]:
    return [branch for keyword in UNIONS for branch in node.get(keyword, ())]
