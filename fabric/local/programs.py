"""Finds a server on PATH, or fetches conda-forge's build of it."""

import shutil
from functools import partial
from typing import NamedTuple

from fabric.local import cache, downloads


class Package(NamedTuple):
    """A program, and the conda-forge match spec of the package that has it."""

    program: str
    spec: str


VALKEY = Package("valkey-server", "valkey-server >=8")
# The CUDA builds are gigabytes. An `ollama` on PATH uses whatever GPU it was built for.
OLLAMA = Package("ollama", "ollama >=0.24,<0.25 cpu*")


def find(package: Package) -> str:
    return shutil.which(package.program) or fetch(package)


def fetch(package: Package) -> str:
    """The path of conda-forge's build, whatever is on PATH."""
    prefix = cache.entry(f"programs/{package.program}", partial(downloads.package, package.spec))
    return str(prefix / "bin" / package.program)
