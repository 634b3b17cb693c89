"""Finds the calls whose time may grow faster than the text that they search."""

import re
from collections.abc import Sequence

from lakestream.api.errors import InvalidArgument
from lakestream.api.expressions.functions import LIKES, LITERALS_FROM, SEEKERS, Argument

MAX_PATTERN_LENGTH = 8192  # With its counts written out.
_LONG_PATTERN = 512  # A longer one searches only short texts.

_PART = re.compile(r"\\.|\[\^?\]?(?:\\.|[^\]\\])*\]|\{([0-9]*,?[0-9]+),?\}|.", re.DOTALL)


def cost_of(name: str, given: Sequence[Argument]) -> tuple[bool, bool]:
    """Whether a call may take long, and whether so long that its text must be short.

    Raises `InvalidArgument` if no text is short enough.
    """
    second = str(given[1].literal or "") if len(given) > 1 else ""
    if (name.startswith("json_") or name == "->>") and name in LITERALS_FROM and _descends(second):
        raise InvalidArgument(f"{name} takes no path with .. or **")
    if name.startswith("regexp_") and given:
        if (length := _written_out(second)) > MAX_PATTERN_LENGTH:
            raise InvalidArgument(
                f"written out, the pattern of {name} is longer than {MAX_PATTERN_LENGTH} characters"
            )
        everywhere = name == "regexp_replace" and any("g" in str(a.literal) for a in given[3:])
        return True, everywhere or name == "regexp_extract_all" or length > _LONG_PATTERN
    if name in LIKES and given:
        return True, len(second) > _LONG_PATTERN
    if name == "nfc_normalize" and given:  # It sorts combining marks by swapping neighbours.
        return True, True
    return name in SEEKERS and any(each.literal is None for each in given[1:2]), False


def _written_out(pattern: str) -> int:
    """The length of a regular expression in which `x{3}` stands as `xxx`, and a class as one."""
    groups, last = [0], 0
    for part in _PART.finditer(pattern):
        if part[1]:
            more = last * max(int(part[1].rpartition(",")[2][:9]) - 1, 0)
            groups[-1], last = groups[-1] + more, last + more
        elif part[0] == "(":
            groups.append(0)
        else:
            last = groups.pop() if part[0] == ")" and len(groups) > 1 else 1
            groups[-1] += last
    return sum(groups)


def _descends(path: str) -> bool:
    """Whether a JSON path matches at every depth, and so gives a value once for each level."""
    bare = re.sub(r'"(?:\\.|[^"\\])*"', '""', path)
    return path.startswith("$") and (".." in bare or "**" in bare)
