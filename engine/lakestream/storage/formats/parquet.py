"""Writes and reads compacted objects: plain Parquet, one row a record, a row group at a time.

The row groups and the footer tile the file, and the index holds a checksum of each. The footer
names the codec in which each group's records are sent to consumers.
"""

import io
import threading
from collections import Counter
from typing import IO, Any, NamedTuple

import google_crc32c
import pyarrow as pa

from lakestream.api.errors import DamagedObject
from lakestream.api.logs import Extent, IndexEntry, RowGroup, Tier
from lakestream.api.records import Codec
from lakestream.api.units import MIB
from lakestream.metadata.cluster.identity import check_format
from lakestream.objects.store import ObjectStore
from lakestream.records.arrow import MIN_RECORD_BYTES, SCHEMA, codec_of, numbers, with_codec
from lakestream.records.compression import prevailing

FORMAT = 1
_SINK_BYTES = 2 * MIB
_FIXED_ROW_BYTES = 32  # The numeric columns, which a batch holds once or not at all.
# What `plain_size` counts for a record and for a header, beyond the least they take in a batch.
_RECORD_EXCESS, _HEADER_EXCESS = 12 - MIN_RECORD_BYTES, 8 - 2
_COMPRESSED_SHARE = 0.85
# The numbers are already packed, and each compressed page has a fixed cost.
_COMPRESSED = ("key", "value", "headers.list.element.name", "headers.list.element.value")
WRITE_OPTIONS = {
    "compression": dict.fromkeys(_COMPRESSED, "zstd"),
    "compression_level": dict.fromkeys(_COMPRESSED, 1),
    "use_dictionary": ["producer_id", "producer_epoch", "flags"],
    "column_encoding": dict.fromkeys(("offset", "timestamp", "sequence"), "DELTA_BINARY_PACKED"),
    "write_statistics": ["offset", "timestamp"],
    "write_page_checksum": True,
    "write_page_index": False,
    "store_schema": False,
}


class Footer(NamedTuple):
    """A parsed Parquet footer, and about how much memory it takes in a cache."""

    metadata: Any
    nbytes: int
    codecs: bytes  # A digit for each row group, or empty if the writer recorded none.


def plain_size(table: pa.Table) -> int:
    """About the bytes that the records take as uncompressed batches."""
    return int(table.nbytes - _FIXED_ROW_BYTES * table.num_rows)


class Builder:
    """Writes the records of one log, given in offset order, to a file."""

    def __init__(self, file: IO[bytes], log_id: int, group_bytes: int) -> None:
        import pyarrow.parquet as pq

        self._file, self._log_id, self._group_bytes = file, log_id, group_bytes
        # Each write to a Python file has to win the GIL, and a row group makes dozens.
        self._sink = pa.BufferedOutputStream(pa.PythonFile(file, "w"), _SINK_BYTES)
        self._writer = pq.ParquetWriter(self._sink, SCHEMA, **WRITE_OPTIONS)
        self._in_use = threading.Lock()
        self._groups: list[RowGroup] = []
        self._codecs: list[Codec] = []
        self._open: list[pa.Table] = []
        self._open_codecs: Counter[Codec] = Counter()
        self._plain_size = self._size = self._append_time = 0

    def add(self, table: pa.Table, size: int, append_time: int) -> None:
        """Adds records. `size` is what they count toward `retention.bytes`."""
        row_bytes = plain_size(table) / max(table.num_rows, 1)
        while table.num_rows:
            fitting = int((self._group_bytes - self._plain_size) / row_bytes)
            if not fitting and self._open:
                self._close_group()
                continue
            part = table.slice(0, max(fitting, 1))
            share = size * part.num_rows // table.num_rows
            self._open.append(part)
            self._plain_size += int(row_bytes * part.num_rows)
            self._open_codecs[codec_of(part)] += int(row_bytes * part.num_rows)
            self._size += share
            self._append_time = append_time
            table, size = table.slice(part.num_rows), size - share
            if table.num_rows or self._plain_size >= self._group_bytes:
                self._close_group()

    def finish(self, key: str, start: int, end: int, first_append_time: int) -> IndexEntry | None:
        """Ends the file. Returns its entry for `start` to `end`, or None if it has no record."""
        self._close_group()
        described = {"format": FORMAT, "log": self._log_id, "start": start, "end": end}
        metadata = {f"lakestream.{name}": str(value) for name, value in described.items()}
        metadata["lakestream.codecs"] = "".join(str(codec.value) for codec in self._codecs)
        self._writer.add_key_value_metadata(metadata)
        self.close()
        if not self._groups:
            return None
        total = self._file.seek(0, io.SEEK_END)
        self._file.seek(0)
        groups = [
            group._replace(checksum=google_crc32c.value(self._file.read(group.length)))
            for group in self._groups
        ]
        groups[-1] = groups[-1]._replace(end=end)
        footer = self._file.read()
        return IndexEntry(
            log_id=self._log_id,
            start=start,
            end=end,
            tier=Tier.PARQUET,
            records=sum(group.records for group in groups),
            size=sum(group.size for group in groups),
            max_timestamp=max(group.max_timestamp for group in groups),
            first_append_time=first_append_time,
            append_time=groups[-1].append_time,
            log_append_time=False,
            key=key,
            extents=(Extent(total - len(footer), len(footer)),),
            checksum=google_crc32c.value(footer),
            groups=tuple(groups),
        )

    def close(self) -> None:
        """Lets go of the file, once a thread that was left writing to it has finished."""
        with self._in_use:
            if not self._sink.closed:
                self._writer.close()
                self._sink.detach()

    def _close_group(self) -> None:
        if not self._open:
            return
        table = pa.concat_tables(self._open)
        if len(self._open) > 8:
            table = table.combine_chunks()
        with self._in_use:
            self._writer.write_table(table, row_group_size=table.num_rows)
        position = self._groups[-1].position + self._groups[-1].length if self._groups else 0
        self._groups.append(
            RowGroup(
                end=int(numbers(table["offset"])[-1]) + 1,
                records=table.num_rows,
                size=self._size,
                plain_size=self._plain_size,
                max_timestamp=int(numbers(table["timestamp"]).max()),
                append_time=self._append_time,
                position=position,
                length=self._sink.tell() - position,
                checksum=0,
            )
        )
        self._codecs.append(prevailing(self._open_codecs))
        self._open_codecs.clear()
        self._open, self._plain_size, self._size = [], 0, 0


