"""Real programs for the tests, installed from conda-forge into the user's cache on first need."""

import asyncio
import fcntl
import functools
import hashlib
import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

PACKAGES = {
    "postgres": "postgresql=17",
    "minio": "minio-server",
    "etcd": "etcd",
    "kube-apiserver": "kubernetes-server=1.34",
    "kubectl": "kubernetes-client=1.34",
    "helm": "kubernetes-helm",
    "lua": "lua",
}
# Only `long` tests need these, so they are not installed ahead with the others.
LONG_PACKAGES = {"mysqld": "mysql=8.4", "mongod": "mongodb=8.0"}


def cache_folder():
    # PostgreSQL refuses to run as root, and no other user can enter root's home.
    if os.geteuid() == 0:
        return Path("/var/cache/lakestream-tests")
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "lakestream-tests"


async def _install(spec, prefix):
    import rattler

    records = await rattler.solve(
        ["conda-forge"], [spec], virtual_packages=rattler.VirtualPackage.detect()
    )
    await rattler.install(records, prefix, cache_dir=prefix.parent / "pkgs", show_progress=False)


@functools.cache
def _installed(name):
    """The program's path, or why it cannot be had."""
    spec = (PACKAGES | LONG_PACKAGES)[name]
    prefix = cache_folder() / f"{name}-{hashlib.sha256(spec.encode()).hexdigest()[:8]}"
    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with open(f"{prefix}.lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not (prefix / ".complete").exists():
                shutil.rmtree(prefix, ignore_errors=True)
                # On a thread, since the caller may be inside an event loop.
                with ThreadPoolExecutor(1) as pool:
                    pool.submit(asyncio.run, _install(spec, prefix)).result()
                (prefix / ".complete").touch()
    except Exception as error:
        return f"{name} cannot be installed from conda-forge ({spec}): {error}"
    return prefix / "bin" / name


def program(name):
    """The path of a program named above. Without it the test is skipped, or fails when CI=true."""
    found = _installed(name)
    return found if isinstance(found, Path) else _go_without(found)


def system_program(name):
    """The path of a program that the system must provide. Without it, as for `program`."""
    return shutil.which(name) or _go_without(f"{name} is not on the PATH")


def _go_without(reason):
    if os.environ.get("CI", "").lower() == "true":
        pytest.fail(reason, pytrace=False)
    warnings.warn(f"TESTS SKIPPED: {reason}", stacklevel=3)
    pytest.skip(reason)


if __name__ == "__main__":
    for wanted in sys.argv[1:] or PACKAGES:
        result = _installed(wanted)
        if not isinstance(result, Path):
            sys.exit(result)
        print(result)
