"""Reports how much of the database the bucket could give back."""

from lakestream.api.overview import JournalStatus
from lakestream.metadata.cluster import identity
from lakestream.metadata.journal import position
from lakestream.metadata.store import MetadataStore
from lakestream.storage.cluster.pairing import Marker
from lakestream.storage.write.inline_budget import MAX_JOURNAL_LAG

_UNTIL_THEN = "until then the bucket alone cannot rebuild the database"
_OFF = (
    "not begun: it begins a minute after the last older process has gone (ten without GC), "
    f"unless gc.paused is set, and {_UNTIL_THEN}"
)
_NO_CHECKPOINT = f"not begun: its first checkpoint is due, and {_UNTIL_THEN}"
_BEHIND = f"behind: changes have been in the database alone for over {MAX_JOURNAL_LAG:g} s"


async def journal_status(metadata: MetadataStore) -> JournalStatus:
    """It reads a database that no process of this release has migrated too."""
    row, _ = await metadata.read(identity.inspect)
    at = await metadata.read(position.inspect)
    token = Marker.of(row, at).recovery_token if row else ""
    if not at.triggers:
        return JournalStatus(message=_OFF, next_recovery=token)
    backlog = await metadata.read(position.backlog)
    at, message = backlog.position, _BEHIND if backlog.lag > MAX_JOURNAL_LAG else ""
    return JournalStatus(
        at.cut_time or None,
        at.checkpoint_time or None,
        int(backlog.lag),
        message if at.checkpoint_time else _NO_CHECKPOINT,
        token,
    )
