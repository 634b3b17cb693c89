"""The checker passes a sound history, and names each kind of damage."""

import pytest

from tests.chaos.history import History, Look, Loss, Read, Transaction, Write, check

P = ("orders", 0)


def sound():
    def write(n, producer, outcome, sent, answered, offset):
        return Write(n, producer, producer == "exact", P, n % 2, sent, outcome, answered, offset)

    log = [(0, 0), (1, 1), (2, 3), (3, 2)]
    return History(
        writes=[
            write(0, "exact", "acknowledged", 0, 1, 0),
            write(1, "exact", "acknowledged", 0, 1, 1),
            # In flight together, and stored the other way round.
            write(2, "plain", "acknowledged", 2, 5, 3),
            write(3, "plain", "acknowledged", 3, 4, 2),
            write(4, "plain", "failed", 6, 7, None),
            write(5, "plain", "unknown", 6, 7, None),
        ],
        reads=[Read("billing", P, offset, n) for offset, n in log],
        commits=[Look("billing", P, 2), Look("billing", P, 4)],
        starts={P: 0},
        logs={P: log},
        groups={"billing": {"orders"}},
        append_tables={"orders": [(0, offset, n) for offset, n in log]},
        upsert_tables={"orders": [(0, 2), (1, 3)]},
    )


def swap_the_first_two(history):
    history.logs[P][:2] = [(0, 1), (1, 0)]


def test_a_sound_history_passes():
    assert check(sound()) == []


def test_a_client_may_itself_move_its_offset_back():
    history = sound()
    history.commits.append(Look("billing", P, 3))
    history.rewinds.add(("billing", P, 3))
    assert check(history) == []


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("lost", lambda h: h.logs[P].pop(1)),
        ("doubled", lambda h: h.logs[P].append((4, 1))),
        ("out of order", swap_the_first_two),
        ("overtaken", lambda h: setattr(h.writes[2], "answered", 2.5)),
        ("failed but present", lambda h: h.logs[P].append((4, 4))),
        ("never sent", lambda h: h.logs[P].append((4, 99))),
        ("trimmed", lambda h: h.starts.update({P: 1})),
        ("two values at one offset", lambda h: h.reads.append(Read("other", P, 1, 5))),
        ("read, then lost", lambda h: h.reads.append(Read("other", P, 9, 5))),
        ("commit went back", lambda h: h.commits.append(Look("billing", P, 3))),
        ("skipped by a group", lambda h: h.reads.pop(1)),
        ("table differs", lambda h: h.append_tables["orders"].pop()),
        ("table differs", lambda h: h.append_tables["orders"].append((0, 0, 0))),
        ("table differs", lambda h: h.upsert_tables.update(orders=[(0, 0), (1, 3)])),
        ("left over", lambda h: h.leftovers.append("wal/orphan")),
    ],
)
def test_damage_is_found(kind, damage):
    history = sound()
    damage(history)
    assert kind in dict(check(history))


SOURCE, BRIEF = ("ledger", 0), ("brief", 0)
COPYING, ABORTED, IN_DOUBT, PLAIN = range(4)


def transacted():
    """Two records are copied, a copy of the third is aborted, and one commit has no answer."""
    transactions = [
        Transaction("t", "committed", offsets={SOURCE: 2}),
        Transaction("t", "aborted", offsets={SOURCE: 3}),
        Transaction("t", "unknown"),
        Transaction("t", "committed"),
    ]
    places = [(SOURCE, offset, None, None) for offset in range(3)]
    places += [(P, offset, COPYING, (SOURCE, offset)) for offset in range(2)]
    places += [(P, 2, ABORTED, (SOURCE, 2)), (P, 3, IN_DOUBT, None), (P, 4, IN_DOUBT, None)]
    places += [(P, 5, PLAIN, None), (BRIEF, 0, PLAIN, None)]
    writes = [
        Write(n, "t", True, partition, n, n, "acknowledged", n, offset, None, source)
        for n, (partition, offset, _, source) in enumerate(places)
    ]
    for write, (_, _, number, _) in zip(writes, places, strict=True):
        write.transaction = None if number is None else transactions[number]
    log = [(0, 3), (1, 4), (3, 6), (4, 7), (5, 8)]
    return History(
        writes=writes,
        transactions=transactions,
        commits=[Look("copiers", SOURCE, -1), Look("copiers", SOURCE, 2)],
        starts={BRIEF: 1},
        logs={SOURCE: [(n, n) for n in range(3)], P: log, BRIEF: []},
        expiring_topics={"brief"},
        copying_group="copiers",
        copied_up_to={SOURCE: 2},
        append_tables={"orders": [(0, offset, n) for offset, n in log]},
    )


