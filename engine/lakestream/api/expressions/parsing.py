"""Checks an expression on DuckDB's own parse tree, and turns it into the SQL that is evaluated.

Only the kinds of node that are named here pass. The SQL is written from the checked tree, in which
every field has become a numbered input, so neither the user's text nor a field's name is run.
"""

import functools
import json
import math
import re
from dataclasses import dataclass
from typing import Any

from lakestream.api.errors import InvalidArgument
from lakestream.api.expressions import database, functions, patterns, sizes
from lakestream.api.expressions.functions import SMALL, Argument
from lakestream.api.expressions.sizes import FieldPath, Size

MAX_EXPRESSION_LENGTH = 4096
MAX_EXPRESSION_DEPTH = 100
MAX_EXPRESSION_NODES = 5000
HEADER = "header()"  # The first step of the path of a header's value. The second is its name.

_Node = dict[str, Any]
_TOO_DEEP = f"it is nested more than {MAX_EXPRESSION_DEPTH} deep"
_KINDS = {
    "SUBQUERY": "a subquery",
    "PARAMETER": "a parameter",
    "STAR": "* or COLUMNS",
    "LAMBDA": "a lambda or -> (for JSON, use ->> or json_extract)",
    "POSITIONAL_REFERENCE": "a column's number",
}
_CLAUSES = {
    "from_table": "FROM",
    "where_clause": "WHERE",
    "modifiers": "DISTINCT, ORDER BY or LIMIT",
    "cte_map": "WITH",
    "having": "HAVING",
    "qualify": "QUALIFY",
    "sample": "USING SAMPLE",
    **dict.fromkeys(("group_expressions", "group_sets", "aggregate_handling"), "GROUP BY"),
}
# SQL spells these functions as it spells a column.
_BARE_FUNCTIONS = re.compile(
    "current_(date|time|timestamp|user|role|schema|catalog)|localtime(stamp)?|session_user", re.I
)
_TESTS = (
    "OPERATOR_NOT",
    "OPERATOR_IS_NULL",
    "OPERATOR_IS_NOT_NULL",
    "COMPARE_IN",
    "COMPARE_NOT_IN",
)
_CHOICES = ("OPERATOR_COALESCE", "OPERATOR_TRY", "ARRAY_EXTRACT", "ARRAY_SLICE", "STRUCT_EXTRACT")


@dataclass(frozen=True, eq=False)
class Expression:
    """An expression that may be evaluated."""

    sql: str  # Over the columns c0, c1 and so on.
    inputs: tuple[FieldPath, ...]  # What those columns hold.
    size: Size
    peak: Size  # Of any part of it.
    is_cast: bool
    follows_input: bool  # Its type is that of a field, whatever that may be.
    searches: bool  # Its time may grow faster than its inputs do.
    searched: Size  # The longest text on which it may take quadratic time.
    is_costly: bool


def parse(text: str) -> Expression:
    """Raises `InvalidArgument`, naming what is not allowed."""
    if len(text) > MAX_EXPRESSION_LENGTH:
        raise InvalidArgument(f"it is longer than {MAX_EXPRESSION_LENGTH} characters")
    if isinstance(found := _parsed(text), str):
        raise InvalidArgument(found)
    return found


@functools.lru_cache(maxsize=4096)
def _parsed(text: str) -> Expression | str:
    if not text.strip():
        return "it is empty"
    if re.search("[\0\ud800-\udfff]", text):
        return "it has a character that is not text"
    try:
        _refuse_cases_of_cases(text)
        tree, checker = _tree(text), _Checker()
        root = _only_expression(tree)
        size = checker.visit(root, 0, 1).size
    except InvalidArgument as error:
        return str(error)
    except RecursionError:
        return _TOO_DEEP
    sql = _call("json_deserialize_sql({})", json.dumps(tree)).removeprefix("SELECT ")
    is_cast = root["class"] == "CAST"
    follows = root["class"] in ("COLUMN_REF", "CASE") or root["type"] in _CHOICES
    follows |= root.get("function_name") in functions.CHOOSERS
    costs = checker.searches, checker.searched, checker.is_costly
    return Expression(sql, tuple(checker.inputs), size, checker.peak, is_cast, follows, *costs)


def _call(call: str, argument: str) -> str:
    """Evaluates a call that has `{}` in the place of one text."""
    # A parameter would make DuckDB's client import pandas.
    quoted = argument.replace("'", "''")
    with database.connect() as connection:
        return str(connection.execute("SELECT " + call.format(f"'{quoted}'")).fetchall()[0][0])


def _tree(text: str) -> _Node:
    tree: _Node = json.loads(_call("json_serialize_sql({})", f"SELECT {text}"))
    if tree["error"]:
        if tree["error_type"] == "not implemented" and ";" in text:
            raise InvalidArgument("a second statement is not allowed")
        raise InvalidArgument(f"it is no SQL expression: {tree['error_message'][:200]}")
    return tree


def _expression(text: str) -> _Node:
    node: _Node = _tree(text)["statements"][0]["node"]["select_list"][0]
    return node


