"""Reads and writes the JSON text of values and schemas, without rounding any number."""

import json
import math
from decimal import Decimal
from typing import Any

import msgspec

from lakestream.schemas.errors import BadValue, InvalidSchema, OverLimit
from lakestream.schemas.limits import MAX_TEXT_DEPTH

_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_ENCODER = msgspec.json.Encoder(decimal_format="number")
TOO_DEEP = f"the JSON is nested more than {MAX_TEXT_DEPTH} deep"


class HalfPair(BadValue):
    """The text is JSON, but has half a surrogate pair. `value` is what it parses to."""

    def __init__(self, value: Any) -> None:
        super().__init__("not JSON: the text is not valid Unicode")
        self.value = value


def parse(data: bytes) -> Any:
    """Integers are ints, other numbers are Decimals, and only NaN and the infinities are floats."""
    try:
        try:
            return _DECODER.decode(data)
        except msgspec.DecodeError:
            # The slower standard parser also takes a byte order mark, UTF-16, NaN and Infinity.
            return _checked(json.loads(data, parse_float=Decimal))
    except RecursionError:
        raise OverLimit(TOO_DEEP) from None
    except json.JSONDecodeError as error:
        raise BadValue(f"not JSON: {error}") from None
    except UnicodeError:
        raise BadValue("not JSON: the text is not valid Unicode") from None
    except (ValueError, ArithmeticError):
        raise OverLimit("a number has too many digits") from None


def _checked(value: Any) -> Any:
    try:
        _ENCODER.encode(value)
    except UnicodeError:
        _holds_float(value)  # For its check of the depth.
        raise HalfPair(value) from None
    return value


def write(value: Any) -> str:
    if _holds_float(value):
        raise BadValue("JSON text cannot hold NaN or Infinity")
    return _ENCODER.encode(value).decode()


def exact(value: Any) -> str:
    """Like `write`, for any parser's value. Bytes become base64, NaN and the infinities strings."""
    return _ENCODER.encode(_finite(value) if _holds_float(value) else value).decode()


def _finite(value: Any) -> Any:
    if type(value) is dict:
        return {key: _finite(item) for key, item in value.items()}
    if type(value) is list:
        return list(map(_finite, value))
    return json.dumps(value) if type(value) is float and not math.isfinite(value) else value


def canonical(document: Any) -> bytes:
    return msgspec.json.Encoder(decimal_format="number", order="sorted").encode(document)


def parse_schema(text: str | bytes) -> Any:
    try:
        document = parse(text.encode() if isinstance(text, str) else text)
        _holds_float(document)  # For its check of the depth.
    except BadValue as error:
        raise InvalidSchema(str(error)) from None
    return document


def _holds_float(value: Any) -> bool:
    """Whether it holds NaN or an infinity. Raises if it is nested too deeply."""
    level, found = [value], False
    for _ in range(MAX_TEXT_DEPTH + 1):
        below: list[Any] = []
        for item in level:
            if type(item) is dict:
                below.extend(item.values())
            elif type(item) is list:
                below.extend(item)
            elif type(item) is float:
                found = True
        if not below:
            return found
        level = below
    raise OverLimit(TOO_DEEP)
