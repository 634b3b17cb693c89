"""Keeps values intact between releases, one of which knows fields that the other does not.

A field is left out of JSON while it has its default, so a release meets an unknown field only where
somebody has set it. It then keeps the field in what it rewrites, and refuses to be asked to set it.
Fields are named as in JSON.
"""

from collections.abc import Iterator
from typing import Any

import msgspec

from lakestream.api.values import Value


def attributes(value: Value) -> dict[str, str]:
    """Maps each field's JSON name to its attribute's name."""
    return dict(zip(value.__struct_encode_fields__, value.__struct_fields__, strict=True))


def differing(one: Value, other: Value) -> tuple[str, ...]:
    """Lists the fields in which two values of one type differ."""
    names = attributes(one).items()
    return tuple(name for name, at in names if getattr(one, at) != getattr(other, at))


def unknown_fields(text: bytes | str, decoded: Value) -> list[str]:
    """Lists the dotted names of the fields that decoding `text` has ignored."""
    return list(_unknown(msgspec.json.decode(text), decoded, ""))


def rewritten(text: str | None, after: Value) -> str:
    """Returns `after` as JSON, with the unknown fields of the `text` that it replaces."""
    if text is None:
        return msgspec.json.encode(after).decode()
    before = msgspec.json.decode(text, type=type(after))
    return msgspec.json.encode(_rewritten(msgspec.json.decode(text), before, after)).decode()


def _unknown(plain: Any, decoded: object, path: str) -> Iterator[str]:
    if isinstance(decoded, Value):
        known = attributes(decoded)
        for name, inner in plain.items():
            if name in known:
                yield from _unknown(inner, getattr(decoded, known[name]), f"{path}{name}.")
            elif name != decoded.__struct_config__.tag_field:
                yield path + name
    elif isinstance(decoded, tuple):
        for index, (inner, item) in enumerate(zip(plain, decoded, strict=True)):
            yield from _unknown(inner, item, f"{path[:-1]}[{index}].")


def _rewritten(plain: Any, before: object, after: object) -> Any:
    if before == after:
        return plain
    if isinstance(before, Value) and isinstance(after, Value):
        known, result = attributes(after), msgspec.to_builtins(after)
        for name, inner in plain.items():
            if name not in known:
                result[name] = inner
            elif isinstance(new := getattr(after, known[name]), Value | tuple):
                result[name] = _rewritten(inner, getattr(before, known[name]), new)
        return result
    if isinstance(before, tuple) and isinstance(after, tuple):
        return [
            plain[before.index(item)] if isinstance(item, Value) and item in before else item
            for item in after
        ]
    return after
