"""Bytes, and the base of the values that are stored or sent as JSON."""

import msgspec

Bytes = bytes | bytearray | memoryview


class Value(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """An immutable JSON value. Unknown fields are ignored, so an older release can read it."""
