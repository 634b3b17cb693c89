"""Builds the compiled kernel; everything else is declared in pyproject.toml."""

from Cython.Build import cythonize
from setuptools import Extension, setup

KERNEL = Extension(
    "lakestream.records._kernel",
    ["engine/lakestream/records/_kernel.pyx"],
    extra_compile_args=["-O2", "-g0"],
)

setup(ext_modules=cythonize([KERNEL], build_dir="build", language_level=3))
