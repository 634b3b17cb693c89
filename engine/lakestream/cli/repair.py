"""The commands `verify` and `recover`, which work on the stores and need no running role."""

import asyncio
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from lakestream.api.catalog import Catalog
from lakestream.cli import flags
from lakestream.cli.failure import Failure

if TYPE_CHECKING:
    from lakestream.repair.recover import Plan


def verify(
    metadata: flags.Metadata,
    storage: flags.Storage,
    deep: Annotated[bool, typer.Option("--deep", help="Also check every checksum.")] = False,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Check the index against the objects; exit 1 on damage. Safe beside running roles.

    \b
    Example:
      lakestream verify --deep --metadata postgresql://db/lake --storage s3://lake/demo
    """
    from lakestream.roles.trusted_cas import trusting

    with trusting(trusted_cas):
        asyncio.run(_verify(metadata, storage, deep))


def recover(
    metadata: flags.Metadata,
    storage: flags.Storage,
    yes: Annotated[bool, typer.Option("--yes", help="Act without asking.")] = False,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Go on after a database restore. Shows its plan before it acts.

    Roles that still use the database from which the backup came are stopped first.

    \b
    Example:
      lakestream recover --metadata postgresql://db/lake --storage s3://lake/demo
    """
    from lakestream.roles.trusted_cas import trusting

    with trusting(trusted_cas):
        asyncio.run(_recover(metadata, storage, yes))


async def _verify(metadata: str, storage: str, deep: bool) -> None:
    from rich.console import Console
    from rich.progress import Progress

    from lakestream.repair.recover import open_existing, paired
    from lakestream.repair.verify import verify as find_damage

    async with open_existing(metadata=metadata, storage=storage) as engine:
        await paired(engine)
        catalog = await engine.catalog.refresh()
        console = Console(stderr=True)
        with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
            task = bar.add_task("Checking logs", total=None)

            def progress(done: int, total: int) -> None:
                bar.update(task, completed=done, total=total)

            found = [damage async for damage in find_damage(engine, deep=deep, progress=progress)]
    for damage in found:
        print(damage.describe(_log_name(catalog, damage.log_id)))
    if found:
        raise Failure(f"damaged ranges: {len(found)}")
    print(f"No damage. Partitions checked: {len(catalog.by_log)}.")


async def _recover(metadata: str, storage: str, yes: bool) -> None:
    from lakestream.cli.display import waiting
    from lakestream.repair import recover as recovery

    async with recovery.open_existing(metadata=metadata, storage=storage) as engine:
        with waiting("Comparing the database with the objects"):
            plan = await recovery.plan_recovery(engine)
            if plan is None:
                await recovery.paired(engine)  # Two empty stores are a mistyped URL.
                unused = not await recovery.has_live_roles(engine)
                if unused and yes:
                    plan = await recovery.plan_recovery(engine, of_a_copy=True)
        if plan is None:
            print("The stores are paired. There is nothing to recover.")
            if unused:
                print("If this database is a copy, add --yes to fence off the original's roles.")
            return
        print(
            f"The database is at watermark {plan.row.identity.watermark}; "
            f"the object store has seen {plan.marker.watermark}. The plan:"
        )
        print("- roles that use another copy of the database are fenced off, and stop")
        planned = _described(plan, engine.catalog.current, recovery.SET_ASIDE)
        print("\n".join(planned), flush=True)
        if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?")):
            raise Failure("nothing was changed; add --yes to carry out this plan")
        with waiting("Fencing off other roles, and recovering"):
            plan = await recovery.recover(engine, plan)
        if (done := _described(plan, engine.catalog.current, recovery.SET_ASIDE)) != planned:
            print("The object store changed before the fence held. What was done:", *done, sep="\n")
    print("Recovered. The roles can start again.")


def _described(plan: "Plan", catalog: Catalog, set_aside: str) -> list[str]:
    lines = [
        f"- {_log_name(catalog, log_id)}: {_loss(old, new)}; writing goes on at {new}"
        for log_id, (old, new) in plan.moves.items()
    ]
    lines += [
        f"- {damage.describe(_log_name(catalog, damage.log_id))}; readers will pass over them"
        for damage in plan.missing
    ]
    if (created := plan.marker.next_log_id - plan.row.next_log_id) > 0:
        lines.append(f"- partitions created after the backup are forgotten: {created}")
    lines.append(
        f"- objects that the database does not know move to {set_aside}/: {len(plan.unknown)}"
    )
    lines.append("- log ids and producer ids go on past any that were issued")
    return lines


def _loss(old: int, new: int) -> str:
    from lakestream.repair.recover import INLINE_LEAP

    if new - old == INLINE_LEAP:  # No object shows a loss, but inline records leave no trace.
        return f"any records from offset {old} on are lost"
    count = f" (at most {new - old})" if new - old < INLINE_LEAP else ""
    return f"the records from offset {old} on are lost{count}"


def _log_name(catalog: Catalog, log_id: int) -> str:
    stream = catalog.by_log.get(log_id)
    if stream is None:
        return f"log {log_id}"
    partition = stream.log_ids.index(log_id)
    return f"{stream.topic or stream.full_name} partition {partition} (log {log_id})"
