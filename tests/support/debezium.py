"""The records that Debezium sends for a PostgreSQL table with the default replica identity.

tests/ecosystem/test_debezium.py holds the real connector to the same results.
"""

import itertools
import json

from tests.support.lake import record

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


def _header(name, id_):
    return f"__debezium.{name}", json.dumps({"id": id_}, separators=(",", ":")).encode()
