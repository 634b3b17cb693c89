"""The commands `verify` and `recover`, which work on the stores and need no running role."""

import asyncio
import sys
from functools import partial
from typing import Annotated

import typer

from lakestream.cli import flags
from lakestream.cli.failure import Failure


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
    skip_damage: Annotated[
        bool, typer.Option("--skip-damage", help="Give up what follows a damaged journal object.")
    ] = False,
    trusted_cas: flags.TrustedCAs = None,
) -> None:
    """Rebuild an empty or outdated database from the bucket. Shows its plan before it acts.

    Roles that still use another database of the cluster are stopped first. It can be interrupted,
    and run again.

    \b
    Example:
      lakestream recover --metadata postgresql://db/lake --storage s3://lake/demo
    """
    from lakestream.roles.trusted_cas import trusting

    with trusting(trusted_cas):
        asyncio.run(_recover(metadata, storage, yes, skip_damage))


async def _verify(metadata: str, storage: str, deep: bool) -> None:
    from lakestream.cli.progress import showing_progress
    from lakestream.repair.report import log_name
    from lakestream.repair.stores import open_existing, paired
    from lakestream.repair.verify import verify as find_damage
    from lakestream.repair.verify import verify_journal

    async with open_existing(metadata=metadata, storage=storage) as engine:
        await paired(engine)
        catalog = await engine.catalog.refresh()
        with showing_progress() as progress:
            damaged = find_damage(engine, deep=deep, progress=partial(progress, "Checking logs"))
            found = [damage async for damage in damaged]
            in_journal = await verify_journal(engine, deep=deep, progress=progress)
    for damage in found:
        print(damage.describe(log_name(catalog, damage.log_id)))
    if in_journal:
        print(f"the journal: {in_journal}; the next checkpoint makes it whole")
    if found or in_journal:
        raise Failure(f"damaged ranges: {len(found)}" if found else "the journal is damaged")
    print(f"No damage. Partitions checked: {len(catalog.by_log)}.")


async def _recover(metadata: str, storage: str, yes: bool, skip_damage: bool) -> None:
    from lakestream.cli.progress import showing_progress
    from lakestream.repair import recover as recovery
    from lakestream.repair import report, stores
    from lakestream.repair.plan import plan_recovery

    async with await stores.open_for_recovery(metadata=metadata, storage=storage) as engine:
        with showing_progress() as progress:
            plan = await plan_recovery(engine, progress=progress)
            if plan is None:
                await stores.paired(engine)  # Two empty stores are a mistyped URL.
                unused = not await stores.has_live_roles(engine)
                if unused and yes:
                    plan = await plan_recovery(engine, of_a_copy=True, progress=progress)
        if plan is None:
            print("The stores are paired. There is nothing to recover.")
            if unused:
                print("If this database is a copy, add --yes to fence off the original's roles.")
            return
        print(*report.plan_lines(plan, engine.catalog.current), sep="\n", flush=True)
        try:
            recovery.refuse_damage(plan.source, skip_damage)
            if not yes and not (sys.stdin.isatty() and typer.confirm("Go on?")):
                raise Failure("nothing was changed; add --yes to carry out this plan")
            with showing_progress() as progress:
                done = await recovery.recover(
                    engine, plan, skip_damage=skip_damage, progress=progress
                )
        except recovery.JournalDamaged as error:
            raise Failure(f"{error} with --skip-damage") from None
    print("What was done:", *done.lines(), "Recovered. The roles can start again.", sep="\n")
