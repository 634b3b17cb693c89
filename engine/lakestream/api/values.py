"""Bytes, and the base of the values that are stored or sent as JSON."""

import msgspec

Bytes = bytes | bytearray | memoryview


class Value(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Unknown JSON fields are passed over, so that an older release runs beside a newer one."""