def _refuse_cases_of_cases(text: str) -> None:
    """The parser copies the x of `CASE x` for each WHEN, so nesting those is exponential."""
    import duckdb

    data, in_operand = text.encode(), False
    for start, kind in duckdb.tokenize(text):
        word = re.match(rb"\w*", data[start:]) if kind == duckdb.token_type.keyword else None
        if word and word[0].lower() in (b"case", b"when"):
            if in_operand and word[0].lower() == b"case":
                raise InvalidArgument("a CASE between CASE and its first WHEN is not allowed")
            in_operand = word[0].lower() == b"case"


def _only_expression(tree: _Node) -> _Node:
    if len(tree["statements"]) != 1:
        raise InvalidArgument("a second statement is not allowed")
    query, bare = tree["statements"][0]["node"], _tree("1")["statements"][0]["node"]
    if query["type"] != bare["type"]:
        raise InvalidArgument("UNION, EXCEPT or INTERSECT is not allowed")
    for part, value in query.items():
        if part != "select_list" and value != bare.get(part):
            raise InvalidArgument(f"{_CLAUSES.get(part, part)} is not allowed")
    if len(query["select_list"]) != 1:
        raise InvalidArgument("it must be one expression, and not several")
    root: _Node = query["select_list"][0]
    if root["alias"]:
        raise InvalidArgument(f"the alias {root['alias']!r} is not allowed")
    return root


def _literal(node: _Node) -> str | int | None:
    if node["class"] != "CONSTANT" or node["value"]["type"]["id"] == "DECIMAL":
        return None
    value = node["value"].get("value")
    return value if type(value) in (str, int) else None


def _path(node: _Node) -> FieldPath | None:
    """The field that a node names, as in `items[1].sku`, if it does nothing else."""
    if node["class"] == "COLUMN_REF":
        return tuple(node["column_names"])
    if node["type"] in ("ARRAY_EXTRACT", "STRUCT_EXTRACT"):
        parent, step = _path(node["children"][0]), _literal(node["children"][1])
        return (*parent, step) if parent and step is not None else None
    return None


def _become(node: _Node, other: _Node) -> None:
    alias = node["alias"]
    node.clear()
    node.update(other, alias=alias)


