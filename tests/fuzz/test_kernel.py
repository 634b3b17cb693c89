"""The compiled kernel under AddressSanitizer and UndefinedBehaviorSanitizer."""

import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def run(*command, **environment):
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-4000:]
    return done.stdout


@pytest.fixture
def runtime():
    library = run("cc", "-print-file-name=libasan.so").strip()
    if not Path(library).is_absolute():
        reason = "the C compiler has no AddressSanitizer runtime (libasan.so)"
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)
    return library


def test_no_input_makes_the_kernel_leave_its_buffers(runtime, tmp_path):
    source = tmp_path / "_kernel.c"
    run(sys.executable, "-m", "cython", "-3", "engine/lakestream/records/_kernel.pyx", "-o", source)
    run(
        *("cc", "-shared", "-fPIC", "-g1", "-fsanitize=address,undefined"),
        *("-fno-sanitize-recover=all", f"-I{sysconfig.get_path('include')}"),
        *(source, "-o", tmp_path / "_kernel.so"),
    )
    counts = run(
        *(sys.executable, "-m", "tests.fuzz.kernel_target", tmp_path),
        LD_PRELOAD=runtime,
        PYTHONMALLOC="malloc",
        ASAN_OPTIONS="detect_leaks=0",
    )
    accepted, refused = map(int, counts.split())
    assert accepted > 100
    assert refused > 100
