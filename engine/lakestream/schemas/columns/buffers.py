"""Works on arrays of text or bytes as a whole, where that is faster than value by value."""

from typing import Any

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

TO_THE_END = 2**31 - 1


def spans(values: pa.Array) -> tuple[npt.NDArray[np.int32], npt.NDArray[np.uint8]]:
    """Views of a binary array's offsets, one more than it has values, and of its bytes."""
    _, offsets, data = values.buffers()
    bounds = np.frombuffer(offsets, np.int32, len(values) + 1, values.offset * 4)
    return bounds, np.frombuffer(data or b"", np.uint8)


def may_contain(values: pa.Array, characters: bytes) -> bool:
    """Whether any value has one of these bytes. Those that lie under a null count too."""
    if not len(values):
        return False
    offsets, data = spans(values)
    text = data[offsets[0] : offsets[-1]].tobytes()
    return len(text.translate(None, delete=characters)) < len(text)


def concatenated(*parts: pa.Array | str) -> Any:
    """Joins the parts in each row. A string is the same in every row."""
    arrays = [place for place, part in enumerate(parts) if not isinstance(part, str)]
    if not arrays:
        return "".join(parts)
    if len(arrays) > 1:
        return pc.binary_join_element_wise(*parts, "")
    (place,) = arrays
    texts = parts[place]
    for at, constants in (0, parts[:place]), (TO_THE_END, parts[place + 1 :]):
        if text := "".join(constants):
            texts = pc.binary_replace_slice(texts, at, at, text)
    return texts
