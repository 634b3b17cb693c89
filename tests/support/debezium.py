"""The records that Debezium sends for a PostgreSQL table with the default replica identity.

tests/ecosystem/debezium/ holds the real connectors to the same results.
"""

import itertools
import json

from tests.support.lake import T0, record

UNCHANGED = "__debezium_unavailable_value"


class SourceTable:
    """(id PRIMARY KEY, tenant NOT NULL, notes), where `notes` is always stored out of line."""

    def __init__(self, default_tenant=0):
        self.rows = {}
        self._default_tenant = default_tenant
        self._lsn = itertools.count(1000)

    def insert(self, id_, tenant, notes):
        row = self.rows[id_] = {"id": id_, "tenant": tenant, "notes": notes}
        return [self._event("c", id_, next(self._lsn), after=row)]

    def delete(self, id_):
        del self.rows[id_]
        return self._deletion(id_, next(self._lsn))

    def update(self, id_, /, **changes):
        row, lsn = self.rows.pop(id_) | changes, next(self._lsn)
        new = row["id"]
        self.rows[new] = row
        after = row | {"notes": changes.get("notes", UNCHANGED)}
        if new == id_:
            return [self._event("u", id_, lsn, after=after)]
        return [
            *self._deletion(id_, lsn, [_header("newkey", new)]),
            self._event("c", new, lsn, after=after, headers=[_header("oldkey", id_)]),
        ]

    def _deletion(self, id_, lsn, headers=()):
        before = {"id": id_, "tenant": self._default_tenant, "notes": None}
        event = self._event("d", id_, lsn, before=before, headers=headers)
        return [event, record(None, {"id": id_}, headers=headers)]

    def _event(self, op, id_, lsn, before=None, after=None, headers=()):
        source = {"connector": "postgresql", "lsn": lsn}
        event = {"before": before, "after": after, "source": source, "op": op}
        return record(event, {"id": id_}, headers=headers)


class Declared:
    """Events in Connect's wrapper, from a table whose `columns` are Connect schemas by name."""

    def __init__(self, **columns):
        self.columns = columns

    def event(self, op, before=None, after=None, keyed=True):
        fields = [{"field": name, **schema} for name, schema in self.columns.items()]
        images = [{"field": n, "type": "struct", "fields": fields} for n in ("before", "after")]
        schema = {"type": "struct", "fields": [*images, {"field": "op", "type": "string"}]}
        payload = {"op": op, "before": before, "after": after}
        key = {"id": (after or before)["id"]} if keyed else None
        return record({"schema": schema, "payload": payload}, key)


class SourceLog:
    """Events with their places in a database's log. All are of one millisecond, as in a burst."""

    def __init__(self, connector="postgresql", keyed=True, at=T0):
        self._connector, self._keyed, self._at = connector, keyed, at
        self._numbers = itertools.count(1)

    def event(self, op, before=None, after=None, *, number=None, **said):
        """`number` gives it the place of an earlier event, as the rows of a COPY have."""
        n = number or next(self._numbers)
        lsn = f"00000027:{n + 8:08x}:0001"
        place = {
            "postgresql": {"lsn": n, "txId": n, "sequence": json.dumps([str(n - 1), str(n)])},
            # The file's number gains a digit, and the position starts again in each file.
            "mysql": {"file": f"bin.{999_999 + n // 2}", "pos": 4 + n % 2, "row": 0, "gtid": None},
            "sqlserver": {"commit_lsn": lsn, "change_lsn": lsn, "event_serial_no": 1},
        }.get(self._connector, {})
        source = {"connector": self._connector, "table": "t", "ts_ms": self._at, **place, **said}
        value = {"op": op, "before": before, "after": after, "source": source, "ts_ms": self._at}
        row = after or before
        return record(value, {"id": row["id"]} if row and self._keyed else None, at=self._at)

    def snapshot(self, *ids, version="3.7.1.Final", last_v="a"):
        """The rows of one snapshot, which share a time and a place. It is taken a minute later."""
        self._at += 60_000
        said = {"number": next(self._numbers), "version": version}
        events = [
            self.insert(id_, op="r", snapshot="true" if n else "first", **said)
            for n, id_ in enumerate(ids[:-1])
        ]
        return [*events, self.insert(ids[-1], last_v, op="r", snapshot="last", **said)]

    def insert(self, id_, v="a", op="c", **more):
        return self.event(op, after={"id": id_, "v": v}, **more)

    def delete(self, id_, v="a"):
        return self.event("d", before={"id": id_, "v": v})


def sent_by(run, *events, later_ms=0):
    """The events as a run of the connector sends them, so much after their first time."""
    records = []
    for event in events:
        value = json.loads(event.value)
        value["ts_ms"] += later_ms
        headers = [("__debezium.context.runId", run.encode())] if run else []
        records.append(record(value, event.key, event.timestamp + later_ms, headers))
    return records


def _header(name, id_):
    return f"__debezium.{name}", json.dumps({"id": id_}, separators=(",", ":")).encode()
