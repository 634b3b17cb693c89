"""Upper bounds on the bytes of an expression's value, in terms of the fields that it reads."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

# The way to a value in a record: names, and list indexes as SQL counts them.
FieldPath = tuple[str | int, ...]

MAX_GROWTH = 256
MAX_FIXED_BYTES = 65_536


@dataclass(frozen=True)
class Size:
    """At most `fixed` bytes, plus each field's bytes times its factor."""

    fixed: float = 0
    factors: Mapping[FieldPath, float] = field(default_factory=dict)

    def __add__(self, other: "Size") -> "Size":
        paths = {*self.factors, *other.factors}
        both = {path: self.factors.get(path, 0) + other.factors.get(path, 0) for path in paths}
        return Size(self.fixed + other.fixed, both)

    def __mul__(self, times: float) -> "Size":
        return Size(self.fixed * times, {path: n * times for path, n in self.factors.items()})

    @property
    def growth(self) -> float:
        """How many times the size of its record the value may be, beyond `fixed`."""
        return max(self.factors.values(), default=0)

    @property
    def excess(self) -> str | None:
        """Words the limit that it is beyond, if any."""
        if self.growth > MAX_GROWTH:
            return f"more than {MAX_GROWTH} times the size of a field"
        if self.fixed > MAX_FIXED_BYTES:
            return f"more than {MAX_FIXED_BYTES} bytes, whatever the record"
        return None


def total(sizes: Iterable[Size]) -> Size:
    return sum(sizes, Size())


def largest(sizes: Iterable[Size]) -> Size:
    fixed, factors = 0.0, dict[FieldPath, float]()
    for size in sizes:
        fixed = max(fixed, size.fixed)
        for path, factor in size.factors.items():
            factors[path] = max(factor, factors.get(path, 0))
    return Size(fixed, factors)
