"""Compares a database with what a rebuild would make of its journal."""

from lakestream.metadata.journal.tables import JOURNALLED
from lakestream.repair import replay
from lakestream.repair.plan import unreported
from tests.support.recovery import journalled_rows


async def rows_in_journal(objects):
    """In the form of `journalled_rows`. Raises if the journal is damaged."""
    rows = await replay.replay(objects, await replay.contents(objects, 0), unreported)
    if rows.damage:
        raise rows.damage
    found = {name: {} for name in JOURNALLED}
    for name, table in JOURNALLED.items():
        for page in rows.pages(name):
            for values in page.rows:
                pairs = zip(page.columns, values, strict=True)
                row = {column: value for column, value in pairs if column not in table.ignored}
                found[name][tuple(row[column] for column in table.key)] = row
    return found


async def differences_from_journal(engine):
    """Names each row that differs. The outbox must be empty, and nothing may write meanwhile."""
    stored, shipped = await journalled_rows(engine), await rows_in_journal(engine.objects)
    return [
        f"{name} has {stored[name].get(key)}, and the journal {shipped[name].get(key)}"
        for name in JOURNALLED
        for key in stored[name].keys() | shipped[name].keys()
        if stored[name].get(key) != shipped[name].get(key)
    ]
