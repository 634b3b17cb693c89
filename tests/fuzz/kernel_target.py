"""Run by test_kernel.py in a process of its own, with the sanitized kernel's folder as argument."""

import ctypes
import sys
from array import array

from tests.support.mutation import mutate, rounds

sys.path.insert(0, sys.argv[1])
import _kernel


def exact(data):
    """A heap block with no slack: `bytes` ends in a NUL, which would hide a one-byte overrun."""
    block = (ctypes.c_char * (len(data) + 24))()  # ctypes keeps small buffers inline.
    view = memoryview(block).cast("B")[24:]
    view[:] = data
    return view


def binary(rng, rows, text=False):
    choices = [b"", b"a", "é€😀".encode(), b"z" * 70] + ([] if text else [None, b"\xff"])
    cells = [rng.choice(choices) for _ in range(rows)]
    offsets = [0]
    for cell in cells:
        offsets.append(offsets[-1] + len(cell or b""))
    present = bytes(cell is not None for cell in cells)
    return [present, array("i", offsets).tobytes(), b"".join(cell or b"" for cell in cells)]


def buffers(rng, rows):
    header_offsets = [0]
    for _ in range(rows):
        header_offsets.append(header_offsets[-1] + rng.randrange(3))
    return [
        array("q", range(rows)).tobytes(),
        array("q", [rng.randrange(2**40) for _ in range(rows)]).tobytes(),
        *binary(rng, rows),
        *binary(rng, rows),
        array("i", header_offsets).tobytes(),
        *binary(rng, header_offsets[-1], text=True),
        *binary(rng, header_offsets[-1]),
    ]


def encode(flat, rows):
    b = [exact(buffer) for buffer in flat]
    encoder = _kernel.Encoder(b[0], b[1], b[2:5], b[5:8], b[8], b[9:12], b[12:15])
    return encoder.encode(0, rows, 2**20)[0]


accepted = refused = 0
for rng in rounds(1000):
    rows = rng.randint(1, 5)
    flat = buffers(rng, rows)
    body, base_timestamp = encode(flat, rows), array("q", flat[1])[0]
    for _ in range(10):
        damaged = exact(mutate(rng, body))
        count = rng.choice([rows] * 5 + [0, rows + 1, 2**31 - 1])
        try:
            _kernel.check(damaged, count, base_timestamp, False)
            valid = True
        except ValueError:
            valid = False
        try:
            columns = _kernel.decode([(damaged, count, 2**63 - 2, base_timestamp)])
            assert len(columns[0]) == 8 * count
        except ValueError:
            assert not valid, f"accepted but unreadable: {bytes(damaged).hex()}"
        accepted += valid
        refused += not valid
    for _ in range(3):
        which = rng.randrange(len(flat))
        try:
            encode([*flat[:which], mutate(rng, flat[which]), *flat[which + 1 :]], rows)
        except ValueError:
            refused += 1
print(accepted, refused)