def read_footer(key: str, data: memoryview) -> Footer:
    import pyarrow.parquet as pq

    metadata = pq.read_metadata(pa.BufferReader(data))
    check_format(int(metadata.metadata[b"lakestream.format"]), FORMAT, f"object {key}")
    return Footer(metadata, 10 * len(data), metadata.metadata.get(b"lakestream.codecs", b""))


async def read_log_and_end(objects: ObjectStore, key: str) -> tuple[int, int]:
    """Reads the log id and end offset from the footer of an object that no index describes."""
    size = await objects.size(key)
    # A file ends with its footer, the footer's length, and four bytes of magic.
    trailer = await objects.get_range(key, max(size - 8, 0), 8)
    length = min(int.from_bytes(trailer[:4], "little") + 8, size)
    data = await objects.get_range(key, size - length, max(length, 1))
    try:
        described = read_footer(key, data).metadata.metadata
        return int(described[b"lakestream.log"]), int(described[b"lakestream.end"])
    except (OSError, ValueError, KeyError, TypeError):
        raise DamagedObject(key, "has no footer that can be read") from None


def read_group(entry: IndexEntry, number: int, footer: Footer, data: memoryview) -> pa.Table:
    import pyarrow.parquet as pq

    window = _Window(data, entry.groups[number].position, entry.stored_size)
    reader = pq.ParquetReader()
    reader.open(window, metadata=footer.metadata, pre_buffer=False)
    table = reader.read_row_group(number, use_threads=False)
    if digit := footer.codecs[number : number + 1]:
        return with_codec(table, Codec(int(digit)))
    # Only the sizes tell, and not which codec it was. Every client can read gzip.
    was_compressed = _was_compressed(entry.groups[number], table)
    return with_codec(table, Codec.GZIP if was_compressed else Codec.NONE)


def _was_compressed(group: RowGroup, table: pa.Table) -> bool:
    headers = sum(len(chunk.values) for chunk in table["headers"].chunks)
    least = group.plain_size - _RECORD_EXCESS * group.records - _HEADER_EXCESS * headers
    return group.size < _COMPRESSED_SHARE * least


class _Window(io.RawIOBase):
    """Presents one range of an object to the Parquet reader as if it were the whole file."""

    def __init__(self, data: memoryview, start: int, size: int) -> None:
        self._data, self._start, self._size, self._at = data, start, size, 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> Any:
        at, self._at = self._at - self._start, self._at + size
        return self._data[at : at + size]
