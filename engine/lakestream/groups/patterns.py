"""Matches topic names against a member's regular expression, with the RE2 that Arrow brings.

RE2 takes time in proportion to the names' length times the pattern's, so that is bounded too.
"""

import re
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from lakestream.groups.classic import GroupError, GroupErrorCode

MAX_PATTERN_LENGTH = 4096  # As sent, and again with each `{n}` written out.

_TOKEN = re.compile(
    r"\\Q(?P<quoted>.*?)(?P<closed>\\E|\Z)"
    r"|\\[pPx]\{[^}]*\}|\\."
    r"|\[\^?+\]?+(?:\[:\^?[a-z]+:\]|\\.|[^\]])*+\]"
    r"|\{(?P<least>[0-9]{1,9})(?:,(?P<most>[0-9]{0,9}))?\}"
    r"|(?P<flags>\(\?[imsU-]*\))|.",
    re.DOTALL,
)


def matching(pattern: str, names: Sequence[str]) -> list[str]:
    """Returns the names that match as a whole. Refuses a pattern that is invalid or too long."""
    if len(pattern) > MAX_PATTERN_LENGTH:
        raise _too_long()
    try:
        # Alone first, since `a)|(b` would be valid inside the brackets below.
        pc.match_substring_regex(pa.array([""]), pattern)
        tokens = list(_TOKEN.finditer(pattern))
        if _written_out(tokens) > MAX_PATTERN_LENGTH:
            raise _too_long()
        closing = r"\E" if tokens and tokens[-1]["closed"] == "" else ""
        found = pc.match_substring_regex(pa.array(names, pa.string()), f"^(?:{pattern}{closing})$")
    except pa.ArrowInvalid as error:
        raise GroupError(GroupErrorCode.INVALID_REGULAR_EXPRESSION, str(error)) from None
    return [name for name, matches in zip(names, found.to_pylist(), strict=True) if matches]


def _written_out(tokens: Sequence[re.Match[str]]) -> int:
    """Measures a valid pattern as if each counted repetition were that many copies."""
    length, last = 0, 0  # The latter is the length of what a repetition would repeat.
    starts: list[int] = []
    for token in tokens:
        if token["least"]:
            copies = max(int(token["most"] or token["least"]), 1)
            length, last = length + last * (copies - 1), last * copies
        elif token["quoted"]:
            length, last = length + len(token["quoted"]), 1
        elif token["flags"] or token["closed"] is not None:
            continue  # They match nothing, and a repetition reaches past them.
        elif token[0] == "(":
            starts.append(length)
        elif token[0] == ")" and starts:
            last = length - starts.pop()
        elif token[0] in "*+?":
            length, last = length + 1, last + 1
        else:
            length, last = length + 1, 1
    return length


def _too_long() -> GroupError:
    why = f"the pattern is longer than {MAX_PATTERN_LENGTH} characters, with each {{n}} written out"
    return GroupError(GroupErrorCode.INVALID_REGULAR_EXPRESSION, why)
