"""A compactor that dies between two steps of a commit."""

import contextlib
import dataclasses
from unittest import mock

from lakestream.tables import sql
from lakestream.tables.delivery import claimed_table
from lakestream.tables.delivery.claimed_table import ClaimedTable

LOGGED = {"errorHandling": {"mode": "LOG"}, "commit": {"maxRetries": 0}}


class Crash(Exception):
    pass


class Worker:
    """Dies at its nth chance, and writes nothing after. There is one after each durable step."""

    def __init__(self, chance, atomic):
        self.chances_left, self.atomic = chance, atomic

    @property
    def dead(self):
        return self.chances_left < 0

    def chance(self):
        self.chances_left -= 1
        if self.dead:
            raise Crash

    def after(self, step):
        def dying(*args):
            if self.dead:
                raise Crash
            step(*args)
            self.chance()

        return dying

    def before(self, step):
        def dying(*args):
            self.chance()
            step(*args)

        return dying

    def change(self, *fields, make=claimed_table.Change):
        """Where rows and offsets are two writes, there is a chance between them."""
        change = make(*fields)
        if self.atomic or self.chances_left != 1:
            return change
        self.chances_left = 0
        return dataclasses.replace(change, end=change.start)

    @contextlib.contextmanager
    def running(self):
        def twice(step):
            return self.after(step) if self.atomic else self.after(self.after(step))

        with (
            mock.patch.object(sql, "save", self.before(sql.save)),
            mock.patch.object(
                ClaimedTable, "ensure_schema", self.after(ClaimedTable.ensure_schema)
            ),
            mock.patch.object(ClaimedTable, "commit", twice(ClaimedTable.commit)),
            mock.patch.object(claimed_table, "Change", self.change),
            contextlib.suppress(Crash),
        ):
            yield
