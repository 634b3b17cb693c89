"""What a transform costs the compactor, from the compacted log to an Iceberg table.

python -m benchmarks.transforms [--runs 3] [--transformed-records 400000]
"""

import functools

from msgspec.structs import replace

from benchmarks import materialization as plain
from benchmarks import rig
from benchmarks.rig import STANDARD, cpu_seconds, on_engine
from lakestream.api.policy import ComputedColumn, RecordTransform
from tests.support.roles import RoleProcess
from tests.support.waiting import eventually


def transform(customer):
    return RecordTransform(
        filter="price >= 10",  # It passes 99 of 100 records, and so saves almost no writing.
        columns=(
            ComputedColumn("customer", customer),
            ComputedColumn("total", "quantity * price * (1 - discount)"),
            ComputedColumn("market", "lower(country)"),
        ),
        drop=("note",),
    )


TRANSFORMS = {
    "plain": None,
    "computed": transform("upper(customer)"),
    "hashed": transform("sha256(customer)"),
}


def transformed(servers, options):
    """The compactor's CPU time for each table, the least of three turns."""
    count = options.transformed_records

    async def spent(engine, topic, kind, count, transform):
        (stream,) = await plain.declare(engine, [topic], 4, kind, config=STANDARD)
        await plain.fill(engine, stream, kind, count)
        await plain.reached(engine, [stream], "compacted")
        before, policy = cpu_seconds(compactor), replace(plain.policy(), transform=transform)
        await engine.catalog.edit(lambda draft: draft.update_stream(stream, policy=policy))
        await plain.reached(engine, [stream], "materialized")
        await eventually(lambda: plain.attempt_is_over(engine, stream), timeout=120)
        return cpu_seconds(compactor) - before

    async def least(engine, kind):
        await spent(engine, f"{kind}_imports", kind, plain.BATCH, TRANSFORMS["hashed"])
        times = {name: [] for name in TRANSFORMS}
        for turn in range(3):
            for name, each in TRANSFORMS.items():
                times[name].append(await spent(engine, f"{kind}_{name}{turn}", kind, count, each))
        return {name: min(seconds) for name, seconds in times.items()}

    with (
        servers.lakestream() as broker,
        RoleProcess("compactor", broker.stores, INTERVAL="1s") as compactor,
        plain.lake(broker) as db,
    ):
        for kind in options.transformed_format or plain.FORMATS:
            name = plain.FORMATS[kind]
            times = on_engine(broker.stores, functools.partial(least, kind=kind))
            passing = sum(plain.orders()[n % plain.DISTINCT]["price"] >= 10 for n in range(count))
            query = f"SELECT count(total), min(length(customer)) FROM lake.shop.{kind}_hashed0"
            assert db.execute(query).fetchone() == (passing, 64)
            for each in ("computed", "hashed"):
                yield f"{name}, {each}, % of the plain rate", 100 * times["plain"] / times[each]


def add_options(parser):
    parser.add_argument("--transformed-format", choices=plain.FORMATS, action="append")
    parser.add_argument("--transformed-records", type=int, default=400_000)


MEASURES = (transformed,)

if __name__ == "__main__":
    rig.main(MEASURES, __doc__, (), add_options)