def from_the_log(history, *ids):
    history.logs[P] = [pair for pair in history.logs[P] if pair[1] not in ids]


def from_the_table(history, *ids):
    history.append_tables["orders"] = [
        r for r in history.append_tables["orders"] if r[2] not in ids
    ]


def copy_twice(history):
    history.writes[8].source = SOURCE, 0


def test_a_commit_without_an_answer_may_be_whole_or_absent():
    history = transacted()
    assert check(history) == []
    from_the_log(history, 6, 7)
    from_the_table(history, 6, 7)
    assert check(history) == []


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("aborted read in the stream", lambda h: h.logs[P].insert(2, (2, 5))),
        ("aborted read in the stream", lambda h: h.reads.append(Read("billing", P, 2, 5))),
        ("aborted read in the stream", lambda h: setattr(h.transactions[IN_DOUBT], "fenced", True)),
        ("aborted read in the table", lambda h: h.append_tables["orders"].append((0, 2, 5))),
        ("aborted read in the table", lambda h: h.upsert_tables.update(accounts=[(5, 5)])),
        ("committed though fenced", lambda h: setattr(h.transactions[PLAIN], "fenced", True)),
        ("lost transaction in the stream", lambda h: from_the_log(h, 3, 4)),
        ("lost transaction in the table", lambda h: from_the_table(h, 3, 4)),
        ("torn transaction in the stream", lambda h: from_the_log(h, 4)),
        ("torn transaction in the stream", lambda h: from_the_log(h, 6)),
        ("torn transaction in the stream", lambda h: h.starts.clear()),
        ("torn transaction in the table", lambda h: from_the_table(h, 7)),
        ("offsets parted from records in the stream", lambda h: h.copied_up_to.update({SOURCE: 0})),
        ("offsets parted from records in the stream", lambda h: h.copied_up_to.update({SOURCE: 3})),
        ("offsets parted from records in the stream", copy_twice),
        ("offsets parted from records in the table", lambda h: from_the_table(h, 3, 4)),
        ("offsets parted from records in the table", copy_twice),
        (
            "offset of no committed transaction",
            lambda h: h.commits.append(Look("copiers", SOURCE, 3)),
        ),
    ],
)
def test_damage_to_a_transaction_is_found(kind, damage):
    history = transacted()
    damage(history)
    assert kind in dict(check(history))


BEFORE, SALVAGED, RETRIED, INLINE, UNDONE, ALSO_UNDONE, REFUSED, AFTER, COPY = range(9)


def recovered():
    """The cut is at 10, the loss at 11 and the recovery at 20. Consumers had read the tail."""
    undone = Transaction("t", "committed", offsets={SOURCE: 1}, asked_to_commit=True)
    undone.began, undone.ended = 9, 10.5
    again = Transaction("t", "committed", offsets={SOURCE: 1}, began=22, asked_to_commit=True)
    done = "acknowledged"
    writes = [
        Write(BEFORE, "once", False, SOURCE, 0, 1, done, 2, 0),
        Write(SALVAGED, "exact", True, SOURCE, 0, 10, done, 10.2, 1),
        Write(RETRIED, "exact", True, SOURCE, 0, 10.1, done, 21, 4),
        Write(INLINE, "once", False, P, 0, 10, done, 10.2, 2),
        Write(UNDONE, "t", True, P, 0, 9, done, 9.5, 0, undone, (SOURCE, 0)),
        Write(ALSO_UNDONE, "t", True, P, 0, 9, done, 9.5, 1, undone),
        Write(REFUSED, "once", False, SOURCE, 0, 11.5, "failed", 12),
        Write(AFTER, "once", False, P, 0, 21, done, 22, 100),
        Write(COPY, "t", True, P, 0, 22, done, 23, 101, again, (SOURCE, 0)),
    ]
    logs = {
        SOURCE: [(0, BEFORE), (3, SALVAGED), (4, RETRIED), (5, REFUSED)],
        P: [(100, AFTER), (101, COPY)],
    }
    looks = [(-1, 9), (1, 10.6), (-1, 20), (1, 24)]
    return History(
        writes=writes,
        transactions=[undone, again],
        reads=[Read("billing", w.partition, w.offset, w.id) for w in writes[:5]],
        commits=[
            *(Look("billing", SOURCE, *look) for look in [(1, 9), (2, 10.5), (1, 20), (6, 25)]),
            *(Look("copiers", SOURCE, *look) for look in looks),
        ],
        starts={SOURCE: 0, P: 0},
        logs=logs,
        standard_topics={"ledger"},
        copying_group="copiers",
        copied_up_to={SOURCE: 1},
        append_tables={"orders": [(0, offset, n) for offset, n in logs[P]]},
        losses=[
            Loss("drop", 10, 11, 20, {SOURCE: range(1, 3), P: range(2, 100)}, {SOURCE: range(3, 7)})
        ],
    )


