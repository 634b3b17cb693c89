from lakestream.runtime.evicting_budget import Charge, EvictingBudget


def test_those_who_hoarded_longest_go_before_a_larger_newcomer():
    now, evicted = 0, []
    pool = EvictingBudget(100, lambda: now)
    shares = {name: Charge(pool, lambda _, name=name: evicted.append(name)) for name in "abcd"}
    for name, size in {"a": 25, "b": 25, "c": 25, "d": 40}.items():
        shares[name].resize(size)
        now += 10
    assert (evicted, pool.used) == (["a"], 90)


def test_a_share_that_was_given_back_starts_afresh():
    now, evicted = 0, []
    pool = EvictingBudget(100, lambda: now)
    busy, stalled, late = (Charge(pool, lambda _, n=n: evicted.append(n)) for n in range(3))
    busy.resize(50)
    stalled.resize(10)
    now = 100
    busy.resize(0)
    busy.resize(50)
    now = 101
    late.resize(45)
    assert evicted == [1]


def test_one_share_is_never_too_large():
    evicted = []
    Charge(EvictingBudget(100), evicted.append).resize(10_000)
    assert not evicted