class _Checker:
    """Walks one tree, and replaces its fields by inputs."""

    def __init__(self) -> None:
        self.inputs: dict[FieldPath, int] = {}
        self.peak, self.searched, self._nodes = Size(), Size(), 0
        self.searches = self.is_costly = False

    def visit(self, node: _Node, depth: int, copies: int) -> Argument:
        """`copies` is how often the macros around the node repeat it."""
        self._nodes += copies
        if depth > MAX_EXPRESSION_DEPTH:
            raise InvalidArgument(_TOO_DEEP)
        if self._nodes > MAX_EXPRESSION_NODES:
            raise InvalidArgument(f"written out, it has more than {MAX_EXPRESSION_NODES} parts")
        name = node.get("function_name") or node["type"].removeprefix("OPERATOR_")
        found = self._argument(node, depth + 1, copies)
        if excess := found.size.excess:
            raise InvalidArgument(f"{name} could give {excess}")
        self.peak = sizes.largest([self.peak, found.size])
        return found

    def _argument(self, node: _Node, depth: int, copies: int) -> Argument:
        def size_of(*parts: _Node, times: int = 1) -> Size:
            return sizes.largest([self.visit(part, depth, copies * times).size for part in parts])

        if path := _path(node):
            if _BARE_FUNCTIONS.fullmatch(str(path[0])):
                raise InvalidArgument(f"the function {path[0]} is not allowed")
            return self._input(node, path)
        match node["class"]:
            case "CONSTANT":
                if node["value"].get("value") in (math.inf, -math.inf):
                    raise InvalidArgument("a number is too large")
                value = _literal(node)
                size = Size(len(value.encode())) if isinstance(value, str) else SMALL
                return Argument(size, value, Size(abs(value)) if isinstance(value, int) else None)
            case "FUNCTION":
                return self._function(node, depth, copies)
            case "CAST":
                growth, inner = (
                    _growth_to(node["cast_type"]),
                    self.visit(node["child"], depth, copies),
                )
                count = inner.most if node["cast_type"]["id"].endswith(("INT", "INTEGER")) else None
                return Argument(inner.size * growth if growth else SMALL, most=count)
            case "CASE":
                size_of(*(check["when_expr"] for check in node["case_checks"]))
                results = (check["then_expr"] for check in node["case_checks"])
                return Argument(size_of(*results, node["else_expr"]))
            case "OPERATOR" if node["type"] in _CHOICES:
                return Argument(size_of(*node["children"]))
            case "OPERATOR" if node["type"] == "ARRAY_CONSTRUCTOR":
                return Argument(sizes.total(map(size_of, node["children"])) * 2)
            case "OPERATOR" if node["type"] in _TESTS:
                size_of(*node["children"])
            case "CONJUNCTION":
                size_of(*node["children"])
            case "COMPARISON":
                size_of(node["left"], node["right"])
            case "BETWEEN":
                size_of(node["input"], node["lower"], node["upper"], times=2)
            case "WINDOW":
                raise InvalidArgument(f"the window function {node['function_name']} is not allowed")
            case kind:
                named = _KINDS.get(kind) or node["type"].removeprefix("OPERATOR_")
                raise InvalidArgument(f"{named} is not allowed")
        return Argument(SMALL)

    def _input(self, node: _Node, path: FieldPath, reading: str = "{}") -> Argument:
        number = self.inputs.setdefault(path, len(self.inputs))
        _become(node, _expression(reading.format(f"c{number}")))
        return Argument(Size(8, {path: 1}))

    def _function(self, node: _Node, depth: int, copies: int) -> Argument:
        name, children = node["function_name"].lower(), node["children"]
        if node["catalog"] or node["schema"] not in ("", "main"):
            raise InvalidArgument(f"{node['schema']}.{name} is not allowed; write {name}(...)")
        if name == "header":
            if len(children) != 1 or not isinstance(header := _literal(children[0]), str):
                raise InvalidArgument("header needs one name in single quotes")
            return self._input(node, (HEADER, header), "decode({})")
        if name not in functions.FUNCTIONS:
            raise InvalidArgument(f"the function {name} is not allowed")
        if (
            node["filter"]
            or node["distinct"]
            or node["export_state"]
            or node["order_bys"]["orders"]
        ):
            raise InvalidArgument(f"{name} takes no DISTINCT, ORDER BY, FILTER or EXPORT_STATE")
        if name != "struct_pack" and any(child["alias"] for child in children):
            raise InvalidArgument(f"{name} takes no named arguments")
        copies *= 3 if name in functions.MACROS else 1
        given = [self.visit(child, depth, copies) for child in children]
        first = functions.LITERALS_FROM.get(name, len(given))
        for index, each in enumerate(given):
            needed = index >= first or (index == 0 and name in functions.FIRST_IS_LITERAL)
            if needed and each.literal is None:
                raise InvalidArgument(f"argument {index + 1} of {name} must be a literal")
        try:
            size = functions.FUNCTIONS[name](given)
        except InvalidArgument as error:
            raise InvalidArgument(f"{name} {error}") from None
        _probe(name, given)
        searches, is_quadratic = patterns.cost_of(name, given)
        self.searches |= searches
        if is_quadratic:
            self.searched = sizes.largest([self.searched, given[0].size])
        self.is_costly |= name in functions.COSTLY
        if name in functions.LIKES:
            _without_backtracking(node, name, [str(each.literal) for each in given[1:]])
        if name in ("lpad", "rpad"):  # They take no BIGINT, which is what a length is.
            children[1] = _expression("NULL::INTEGER") | {"child": children[1]}
        size += Size(sum(len(child["alias"].encode()) for child in children))
        return Argument(size, most=_count_of(name, given))


def _probe(name: str, given: list[Argument]) -> None:
    import duckdb

    index, call = functions.PROBES.get(name, (len(given), ""))
    if index < len(given):
        try:
            _call(f"{call} IS NULL", str(given[index].literal))
        except duckdb.Error as error:
            said = str(error).partition("\n")[0].partition(" Error: ")[2][:200]
            raise InvalidArgument(f"argument {index + 1} of {name} is wrong: {said}") from None


def _count_of(name: str, given: list[Argument]) -> Size | None:
    if name in functions.LENGTHS and given:
        return given[0].size
    counts = [each.most for each in given if each.most is not None]
    if name in ("+", "-", "greatest", "least") and len(counts) == len(given):
        return sizes.total(counts)
    return None


def _growth_to(type_: _Node) -> int:
    name, info = type_["id"], type_["type_info"] or {}
    if name == "UNBOUND":
        name = str(info.get("name")).upper()
        if name != "JSON":
            raise InvalidArgument(f"the type {name} is not allowed")
    if name not in functions.TYPES or info.get("user_type_modifiers"):
        raise InvalidArgument(f"the type {name} is not allowed")
    inner = _growth_to(info["child_type"]) if name == "LIST" else 1
    return functions.TYPES[name] * max(inner, 1)


def _without_backtracking(node: _Node, name: str, literals: list[str]) -> None:
    """Makes a regular expression of a LIKE, whose time grows with each % by the text's length."""
    if not literals or literals[0].rstrip("%").count("%") < 2:
        return
    pattern, escape = literals[0], "".join(literals[1:2])
    parts = re.findall(f"{re.escape(escape)}.|." if escape else ".", pattern, re.DOTALL)
    wildcards = {"%": ".*", "_": "."}
    regexp = "".join(wildcards.get(part) or f"\\x{{{ord(part[-1]):x}}}" for part in parts)
    flags = "si" if "*" in name or "ilike" in name else "s"
    call = _expression(f"regexp_full_match(NULL, '{regexp}', '{flags}')")
    call["children"][0] = node["children"][0]
    if name.startswith(("!", "not_")):
        call = _expression("NOT NULL") | {"children": [call]}
    _become(node, call)
