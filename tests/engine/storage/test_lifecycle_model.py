"""Any sequence of appends, reads and maintenance agrees with a list of records in memory."""

import asyncio
import contextlib
import itertools
from dataclasses import dataclass, field, replace

from hypothesis import seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from lakestream import Record, StreamCatalog
from lakestream.roles.compactor import maintenance_of
from lakestream.roles.gc import apply_retention
from tests.support.lifecycle import HOUR, age, compact, damage, objects_after_gc
from tests.support.logs import STANDARD, read_all
from tests.support.mutation import SCALE, SEED

# Small enough that a few records fill row groups, windows, merges and key maps.
OPTIONS = {
    "flush_interval": 0,
    "row_group_bytes": 150,
    "compaction_bytes": 600,
    "merge_files": 2,
    "key_map_bytes": 300,
}
CONFIGS = {
    "plain": STANDARD,
    "inline": {},
    "keyed": STANDARD | {"cleanup.policy": "compact", "min.cleanable.dirty.ratio": "0"},
}
MONTH = 30 * 24 * HOUR

kinds = st.sampled_from(list(CONFIGS))
shares = st.floats(0, 1)
records = st.builds(
    Record,
    value=st.sampled_from([None, b"", b"v", b"w" * 90]),
    key=st.sampled_from([b"a", b"b", b"c", b""]),
    headers=st.sampled_from([(), (("h", None), ("h", b"1"))]),
    timestamp=st.integers(-1, 50),
)
entries = st.lists(records, min_size=1, max_size=6)
names = (f"shop/s{n}" for n in itertools.count())


@dataclass
class Model:
    name: str
    records: list = field(default_factory=list)
    start: int = 0
    end: int = 0
    compacted: int = 0

    def trim(self, offset):
        self.start = max(self.start, min(offset, self.end))
        self.records = [r for r in self.records if r.offset >= self.start]

    def compact_keys(self):
        latest = {r.key: r.offset for r in self.records if r.offset < self.compacted}
        self.records = [r for r in self.records if r.offset >= latest.get(r.key, 0)]

    def expire_tombstones(self):
        self.records = [
            r for r in self.records if r.value is not None or r.offset >= self.compacted
        ]


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, stores, run):
        super().__init__()
        self.stores, self.run = stores, run
        self.opened, self.models, self.logs = contextlib.AsyncExitStack(), {}, {}
        self.reopen()
        if not run(self.catalog.namespace_exists("shop")):
            run(self.catalog.create_namespace("shop"))
        for kind in CONFIGS:
            self.create(kind)

    def create(self, kind):
        model = self.models[kind] = Model(next(names))
        self.run(self.catalog.create_stream(model.name, config=CONFIGS[kind]))
        self.logs[kind] = self.run(self.catalog.open_log(model.name))

    def teardown(self):
        try:
            assert self.run(damage(self.engine)) == []
        finally:
            for model in self.models.values():
                self.run(self.catalog.drop_stream(model.name, purge=True))
            left = self.run(objects_after_gc(self.engine))
            self.run(self.opened.aclose())
        assert left == []

    @rule(sent=st.lists(st.tuples(kinds, entries), min_size=1, max_size=5))
    def append(self, sent):
        """At once, so that logs share a WAL object."""

        async def together():
            return await asyncio.gather(*(self.logs[kind].append(some) for kind, some in sent))

        for (kind, some), entry in zip(sent, self.run(together()), strict=True):
            model = self.models[kind]
            assert entry.offset == model.end
            model.records += [replace(r, offset=model.end + n) for n, r in enumerate(some)]
            model.end += len(some)

    @rule(sent=entries, merge=st.booleans())
    def append_and_compact(self, sent, merge):
        """A shortcut to the deeper states."""
        self.append([(kind, sent) for kind in CONFIGS])
        self.compact()
        if merge:
            self.merge_and_compact_keys()

    @rule(kind=kinds, share=shares, count=st.integers(1, 6), time=st.integers(0, 51))
    def read(self, kind, share, count, time):
        model, log = self.models[kind], self.logs[kind]
        start = int(share * model.end)
        result = self.run(log.read_entries(start, max_records=count))
        assert result.records == [r for r in model.records if r.offset >= start][:count]
        assert self.run(log.get_message_count()) == len(model.records)
        fetched = self.run(read_all(self.engine, log.id, max_bytes=50 * count))
        assert fetched == [(r.offset, r.value) for r in model.records]

        times = [(r.offset, r.timestamp) for r in model.records]
        first = next((pair for pair in times if pair[1] >= time), None)
        assert self.run(self.engine.reader.offset_at_time(log.id, time)) == first
        newest = max(times, key=lambda pair: pair[1], default=None)
        assert self.run(self.engine.reader.newest_record(log.id)) == newest

    @rule()
    def compact(self):
        self.run(compact(self.engine))
        for model in self.models.values():
            model.compacted = model.end

    @rule()
    def merge_and_compact_keys(self):
        self.run(maintenance_of(self.engine).run())
        self.models["keyed"].compact_keys()

    @rule()
    def let_tombstones_expire(self):
        self.merge_and_compact_keys()
        for _ in range(2):  # Later tombstones start their wait when the earlier ones go.
            self.run(age(self.engine, self.logs["keyed"].id, MONTH))
            self.run(maintenance_of(self.engine).run())
        self.models["keyed"].expire_tombstones()

    @rule(kind=kinds, share=shares, hard=st.booleans())
    def trim(self, kind, share, hard):
        model, log = self.models[kind], self.logs[kind]
        offset = int(share * (model.end + 1))
        model.trim(offset)
        assert self.run(log.hard_trim(offset) if hard else log.soft_trim(offset - 1)) == model.start

    @rule(kind=kinds)
    def drop(self, kind):
        assert self.run(self.catalog.drop_stream(self.models[kind].name, purge=True))
        self.create(kind)

    @rule(expired=st.sampled_from([None, None, "plain", "inline"]))
    def gc(self, expired):
        if expired:
            model = self.models[expired]
            self.run(age(self.engine, self.logs[expired].id, MONTH))
            model.trim(model.end)
        self.run(apply_retention(self.engine))
        stored = self.run(objects_after_gc(self.engine))
        indexed = [self.run(self.engine.logs.entries(log.id)) for log in self.logs.values()]
        assert set(stored) == {entry.key for entries in indexed for entry in entries} - {None}

    @rule()
    def reopen(self):
        self.run(self.opened.aclose())
        self.engine = self.run(self.opened.enter_async_context(self.stores.open(**OPTIONS)))
        self.catalog = StreamCatalog(self.engine)
        self.logs = {k: self.run(self.catalog.open_log(m.name)) for k, m in self.models.items()}

    @invariant()
    def every_log_is_its_model(self):
        for kind, model in self.models.items():
            log = self.logs[kind]
            result = self.run(log.read_entries())
            assert (result.records, result.next_offset) == (model.records, model.end)
            assert self.run(log.get_first_offset()) == model.start


def test_the_engine_agrees_with_the_model(stores):
    examples = SCALE * (12 if stores.metadata.startswith("sqlite") else 4)
    with contextlib.closing(asyncio.new_event_loop()) as loop:
        machine = seed(SEED)(lambda: Lifecycle(stores, loop.run_until_complete))
        run_state_machine_as_test(
            machine, settings=settings(max_examples=examples, stateful_step_count=30)
        )
