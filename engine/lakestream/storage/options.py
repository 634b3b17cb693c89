"""Lists what can be tuned when an engine is opened."""

from dataclasses import dataclass

from lakestream.api.units import GIB, KIB, MIB


@dataclass(frozen=True)
class EngineOptions:
    """The engine's intervals, in seconds, and its limits on memory and sizes."""

    flush_interval: float = 0.2
    flush_size: int = 4 * MIB
    append_timeout: float = 30
    sequence_gap_timeout: float = 15
    queued_bytes: int = 48 * MIB  # Appends that wait for their commit.
    inline_rate: int = 8 * MIB  # Bytes a second that this process puts through the metadata store.
    inline_bytes: int = 256 * MIB  # Inline batches in the metadata store, for the cluster.
    inline_pinned_bytes: int = GIB  # What this process inlines while one outside snapshot is open.
    tail_cache_bytes: int = 32 * MIB
    replay_cache_bytes: int = 24 * MIB
    read_ahead_bytes: int = 48 * MIB
    row_group_bytes: int = 900 * KIB  # One group fills a default fetch of a partition.
    compaction_bytes: int = 96 * MIB  # WAL bytes that a compactor holds at once.
    file_bytes: int = 16 * MIB  # A log with so much in packs becomes Parquet, whatever its age.
    pack_bytes: int = 8 * MIB  # A broker reads a recent pack whole, as it does any WAL object.
    # Uncompressed. An object's index row and footer grow with it, and each is read whole.
    merged_bytes: int = 64 * MIB
    merge_files: int = 8
    key_map_bytes: int = 96 * MIB
    # How long after a cut a table or GC, which wait for the next, may take it themselves.
    journal_patience: float = 1.2
    lease_duration: float = 6
    process_lifetime: float = 3  # How long after its last heartbeat a process counts as alive.