def setting(find, **values):
    return lambda history: vars(find(history)).update(values)


def commit_before_the_cut(history):
    history.transactions[0].ended = 9.9


def swap_the_salvaged(history):
    history.logs[SOURCE][1:3] = [(3, RETRIED), (4, SALVAGED)]


def forget_the_group(history):
    history.commits[2] = Look("billing", SOURCE, -1, 20)


def keep_the_undone_offset(history):
    history.commits[-2:] = [Look("copiers", SOURCE, 1, 20)]
    from_the_log(history, COPY)


def test_a_loss_may_take_what_came_after_its_cut():
    assert check(recovered()) == []


def test_a_copier_may_copy_a_record_that_a_loss_has_moved():
    history = recovered()
    history.writes[AFTER].source = SOURCE, 1
    assert check(history) == []


@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("stale cut", setting(lambda h: h.losses[0], cut=0)),
        ("lost", lambda h: h.logs[SOURCE].pop(0)),
        ("lost", lambda h: h.logs[SOURCE].pop(2)),
        ("lost", lambda h: from_the_log(h, AFTER)),
        ("lost", setting(lambda h: h.writes[INLINE], answered=9.9)),
        ("lost", setting(lambda h: h.writes[SALVAGED], answered=9.9)),
        ("lost", setting(lambda h: h.writes[INLINE], sent=11.1)),
        ("lost", lambda h: h.losses[0].gaps.update({P: range(3, 100)})),
        ("not salvaged", lambda h: h.logs[SOURCE].pop(1)),
        ("doubled", lambda h: h.logs[SOURCE].append((6, SALVAGED))),
        ("out of order", swap_the_salvaged),
        ("salvaged though exact", lambda h: h.logs[SOURCE].append((6, BEFORE))),
        ("salvaged from a transaction", lambda h: h.losses[0].salvaged.update({P: range(102)})),
        ("failed but present", lambda h: h.logs[SOURCE].append((7, REFUSED))),
        ("offset used again", lambda h: h.logs[P].insert(0, (50, INLINE))),
        ("two values at one offset", setting(lambda h: h.writes[AFTER], offset=2)),
        ("two values at one offset", lambda h: h.reads.append(Read("audit", SOURCE, 3, INLINE))),
        ("read, then lost", commit_before_the_cut),
        ("torn transaction in the stream", lambda h: h.logs[P].insert(0, (1, ALSO_UNDONE))),
        ("lost transaction in the table", commit_before_the_cut),
        ("lost transaction in the stream", lambda h: from_the_log(h, COPY)),
        ("offsets parted from records in the stream", lambda h: from_the_log(h, COPY)),
        ("offsets parted from records in the stream", lambda h: h.logs[P].insert(0, (0, UNDONE))),
        ("offset of no committed transaction", keep_the_undone_offset),
        ("group offset older than the cut", forget_the_group),
        ("commit went back", lambda h: h.commits.append(Look("billing", SOURCE, 1, 26))),
        ("table differs", lambda h: h.append_tables["orders"].append((0, 2, INLINE))),
    ],
)
def test_damage_after_a_loss_is_found(kind, damage):
    history = recovered()
    damage(history)
    assert kind in dict(check(history))
