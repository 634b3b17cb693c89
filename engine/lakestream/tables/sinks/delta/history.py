"""Reads a Delta table's log to detect commits that another engine has undone.

A RESTORE leaves application transactions as they are, and so does the loss of any commit but the
newest. Spark can cause such a loss on S3, where it writes a log entry without a condition. So the
commits made here form a chain, each naming the one before, and the log is read for a missing link.
"""

import contextlib
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import deltalake
import msgspec
from deltalake import CommitProperties, PostCommitHookProperties, Transaction

EMPTIED = "lakestream.emptied"  # marks the first of a rebuild's two commits
_LINK = "lakestream.link"
# Each load reads this many entries before the last commit of rows.
_RECENT_VERSIONS = 10
# An audit runs this often, and reads every entry that was younger than this at the last audit.
_AUDIT_MS = 3_600_000

CommitInfo = dict[str, Any]


class ChainLink(msgspec.Struct, frozen=True, rename="camel"):
    """What each of our commits records in its commit info."""

    version: int  # the one it asked for; delta-rs may move an OPTIMIZE to a later one
    follows: int | None  # `version` of the link before; None starts a chain
    audit_from: int  # the version at which the next audit begins
    audited_at: int


def commit_options(
    transactions: Mapping[str, int] | None = None, metadata: dict[str, str] | None = None
) -> dict[str, Any]:
    """Return the keyword arguments for a delta-rs commit with no retries and no log cleanup."""
    listed = [Transaction(name, value) for name, value in (transactions or {}).items()]
    return {
        "commit_properties": CommitProperties(
            max_commit_retries=0, app_transactions=listed, custom_metadata=metadata
        ),
        "post_commithook_properties": PostCommitHookProperties(cleanup_expired_logs=False),
    }


@dataclass
class CommitChain:
    """Tracks the last link of a table's chain, and adds a link to each new commit."""

    last: ChainLink | None = None
    overwritten: int | None = None  # the version of a commit that the log has lost

    @classmethod
    def read(cls, handle: deltalake.DeltaTable, last_commit: int | None) -> Self:
        """Read and check the chain. `last_commit` is the version of the last commit of rows."""
        recent = (handle.version() if last_commit is None else last_commit) - _RECENT_VERSIONS
        entries, now = _since(handle, recent), _now_ms()
        last = next(_links(entries), None)
        if last is None:
            return cls()
        if now - last.audited_at >= _AUDIT_MS:
            if last.audit_from < recent:
                entries = _since(handle, last.audit_from)
            old = (e["version"] for e in entries if e.get("timestamp", now) < now - _AUDIT_MS)
            start = max([last.audit_from, *old])
            last = msgspec.structs.replace(last, audit_from=start, audited_at=now)
        links = {link.version: link for link in _links(entries)}
        link = last
        while link.follows is not None and link.follows >= entries[-1]["version"]:
            if link.follows not in links:
                return cls(last, overwritten=link.follows)
            link = links[link.follows]
        return cls(last)

    @contextlib.contextmanager
    def commit(
        self,
        handle: deltalake.DeltaTable,
        transactions: Mapping[str, int] | None = None,
        metadata: Mapping[str, str] | None = None,
    ) -> Iterator[dict[str, Any]]:
        """Yield the options for at most one commit through `handle`."""
        version = handle.version() + 1
        link = ChainLink(version, None, version, _now_ms())
        if self.last:
            link = msgspec.structs.replace(self.last, version=version, follows=self.last.version)
        text = msgspec.json.encode(link).decode()
        yield commit_options(transactions, {**(metadata or {}), _LINK: text})
        if handle.version() >= version:
            self.last = link


def rolled_back(handle: deltalake.DeltaTable, last_commit: int) -> bool | None:
    """Return whether the table went back to before that version, or None if the log can't tell."""
    entries, version = _since(handle, last_commit + 1), handle.version()
    for entry in entries:
        if not last_commit < entry["version"] <= version:
            continue
        if EMPTIED in entry:
            return True
        if entry.get("operation") == "RESTORE":
            # One that names a time, not a version, is taken to have gone too far.
            target = str(entry["operationParameters"].get("version"))
            version = int(target) if target.isdecimal() else -1
    if version <= last_commit:
        return version < last_commit
    return False if len(entries) == handle.version() - last_commit else None


def _since(handle: deltalake.DeltaTable, first: int) -> list[CommitInfo]:
    """The commit infos from this version on, newest first."""
    count = handle.version() - max(first, 0) + 1
    return list(handle.history(count)) if count > 0 else []


def _links(entries: list[CommitInfo]) -> Iterator[ChainLink]:
    return (msgspec.json.decode(e[_LINK], type=ChainLink) for e in entries if _LINK in e)


def _now_ms() -> int:
    return int(time.time() * 1000)
