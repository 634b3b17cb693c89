"""The checker passes a sound history, and names each kind of damage."""

import pytest

from tests.chaos.history import History, Read, Write, check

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
        commits=[("billing", P, 2), ("billing", P, 4)],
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
    history.commits.append(("billing", P, 3))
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
        ("commit went back", lambda h: h.commits.append(("billing", P, 3))),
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
