"""Derives the definition of a table's successor from the server's own text of the table.

So an adopted table keeps its order, TTL, settings, indexes, defaults and computed columns.
"""

import re

import pyarrow as pa

from lakestream.api.policy import TableIdentifier
from lakestream.tables.sink import CommitConflict, Layout, TableUnusable
from lakestream.tables.sinks.clickhouse import ddl, types
from lakestream.tables.sinks.clickhouse.server import Server, literal
from lakestream.tables.sinks.clickhouse.state import TableState

_TOKEN = re.compile(rf"{ddl.QUOTED.pattern}|[(),]")
_TEXT = r"'(?:[^'\\]|\\.)*'"
_REPLICA_PATH = re.compile(rf"^((?:Replicated|Shared)\w+\(){_TEXT}, {_TEXT}(?:, )?")
_NO_MERGES = "max_bytes_to_merge_at_max_space_in_pool"


class Definition:
    """A table's columns, indexes and engine."""

    def __init__(self, server: Server, name: TableIdentifier, state: TableState) -> None:
        database = literal(name.namespace)
        found = server.rows(
            "SELECT create_table_query,"
            f" (SELECT any(engine) FROM system.databases WHERE name = {database})"
            f" FROM system.tables WHERE database = {database} AND name = {literal(name.name)}"
        )
        if not found or TableState.read(server, name) != state:
            raise CommitConflict("the table was altered meanwhile")
        ((statement, database_engine),) = found
        if state.engine.startswith("Replicated") and database_engine != "Replicated":
            raise TableUnusable(
                "the table has to be exchanged for a copy, to change a column's type or to be "
                "emptied, and its other replicas would keep the old one: move it to a Replicated "
                "database, or make that change on all replicas yourself"
            )
        self._state, self._elements = state, _elements(statement)
        # Without a path of its own, a replicated table gets one from its uuid.
        self._engine = _REPLICA_PATH.sub(r"\1", state.engine_full)

    @property
    def text(self) -> str:
        return f"({', '.join(self._elements)}) ENGINE = {self._engine}"

    @property
    def frozen(self) -> str:
        """The definition of a table that can take this one's parts, and never merges them."""
        text = re.sub(rf"\b{_NO_MERGES} = '?\w+'?", f"{_NO_MERGES} = 0", self.text)
        return text if _NO_MERGES in text else f"{text}, {_NO_MERGES} = 0"

    def successor(self, schema: pa.Schema, key: tuple[str, ...]) -> str:
        """Return the definition with the columns of `schema`, and with a new fence."""
        state, old = self._state, self._state.schema
        comment = state.own_comment or ddl.TableComment("")
        names = [types.field_name(column.name) for column in state.columns]
        elements = dict(zip(names, self._elements, strict=False))
        others = self._elements[len(names) :]
        for at, field in enumerate(schema):
            if field.name not in old.names:
                state.check_free(field.name)
                names.insert(names.index(schema.names[at - 1]) + 1 if at else 0, field.name)
            elif ddl.same_column(old.field(field.name), field):
                continue
            elements[field.name] = ddl.column(field, comment.compression)
        columns = [elements[name] for name in names if name != state.fence]
        engine = self._engine
        if comment.partition_by or comment.sort_by:  # Their expressions depend on the types.
            layout = Layout(key, comment.partition_by, comment.sort_by)
            blanked = ddl.QUOTED.sub(lambda found: "_" * len(found[0]), engine)
            start, end = (
                re.split(words, blanked)[0]
                for words in (" PARTITION BY | ORDER BY ", " TTL | SETTINGS ")
            )
            engine = engine[: len(start)] + ddl.arrangement(schema, layout) + engine[len(end) :]
        return f"({', '.join([*columns, ddl.fence(), *others])}) ENGINE = {engine}"

    def carried(self, schema: pa.Schema) -> list[str]:
        """Return the columns outside the schema whose stored values the successor must get.

        A column that is computed from a retyped one is computed anew.
        """
        state, old = self._state, self._state.schema
        retyped = [f.name for f in old if not ddl.same_column(f, schema.field(f.name))]
        uses = [re.compile(rf"(?<!\w){re.escape(types.stored_name(n))}(?!\w)") for n in retyped]
        known = {*old.names, ddl.VERSION, ddl.DELETED}
        return [
            column.name
            for column, text in zip(state.columns, self._elements, strict=False)
            if types.field_name(column.name) not in known
            and column.default_kind not in ("ALIAS", "EPHEMERAL")
            and not any(use.search(text.partition(" MATERIALIZED ")[2]) for use in uses)
        ]

    def materialized(self, schema: pa.Schema) -> list[str]:
        """Return the definitions of the carried columns that no insert may name."""
        carried = self.carried(schema)
        return [
            text
            for column, text in zip(self._state.columns, self._elements, strict=False)
            if column.name in carried and column.default_kind == "MATERIALIZED"
        ]


def as_default(materialized: str) -> str:
    """Return the definition of a `MATERIALIZED` column as one that an insert may name."""
    keyword = re.compile(rf"{ddl.QUOTED.pattern}| MATERIALIZED ")
    return keyword.sub(lambda found: " DEFAULT " if found[0][0] == " " else found[0], materialized)


def _elements(statement: str) -> list[str]:
    """Split what CREATE TABLE lists: the columns in their order, then indexes and the like."""
    elements, depth, start = [], 0, 0
    for token in _TOKEN.finditer(statement):
        if depth == 1 and token[0] in (",", ")"):
            elements.append(statement[start : token.start()].strip())
            if token[0] == ")":
                break
        depth += (token[0] == "(") - (token[0] == ")")
        if depth == 1 and token[0] in ("(", ","):
            start = token.end()
    return elements
