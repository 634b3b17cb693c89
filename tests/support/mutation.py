"""What the fuzzers share: a seed, a length, and ways to damage a valid input."""

import os
import random

SEED = int(os.environ.get("FUZZ_SEED", "0"))
SCALE = int(os.environ.get("FUZZ_SCALE", "1"))

# The edges of fixed-width integers and of zigzag varints.
EDGES = [
    *(bytes([byte]) for byte in (0x00, 0x01, 0x02, 0x03, 0x7F, 0x80, 0xFF)),
    *(bytes.fromhex(edge) for edge in ("7fffffff", "80000000", "ffffffff", "00000000")),
    *(bytes.fromhex(edge) for edge in ("feffffff0f", "ffffffff0f", "ffffffff7f")),
    b"\xff" * 9 + b"\x01",
    b"\x80" * 11,
]


def rounds(count):
    """A generator for each round, so that a failure's round can be replayed alone."""
    for number in range(count * SCALE):
        yield random.Random(f"{SEED}-{number}")


def mutate(rng, valid, edges=EDGES):
    data = bytearray(valid)
    for _ in range(rng.choice((1, 1, 1, 2, 4))):
        at = rng.randint(0, len(data))
        edge = rng.choice(edges)
        match rng.randrange(7):
            case 0 if at < len(data):
                data[at] ^= 1 << rng.randrange(8)
            case 1:
                data[at : at + 1] = rng.randbytes(1)
            case 2:
                data[at : at + len(edge)] = edge
            case 3:
                data[at:at] = edge
            case 4:
                del data[at : at + rng.randint(1, 8)]
            case 5:
                del data[at:]
            case _:
                start = rng.randint(0, len(data))
                data[at:at] = data[start : start + rng.randint(1, 32)]
    return bytes(data)
