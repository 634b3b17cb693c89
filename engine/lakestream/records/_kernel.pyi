from typing import TypeAlias

from typing_extensions import Buffer

_Binary: TypeAlias = tuple[bytearray, bytearray, bytearray]

def uninitialized(size: int) -> bytearray: ...
def check(
    body: Buffer, count: int, base_timestamp: int, require_keys: bool
) -> tuple[int, int, int]: ...
def decode(
    batches: list[tuple[memoryview, int, int, int]],
) -> tuple[bytearray, bytearray, _Binary, _Binary, bytearray, _Binary, _Binary]: ...
def siphash128(secret: bytes, offsets: Buffer, data: Buffer) -> bytearray: ...
def crc32c_join(first: int, second: int, second_length: int) -> int: ...

class Encoder:
    def __init__(
        self,
        offsets: Buffer,
        timestamps: Buffer,
        keys: tuple[Buffer, Buffer, Buffer],
        values: tuple[Buffer, Buffer, Buffer],
        header_offsets: Buffer,
        names: tuple[Buffer, Buffer, Buffer],
        header_values: tuple[Buffer, Buffer, Buffer],
    ) -> None: ...
    def encode(self, first: int, end: int, max_bytes: int) -> tuple[bytearray, int]: ...
