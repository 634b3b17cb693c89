"""Durations, sizes and table name templates: each gives a sound value or one clear error."""

import re
from fractions import Fraction

from lakestream.api import resolution, units
from lakestream.api.errors import InvalidArgument
from lakestream.api.streams import Stream
from tests.support.mutation import mutate, rounds

UNITS = {"ms": 1, "s": 1000, "m": 60_000, "h": 3_600_000, "d": 86_400_000}
NUMERIC = [e.encode() for e in ("0", "9" * 10, "9" * 19, ".", "e9", "-", "\n", "٣", "ms", "d", "i")]
TEMPLATE = [e.encode() for e in ("${", "}", "$", "\\1", "%s", "{0}", "\n", " ", "x" * 1024)]


def outcomes(parse, seeds, edges):
    """(text, value) for each damaged text that is accepted."""
    accepted = []
    for rng in rounds(3000):
        text = mutate(rng, rng.choice(seeds).encode(), edges).decode(errors="surrogateescape")
        try:
            accepted.append((text, parse(text)))
        except InvalidArgument as error:
            assert 0 < len(str(error)) < 1500
    assert len(accepted) > 100
    return accepted


def test_a_duration_is_the_exact_sum_of_its_parts():
    seeds = ["200ms", "1h30m", "7d", "1.5s", "9223372036854775807ms", "1d1h1m1s1ms"]
    for text, value in outcomes(units.milliseconds, seeds, NUMERIC):
        *parts, rest = re.split(r"([a-z]+)", text)
        exact = sum(Fraction(n) * UNITS[u] for n, u in zip(parts[::2], parts[1::2], strict=True))
        assert (value, rest) == (exact, ""), text
        assert text.isascii()
        assert 0 <= value < 2**63


def test_a_size_is_exact():
    seeds = ["4Mi", "10G", "1048576", "1.5Ki", "7.000000001Ei", "9223372036854775807"]
    for text, value in outcomes(units.byte_count, seeds, NUMERIC):
        number = text.rstrip("kKMGTPEi")
        unit = text[len(number) :]
        power = "KMGTPE".index(unit[0].upper()) + 1 if unit else 0
        assert value == Fraction(number) * (1024 if "i" in unit else 1000) ** power, text
        assert 0 <= value < 2**63


def test_a_template_is_expanded_once():
    stream = Stream("shop", "orders", properties={"team": "${stream.name}\\1"})
    values = {"namespace": "shop", "name": "orders", "logicalName": "orders"}
    values["property.team"] = stream.properties["team"]
    seeds = ["${stream.namespace}_${stream.name}", "t_${stream.property.team}", "plain"]
    for text, name in outcomes(lambda text: resolution.expand(text, stream), seeds, TEMPLATE):
        expected, rest = "", text
        while rest:
            variable, closed, after = rest[2:].partition("}")
            if rest.startswith("${") and variable and closed:
                expected, rest = expected + values[variable.removeprefix("stream.")], after
            else:
                expected, rest = expected + rest[0], rest[1:]
        assert name == expected
        assert re.fullmatch(r"[a-z0-9_]+", resolution.portable(name))
